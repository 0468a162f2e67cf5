"""Samples and benchmarks of the cache writes and copies."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from infernel import copy_blocks, write_cache
from infernel.testing import peers
from infernel.testing.entry import EXACT, Arguments, Benchmark, Entry, Sample
from infernel.testing.inputs import Inputs

VLLM_LAYOUT = ("SPLIT", "TRANSPOSED")
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def cache_write(
    inputs: Inputs,
    tokens: int = 21,
    shape: tuple[int, int, int, int] = (7, 16, 3, 64),
    layouts: tuple[str, str] = ("NHD", "NHD"),
    fp8: torch.dtype | None = None,
    hostile: bool = True,
) -> Arguments:
    """Keys and values cut from one projection. If `hostile`, one slot is padding and one lies past the cache."""
    blocks, page_size, heads, size = shape
    key, value = inputs.normal(tokens, 2 * heads, size).chunk(2, 1)
    slots = inputs.permutation(blocks * page_size)[:tokens]
    if hostile and tokens:
        slots[1], slots[-2] = -1, blocks * page_size
    scales = {"key_scale": inputs.tensor([0.003], torch.float32), "value_scale": 0.3} if fp8 else {}
    key_cache, value_cache = (inputs.cache(layout, shape, fp8) for layout in layouts)
    return {"key": key, "value": value, "key_cache": key_cache, "value_cache": value_cache, "slots": slots, **scales}


def _padded_batch(inputs: Inputs) -> Arguments:
    arguments = cache_write(inputs, shape=(9, 5, 2, 46))
    key_cache, value_cache = inputs.normal(9, 2, 5, 2, 46).unbind(1)
    slots = arguments["slots"].int()[:18]
    narrow = {"value": arguments["value"][..., :30], "value_cache": value_cache[..., :30]}
    return arguments | narrow | {"key_cache": key_cache, "slots": slots}


def _layers_of_one_buffer(inputs: Inputs) -> Arguments:
    layers = [*inputs.normal(12, 4, 3, 16, 72).unbind(1)[1:], inputs.cache("SPLIT", (12, 8, 2, 32))]
    pairs = inputs.tensor([[0, 5], [0, 7], [11, 1], [-1, 2], [3, 12], [4, 10]], torch.int64)
    return {"sources": layers, "destinations": layers, "source_ids": pairs[:, 0], "destination_ids": pairs[:, 1]}


def _between_layouts(inputs: Inputs) -> Arguments:
    return {
        "sources": [inputs.cache("HND", (40, 3, 2, 9)), inputs.normal(40, dtype=E4M3)],
        "destinations": [inputs.cache("NHD", (33, 3, 2, 9)), inputs.poisoned(33, dtype=E4M3)],
        "source_ids": inputs.permutation(40, torch.int32)[:30],
        "destination_ids": inputs.permutation(33)[:30],
    }


def _forked_blocks(inputs: Inputs) -> Arguments:
    layers = [inputs.normal(128, 16, 8, 128) for _ in range(64)]
    source_ids, destination_ids = inputs.permutation(128).chunk(2)
    return {"sources": layers, "destinations": layers, "source_ids": source_ids, "destination_ids": destination_ids}


def _vllm_write(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> Callable[[], Any]:
    ops, one = peers.vllm()._C_cache_ops, torch.ones((), device=key.device)
    if key_cache.ndim == 5:
        value_cache = value_cache.permute(0, 2, 3, 1)
    write = ops.reshape_and_cache if key_cache.ndim == 5 else ops.reshape_and_cache_flash
    return partial(write, key, value, key_cache, value_cache, slots, "auto", one, one)


ENTRIES = [
    Entry(
        "cache",
        write_cache,
        EXACT,
        samples=[
            Sample("NHD", cache_write),
            Sample("HND, page size 1", partial(cache_write, shape=(50, 1, 3, 80), layouts=("HND", "HND"))),
            Sample("SPLIT and TRANSPOSED", partial(cache_write, shape=(7, 8, 3, 120), layouts=VLLM_LAYOUT)),
            Sample("e4m3", partial(cache_write, layouts=VLLM_LAYOUT, fp8=E4M3), every_target=True),
            Sample("e5m2", partial(cache_write, layouts=("SPLIT", "HND"), fp8=E5M2)),
            Sample("spare rows, odd head sizes, interleaved caches", _padded_batch),
            Sample("no tokens", partial(cache_write, tokens=0)),
        ],
        benchmarks=[
            Benchmark(
                f"{tokens} tokens{label}",
                partial(cache_write, tokens=tokens, shape=(512, 16, 8, 128), layouts=layouts, hostile=False),
                8192 * tokens,
                peers={"vLLM": _vllm_write},
            )
            for label, layouts in (("", ("NHD", "NHD")), (", vLLM layout", VLLM_LAYOUT))
            for tokens in (16, 8192)
        ],
    ),
    Entry(
        "cache",
        copy_blocks,
        EXACT,
        samples=[Sample("layers of one buffer", _layers_of_one_buffer), Sample("between layouts", _between_layouts)],
        benchmarks=[Benchmark("64 blocks of 32 KiB, 32 layers", _forked_blocks, 2 * 64 * 64 * 32768)],
    ),
]
