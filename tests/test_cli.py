import json
import re
import sys

import pytest
import torch
from tiny_models import save_with_tokenizer, tiny_model
from typer.testing import CliRunner

from infernel.cli import app
from infernel.models import load_model


def infernel(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), env={"TRITON_INTERPRET": None, "COLUMNS": "160"})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_with_tokenizer(tiny_model("mistral", eos_token_id=None), tmp_path_factory.mktemp("model"))


def test_generate_prints_each_answer_then_the_speed_and_backend(folder):
    result = infernel("generate", "w1 w2", "w3", "--model", folder, "--max-new-tokens", 5)
    first, second = load_model(folder).generate(["w1 w2", "w3"], max_new_tokens=5).texts
    answers, summary = result.stdout.rsplit("\n\n", 1)
    assert answers == f"> w1 w2\n{first}\n\n> w3\n{second}"
    backend = "Triton" if torch.cuda.is_available() else "PyTorch on the CPU"
    assert re.match(rf"10 tokens, [\d.]+ tokens/s, backend: {backend}", summary)


def assert_fails_with(result, message):
    assert result.exit_code == 1
    assert re.match(f"infernel: .*{message}", result.stderr.splitlines()[-1])


@pytest.mark.parametrize(("model_type", "architecture"), [("gpt2", "GPT2LMHeadModel"), ("novel", "NovelForCausalLM")])
def test_generate_refuses_another_architecture_by_name(model_type, architecture, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "architectures": [architecture]}))
    assert_fails_with(infernel("generate", "Hi", "--model", tmp_path), f"{architecture}.* is not supported")


def test_generate_says_what_is_wrong_with_its_input(folder, tmp_path):
    assert_fails_with(infernel("generate", "Hi", "--model", tmp_path), "cannot load the model")
    assert_fails_with(infernel("generate", "", "--model", folder), "empty")
    assert_fails_with(infernel("generate", "w1 " * 300, "--model", folder), "300 tokens")


def test_generate_without_transformers_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert_fails_with(infernel("generate", "Hi"), "pip install")


def test_check_prints_a_row_for_each_op():
    result = infernel("check", "norm")
    assert result.exit_code == 0
    assert re.search(r"rms_norm\W+(\d+) of \1\W.*ok", result.stdout)


def test_check_fails_when_an_op_is_wrong(monkeypatch):
    def reference(call, precision):
        call.out.fill_(precision.itemsize)

    monkeypatch.setattr("infernel.norm.rms.RmsNorm.reference", reference)
    result = infernel("check", "norm")
    assert result.exit_code == 1
    assert "FAILED" in result.stdout
    assert "rms_norm, plain" in result.stderr


def test_bench_writes_its_rows(tmp_path):
    result = infernel("bench", "activation", "--json", tmp_path / "results.json")
    results = json.loads((tmp_path / "results.json").read_text())
    assert torch.__version__.startswith(results["versions"]["torch"])
    assert results["rows"]
    for row in results["rows"]:
        assert row.keys() >= {"family", "op", "case", "us", "floor_us", "torch_us", "peer", "peer_us"}
        assert row["case"] in result.stdout


@pytest.mark.parametrize("command", ["check", "bench"])
def test_an_unknown_family_lists_the_known_ones(command):
    assert_fails_with(infernel(command, "nrom"), "'nrom'.* norm")
