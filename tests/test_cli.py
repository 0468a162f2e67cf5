import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from tiny_models import save_with_tokenizer, tiny_model
from typer.testing import CliRunner

from infernel.cli import app
from infernel.cli.prompts import read_prompts
from infernel.models import load_model
from infernel.models.tokenizer import TextStream


def infernel(*arguments, input=None):
    return CliRunner().invoke(app, list(map(str, arguments)), input, env={"TRITON_INTERPRET": None, "COLUMNS": "160"})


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


def assert_fails_with(result, message, status=1):
    assert result.exit_code == status
    (line,) = [line for line in result.stderr.splitlines() if line and not line.startswith("Loading weights")]
    assert re.match(f"infernel: .*{message}", line)


@pytest.mark.parametrize(("model_type", "architecture"), [("gpt2", "GPT2LMHeadModel"), ("novel", "NovelForCausalLM")])
def test_generate_refuses_another_architecture_by_name(model_type, architecture, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "architectures": [architecture]}))
    assert_fails_with(infernel("generate", "Hi", "--model", tmp_path), f"{architecture}.* is not supported")


def test_generate_says_what_is_wrong_with_its_input(folder, tmp_path):
    assert_fails_with(infernel("generate", "Hi", "--model", tmp_path), "cannot load the model")
    assert_fails_with(infernel("generate", "", "--model", folder), "empty")
    assert_fails_with(infernel("generate", "w1 " * 300, "--model", folder), "300 tokens")
    assert_fails_with(infernel("generate", "Hi", " \n", "--model", folder), "prompt 2 is empty")
    assert_fails_with(infernel("generate", "caf\udce9", "--model", folder), "not valid Unicode")
    assert_fails_with(infernel("generate", "Hi", "--model", tmp_path / "absent"), "no such folder")
    assert_fails_with(infernel("generate", "Hi", "--model", f"{folder}/config.json"), "it is a file")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--fast", "--fast"),
        ("genrate", "genrate"),
        ("generate", "give a prompt"),
        ("generate Hi --lines", "--lines needs"),
        ("generate Hi --top-q 1", "--top-q"),
        ("generate Hi --top-p 2", "--top-p"),
        ("generate Hi --dtype half", "float16"),
        ("bench --json", "--json"),
    ],
)
def test_a_bad_flag_ends_with_one_line(arguments, message):
    assert_fails_with(infernel(*arguments.split()), message, status=2)


def changed_copy(folder, target, files=None, **config):
    """A file whose text is None is deleted."""
    shutil.copytree(folder, target, dirs_exist_ok=True)
    files = {"config.json": json.dumps(json.loads((target / "config.json").read_text()) | config)} | (files or {})
    for name, text in files.items():
        (target / name).unlink() if text is None else (target / name).write_text(text)
    return target


@pytest.mark.parametrize(
    ("files", "config", "message"),
    [
        ({"model.safetensors": "half a download"}, {}, "cannot load the model"),
        ({"model.safetensors": None}, {}, "model.safetensors"),
        ({"tokenizer.json": None}, {}, "tokenizer"),
        ({"config.json": "{"}, {}, "config.json"),
        ({"chat_template.jinja": "{{ raise_exception('no system message') }}"}, {}, "template.*no system message"),
        ({}, {"intermediate_size": 64}, r"down_proj.weight .* \[48, 80\], and config.json implies \[48, 64\]"),
    ],
)
def test_a_damaged_checkpoint_ends_with_one_line(files, config, message, folder, tmp_path):
    assert_fails_with(infernel("generate", "w1", "--model", changed_copy(folder, tmp_path, files, **config)), message)


def test_code_that_comes_with_a_checkpoint_is_not_run(folder, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close()"
    (tmp_path / "custom_generate").mkdir()
    tokenizer = json.loads(Path(folder, "tokenizer_config.json").read_text())
    tokenizer["auto_map"] = {"AutoTokenizer": [None, "own.Tokenizer"]}
    files = {"own.py": code, "custom_generate/generate.py": code, "tokenizer_config.json": json.dumps(tokenizer)}
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    changed_copy(folder, tmp_path, files, auto_map=classes, attn_implementation="an_absent_kernel")
    assert_fails_with(infernel("generate", "w1", "--model", tmp_path), r"its own code \(own.Model\)")
    del classes["AutoModelForCausalLM"]
    changed_copy(folder, tmp_path, files, auto_map=classes, attn_implementation="an_absent_kernel")
    assert infernel("generate", "w1", "--model", tmp_path, "--max-new-tokens", 1).exit_code == 0
    assert not (tmp_path / "ran").exists()


def test_a_full_cache_or_context_ends_with_one_line(folder, tmp_path):
    endless = changed_copy(folder, tmp_path, max_position_embeddings=2**50)
    assert_fails_with(infernel("generate", "w1", "--model", endless, "--max-new-tokens", 2**48), "does not fit")
    assert_fails_with(infernel("generate", "w1 " * 254, "--model", folder), "context of 256 tokens is full", status=0)


@pytest.mark.skipif(sys.platform != "linux", reason="watches the process through /proc")
@pytest.mark.parametrize("moment", ["importing", "generating"])
def test_ctrl_c_ends_with_one_line(moment, folder, tmp_path):
    endless = changed_copy(folder, tmp_path, max_position_embeddings=10**5)
    # A shell starts a background job with the signal ignored.
    program = "import signal; signal.signal(2, signal.default_int_handler); from _infernel_start import main; main()"
    command = [sys.executable, "-c", program, "generate", "w1", "--model", endless, "--max-new-tokens", "99999"]
    environment = os.environ | {"TRITON_INTERPRET": "0", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        if moment == "generating":
            process.stdout.read(1)
        while process.poll() is None and "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text():
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate()
    assert (process.returncode, errors) == (130, b"infernel: interrupted\n")


SCRIPTS = ["Grüße, naïve café", "Привет, мир", "你好\u2028世界", "مرحبا بالعالم", "नमस्ते 🙂"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, newline, tmp_path):
    (tmp_path / "file").write_bytes(newline.join([*SCRIPTS, "", ""]).encode(encoding))
    assert read_prompts(tmp_path / "file", each_line=True) == SCRIPTS
    assert read_prompts(tmp_path / "file", each_line=False) == ["\n".join(SCRIPTS)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"one\ncaf\xe9", "line 2 .* not UTF-8"),
        ("Hi".encode("utf-16-le"), "UTF-16"),
        (b"\xef\xbb\xbf\r\n", "no prompt"),
    ],
)
def test_an_unreadable_file_ends_with_one_line(data, message, tmp_path):
    assert_fails_with(infernel("generate", "--file", tmp_path / "file"), "cannot read")
    (tmp_path / "file").write_bytes(data)
    assert_fails_with(infernel("generate", "--file", tmp_path / "file"), message)


def test_prompts_from_files_follow_those_of_the_command_line(folder, tmp_path):
    (tmp_path / "file").write_bytes(b"\xef\xbb\xbfw2 w3\r\n\r\nw4\r\n")
    options = "--model", folder, "--max-new-tokens", 3
    read = infernel("generate", "w1", "--file", tmp_path / "file", "--file", "-", "--lines", *options, input="w5\n")
    typed = infernel("generate", "w1", "w2 w3", "w4", "w5", *options)
    assert read.stdout.splitlines()[:-1] == typed.stdout.splitlines()[:-1] != []


@pytest.mark.network
def test_the_real_tokenizer_gets_and_gives_every_script():
    model = load_model(device="cpu")
    for prompt in SCRIPTS:
        stream = TextStream(model.tokenizer)
        assert "".join(map(stream.add, model.encode(prompt, chat=False))) == prompt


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


@pytest.mark.parametrize("command", ["check", "bench"])
def test_an_unknown_family_lists_the_known_ones(command):
    assert_fails_with(infernel(command, "nrom"), "'nrom'.* norm")
