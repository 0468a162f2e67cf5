"""PyTorch's global settings change nothing in loading or generating."""

import sys
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from tiny_models import save_with_tokenizer, tiny_model

from infernel.models import load_model
from infernel.models.decode_loop import DecodeLoop, prefill


@contextmanager
def changed(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


default_dtype = partial(changed, torch.get_default_dtype, torch.set_default_dtype)
SETTINGS = {
    "default float16": partial(default_dtype, torch.float16),
    "default float64": partial(default_dtype, torch.float64),
    "default device": partial(torch.device, "meta"),
    "autocast": partial(torch.autocast, "cpu", torch.bfloat16),
    "inference mode": torch.inference_mode,
    "deterministic": partial(
        changed, torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True
    ),
}


def results(folder, **options):
    model = load_model(folder, device="cpu", **options)
    cache = model.decoder.allocate_cache([8])
    loop = DecodeLoop(model.decoder, cache, [3], prefill(model.decoder, cache, [[5, 6, 7]]))
    loop.step()
    drawn = model.generate(["w5 w6", "w9"], max_new_tokens=2, top_p=0.9, top_k=sys.maxsize, seed=1)
    return loop.logits.tolist(), drawn.token_ids


@pytest.mark.parametrize(
    ("model_type", "options"), [("qwen3", {}), ("mixtral", {"dtype": torch.float16, "quantize": "int4"})]
)
def test_no_setting_changes_a_result(model_type, options, tmp_path):
    model = tiny_model(model_type)
    model.generation_config.repetition_penalty = 1.3
    folder = save_with_tokenizer(model, tmp_path)
    expected = results(folder, **options)
    for name, setting in SETTINGS.items():
        with setting():
            assert results(folder, **options) == expected, name
