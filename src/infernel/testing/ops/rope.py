"""Samples and benchmarks of rope."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from infernel import apply_rope, rope_and_write_cache
from infernel.testing import peers
from infernel.testing.entry import ONE_ROUNDING, Arguments, Benchmark, Entry, Sample, Tolerance
from infernel.testing.inputs import Inputs
from infernel.testing.ops.cache import E4M3, E5M2, VLLM_LAYOUT, cache_write


def _rope(
    inputs: Inputs,
    tokens: int = 13,
    heads: tuple[int, int] = (7, 3),
    size: int = 64,
    rotary_size: int | None = None,
    interleaved: bool = False,
) -> Arguments:
    query, key = inputs.normal(tokens, sum(heads), size).split(heads, 1)
    rows = max(tokens, 50)
    return {
        "query": query,
        "key": key,
        "cos_sin": inputs.normal(rows, rotary_size or size, std=0.5),
        "positions": inputs.permutation(rows)[:tokens],
        "interleaved": interleaved,
    }


def _latent_slices(inputs: Inputs) -> Arguments:
    """DeepSeek's: the last 64 channels of wider heads."""
    return {
        "query": inputs.normal(5, 6, 192)[..., 128:],
        "key": inputs.normal(5, 1, 576)[..., 512:],
        "cos_sin": inputs.normal(40, 64, std=0.5, dtype=torch.float32),
        "positions": inputs.permutation(40, torch.int32)[:10:2],
        "interleaved": True,
    }


def _fused(
    inputs: Inputs,
    tokens: int = 21,
    heads: int = 6,
    rotary_size: int | None = None,
    interleaved: bool = False,
    **write: Any,
) -> Arguments:
    arguments = cache_write(inputs, tokens, **write)
    return _rope(inputs, tokens, (heads, 0), arguments["key"].shape[2], rotary_size, interleaved) | arguments


def _vllm(query: Tensor, key: Tensor, cos_sin: Tensor, positions: Tensor, interleaved: bool) -> Callable[[], Any]:
    return partial(peers.vllm()._C.rotary_embedding, positions, query, key, query.shape[2], cos_sin, not interleaved)


def _sglang(query: Tensor, key: Tensor, cos_sin: Tensor, positions: Tensor, interleaved: bool) -> Callable[[], Any]:
    return partial(peers.sglang().rotary_embedding, positions, query, key, query.shape[2], cos_sin, not interleaved)


def _vllm_two_calls(
    value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, **rope: Any
) -> Callable[[], Any]:
    rotate, one = _vllm(**rope), torch.ones((), device=value.device)
    write = peers.vllm()._C_cache_ops.reshape_and_cache_flash
    return lambda: (rotate(), write(rope["key"], value, key_cache, value_cache, slots, "auto", one, one))


ENTRIES = [
    Entry(
        "rope",
        apply_rope,
        ONE_ROUNDING,
        samples=[
            Sample("NeoX", _rope),
            Sample("NeoX, partial", partial(_rope, size=80, rotary_size=36)),
            Sample("GPT-J, partial", partial(_rope, size=120, rotary_size=22, interleaved=True)),
            Sample("GPT-J on slices of wider heads", _latent_slices),
            Sample("no key", lambda inputs: _rope(inputs) | {"key": None}),
            Sample("no tokens", partial(_rope, tokens=0)),
        ],
        benchmarks=[
            Benchmark(
                f"{style}, {tokens} tokens",
                partial(_rope, tokens=tokens, heads=(32, 8), size=128, interleaved=style == "GPT-J"),
                4 * tokens * 5120,
                peers={"vLLM": _vllm, "SGLang": _sglang},
            )
            for style in ("NeoX", "GPT-J")
            for tokens in (16, 8192)
        ],
    ),
    Entry(
        "rope",
        rope_and_write_cache,
        # A key that rounds the other way can land on the neighbouring fp8 code.
        {**ONE_ROUNDING, E4M3: Tolerance(2**-9, 2**-3), E5M2: Tolerance(2**-16, 2**-2)},
        samples=[
            Sample("NeoX, NHD", _fused),
            Sample("NeoX, partial, SPLIT", partial(_fused, rotary_size=36, shape=(7, 8, 2, 72), layouts=VLLM_LAYOUT)),
            Sample("GPT-J, e4m3", partial(_fused, rotary_size=32, interleaved=True, layouts=("HND", "HND"), fp8=E4M3)),
        ],
        benchmarks=[
            Benchmark(
                f"{tokens} tokens",
                partial(_fused, tokens=tokens, heads=32, shape=(512, 16, 8, 128), hostile=False),
                4 * tokens * 6144,
                peers={"vLLM, two calls": _vllm_two_calls},
            )
            for tokens in (16, 8192)
        ],
    ),
]
