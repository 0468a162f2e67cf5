"""Today's examples. `tests/released` runs those that a release shipped."""

import ast
import json
import runpy
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
from tiny_decoders import PROMPT, tiny_decoder, tiny_language_model

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_the_example_imports_only_public_names(path):
    nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
    ours = [node for node in nodes if node.module.startswith("infernel")]
    assert ours
    for node in ours:
        assert node.module in ("infernel", "infernel.models")
        assert {alias.name for alias in node.names} <= set(import_module(node.module).__all__)


def test_draft_trees_give_the_targets_greedy_tokens():
    model, speculate = tiny_language_model(), example("speculative_decoding")["speculate"]
    tokens, accepted = speculate(replace(model, decoder=tiny_decoder(noise=0.15)), model, PROMPT, 60)
    assert tokens == model.generate("a", max_new_tokens=60).token_ids[0]
    assert len(set(accepted)) > 2


@pytest.mark.network
def test_the_speculative_example(capsys):
    status = example("speculative_decoding")["main"]("What is a GPU kernel?", "16")
    _, rate, verdict = capsys.readouterr().out.splitlines()[-3:]
    assert (status, verdict) == (0, "equal to the target's own greedy output: True")
    assert int(rate.removeprefix("acceptance rate: ").partition("%")[0]) > 25


@pytest.mark.network
def test_the_json_example(capsys):
    script = example("json_schema")
    script["main"]()
    answer = json.loads(capsys.readouterr().out)
    assert {name: type(value) for name, value in answer.items()} == {"city": str, "continent": str, "is_capital": bool}
    assert answer["continent"] in script["SCHEMA"]["properties"]["continent"]["enum"]
