"""A release's examples run as they were shipped, on tiny checkpoints that go by the real ones' names."""

import ast
import json
import pkgutil
import re
import runpy
import sys

import pytest
import torch

from released import each_release


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Two models that often agree, with a token for each printable ASCII character."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    folder = tmp_path_factory.mktemp("checkpoints")
    characters = ["<end>", "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}", *map(chr, range(33, 127))]
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(characters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=len(characters), num_hidden_layers=2, initializer_range=0.2, bos_token_id=0, eos_token_id=0, **shape
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for size in "135M", "360M":
        path = folder / f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(path)
        model.save_pretrained(path)
        model.lm_head.weight += 0.03 * torch.randn_like(model.lm_head.weight)
    return folder


@pytest.fixture
def run(release, checkpoints, monkeypatch, capsys):
    def run(name, *arguments):
        path = str(release / "examples" / f"{name}.py")
        monkeypatch.chdir(checkpoints)
        monkeypatch.setattr(sys, "argv", [path, *arguments])
        try:
            runpy.run_path(path, run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise
        return capsys.readouterr().out

    return run


@each_release
def test_the_examples_imports_resolve(release):
    """Also where an example's other packages are missing."""
    nodes = [node for path in release.glob("examples/*.py") for node in ast.walk(ast.parse(path.read_text()))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("infernel")]
    assert imports
    for node in imports:
        for alias in node.names:
            assert callable(pkgutil.resolve_name(f"{node.module}:{alias.name}"))


@each_release
def test_deepseek_v3(run):
    largest, difference = re.search(r"largest logit (\S+), largest difference (\S+)", run("deepseek_v3")).groups()
    assert float(difference) < 1e-3 * float(largest)


@each_release
def test_json_schema(run):
    pytest.importorskip("xgrammar")
    answer = json.loads(run("json_schema"))
    assert {name: type(value) for name, value in answer.items()} == {"city": str, "continent": str, "is_capital": bool}


@each_release
def test_speculative_decoding(run):
    text = run("speculative_decoding", "What is a kernel?", "16")
    assert "equal to the target's own greedy output: True" in text
    assert int(re.search(r"acceptance rate: (\d+)%", text)[1]) > 0
