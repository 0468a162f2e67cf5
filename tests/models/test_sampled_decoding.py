"""Sampling, grammar masks and draft trees in the decode loop, on a tiny random model and on real checkpoints."""

import ast
import json
import runpy
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from infernel.cli import app
from infernel.models import CachedSequence, LanguageModel
from infernel.models.decode_loop import DecodeLoop, Sampling, prefill
from infernel.models.decoder import Attention, Decoder, GatedMlp, Layer, Norm
from infernel.models.linear import linear
from infernel.sampling.sample import sample

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EXAMPLES = Path(__file__).parents[2] / "examples"
PROMPT = [5, 17, 3, 40, 22]
WIDTH, VOCABULARY = 64, 96


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def tiny_decoder(noise=0.0):
    """With `noise`, a model that often agrees with the one without."""
    generator = torch.Generator().manual_seed(0)

    def weight(outputs, inputs=WIDTH):
        base, change = torch.randn(2, outputs, inputs, generator=generator) * 1.5 * inputs**-0.5
        return (base + noise * change).to(DEVICE)

    norm = Norm(torch.ones(WIDTH, device=DEVICE), 1e-5)
    layers = [
        Layer(
            norm,
            Attention(linear(weight(2 * WIDTH)), linear(weight(WIDTH)), heads=2, kv_heads=1),
            norm,
            GatedMlp(linear(weight(2 * WIDTH)), linear(weight(WIDTH))),
        )
        for _ in range(2)
    ]
    frequencies = 100.0 ** -(torch.arange(16, device=DEVICE) / 16)
    return Decoder(8 * weight(VOCABULARY), layers, norm, linear(weight(VOCABULARY)), 32, frequencies, 256)


def spell(ids, **options):
    return " ".join(map(str, ids))


@pytest.fixture(scope="module")
def model():
    tokenizer = SimpleNamespace(chat_template=None, encode=lambda text: PROMPT, decode=spell)
    return LanguageModel(tiny_decoder(), tokenizer, frozenset())


def test_each_step_samples_its_logits_under_the_current_mask(model):
    cache, sampling = model.decoder.allocate_cache([20]), Sampling(temperature=2.0, top_k=20, seed=9)
    bitmask = torch.full((1, 3), -1, dtype=torch.int32, device=DEVICE)
    loop = DecodeLoop(model.decoder, cache, [len(PROMPT)], prefill(model.decoder, cache, [PROMPT]), sampling, bitmask)
    for step in range(1, 9):
        bitmask.zero_()[0, step % 3] = -1
        loop.step()
        offset = torch.tensor([len(PROMPT) + step], device=DEVICE)
        assert loop.tokens.item() == sample(loop.logits, **vars(sampling), bitmask=bitmask, offset=offset).item()
        assert loop.tokens.item() // 32 == step % 3


def test_a_seed_repeats_the_text_and_strict_filters_are_greedy(model):
    def ids(**options):
        return model.generate(["a", "a"], max_new_tokens=12, **options).token_ids

    drawn = ids(temperature=1.0, seed=1)
    assert drawn[0] != drawn[1]
    assert drawn == ids(top_p=1.0, seed=1) != ids(temperature=1.0, seed=2)
    assert ids(temperature=1.0) != ids(temperature=1.0)
    assert ids() == ids(top_k=1) == ids(top_p=0.0) == ids(min_p=1.0) != drawn
    with pytest.raises(ValueError, match="top_k"):
        ids(top_k=0)


def test_the_command_passes_its_options_on(model, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(import_module("infernel.cli.generate"), "load_model", lambda *arguments, **options: model)
    options = {"max_new_tokens": 30, "temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.15, "seed": 4}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert model.generate("a", **options).texts[0] in CliRunner().invoke(app, ["generate", "a", *flags]).output


def logits_after(model, tokens):
    return prefill(model.decoder, model.decoder.allocate_cache([len(tokens)]), [tokens])[0]


def assert_logits_follow(logits, model, tokens):
    torch.testing.assert_close(logits, logits_after(model, tokens), atol=1e-4, rtol=1e-4)


def tree_mask():
    """The root has the children 1 and 2, and node 2 has the child 3."""
    return torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]], dtype=torch.bool)


def test_a_prefill_in_chunks_continues_what_is_cached(model):
    cache = model.decoder.allocate_cache([12])
    prefill(model.decoder, cache, [PROMPT])
    assert_logits_follow(prefill(model.decoder, cache, [PROMPT], 2, [3])[0], model, PROMPT[:3] + PROMPT)


def test_a_cached_sequence_gives_the_logits_of_its_tokens(model):
    with torch.inference_mode():
        sequence = CachedSequence(model, 20)
    assert_logits_follow(sequence.append([*PROMPT, 1, 2]), model, [*PROMPT, 1, 2])
    sequence.truncate(len(PROMPT))
    branches = [7], [7, 8], [7, 9], [7, 9, 10]
    for logits, branch in zip(sequence.score_tree([7, 8, 9, 10], tree_mask()), branches, strict=True):
        assert_logits_follow(logits, model, PROMPT + branch)
    assert len(sequence) == len(PROMPT)
    sequence.keep_path([0, 2, 3])
    assert_logits_follow(sequence.append([11]), model, [*PROMPT, 7, 9, 10, 11])
    assert len(sequence) == len(PROMPT) + 4


@pytest.mark.parametrize(
    ("method", "arguments", "error", "message"),
    [
        ("append", [[]], ValueError, "token_ids"),
        ("append", [[VOCABULARY]], ValueError, "token_ids"),
        ("append", [[1.0]], TypeError, "token_ids"),
        ("append", [[1] * 6], ValueError, "the cache is full"),
        ("truncate", [6], ValueError, "length"),
        ("score_tree", [[1, 2, 3], tree_mask()], ValueError, "mask"),
        ("score_tree", [[1, 2, 3, 4], ~tree_mask()], ValueError, "mask"),
        ("score_tree", [[1, 2, 3, 4], tree_mask() | tree_mask().T], ValueError, "mask"),
        ("keep_path", [[2, 3]], ValueError, "path"),
        ("keep_path", [[0, 3]], ValueError, "path"),
        ("keep_path", [[0, 1, 3]], ValueError, "path"),
        ("keep_path", [[0, 4]], ValueError, "path"),
    ],
)
def test_a_refused_call_leaves_a_cached_sequence_as_it_was(model, method, arguments, error, message):
    sequence = CachedSequence(model, 10)
    sequence.append(PROMPT)
    sequence.score_tree([7, 8, 9, 10], tree_mask())
    with pytest.raises(error, match=message):
        getattr(sequence, method)(*arguments)
    sequence.keep_path([0, 1])
    assert_logits_follow(sequence.append([11]), model, [*PROMPT, 7, 8, 11])


def test_a_cached_sequence_refuses_a_stale_tree_and_a_capacity_past_the_context(model):
    sequence = CachedSequence(model, 10)
    sequence.score_tree([7, 8, 9, 10], tree_mask())
    sequence.append(PROMPT)
    with pytest.raises(RuntimeError, match="follow score_tree"):
        sequence.keep_path([0])
    with pytest.raises(ValueError, match="capacity"):
        CachedSequence(model, model.decoder.max_positions + 1)


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_the_example_imports_only_public_names(path):
    nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
    ours = [node for node in nodes if node.module.startswith("infernel")]
    assert ours
    for node in ours:
        assert node.module in ("infernel", "infernel.models")
        assert {alias.name for alias in node.names} <= set(import_module(node.module).__all__)


def test_draft_trees_give_the_targets_greedy_tokens(model):
    speculate = example("speculative_decoding")["speculate"]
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
