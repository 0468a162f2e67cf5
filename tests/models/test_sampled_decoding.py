"""Sampling and grammar masks in the decode loop."""

from importlib import import_module

import pytest
import torch
from tiny_decoders import DEVICE, PROMPT, tiny_language_model
from typer.testing import CliRunner

from infernel.cli import app
from infernel.models.decode_loop import DecodeLoop, Sampling, prefill
from infernel.sampling.sample import sample


@pytest.fixture(scope="module")
def model():
    return tiny_language_model()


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
