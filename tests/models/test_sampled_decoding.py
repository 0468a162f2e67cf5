"""Sampling, grammar masks and draft trees in the decode loop, on a tiny random model and on real checkpoints."""

import json
import runpy
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from infernel.cli import app
from infernel.models import LanguageModel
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


def test_draft_trees_give_the_targets_greedy_tokens(model):
    speculate = example("speculative_decoding")["speculate"]
    tokens, accepted = speculate(tiny_decoder(noise=0.15), model.decoder, PROMPT, 60)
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
