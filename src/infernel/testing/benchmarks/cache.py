"""Benchmarks of the cache writes, and of advancing a decode step."""

from functools import partial

import torch
from torch import Tensor

from infernel.testing import peers
from infernel.testing.agreement import equal
from infernel.testing.entry import Benchmark
from infernel.testing.ops.cache import (
    COLOSSAL_LAYOUT,
    HND,
    VLLM_LAYOUT,
    cache_write,
    decode_step,
    table_write,
    whole_pages,
)
from infernel.testing.timing import Work

# Lengths whose last tokens fall on every offset of a page.
LAST_TOKENS = [*range(1, 17)] * 512


def _vllm_write(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> Work:
    ops, one = peers.vllm()._C_cache_ops, torch.ones((), device=key.device)
    if key_cache.ndim == 5:
        value_cache = value_cache.permute(0, 2, 3, 1)
    write = ops.reshape_and_cache if key_cache.ndim == 5 else ops.reshape_and_cache_flash
    return partial(write, key, value, key_cache, value_cache, slots, "auto", one, one)


BENCHMARKS = {
    "write_cache": [
        *(
            Benchmark(
                f"{tokens} tokens{label}",
                partial(cache_write, tokens=tokens, shape=(512, 16, 8, 128), layouts=layouts, hostile=False),
                8192 * tokens,
                peers={"vLLM": _vllm_write},
                agreement=equal("key_cache", "value_cache"),
            )
            for label, layouts in (("", ("NHD", "NHD")), (", vLLM layout", VLLM_LAYOUT), (", HND", HND))
            for tokens in (16, 8192)
        ),
        Benchmark(
            "8192 tokens in whole pages, vLLM layout",
            partial(whole_pages, blocks=512, heads=8, size=128, layouts=VLLM_LAYOUT),
            8192 * 8192,
            peers={"vLLM": _vllm_write},
            agreement=equal("key_cache", "value_cache"),
        ),
        *(
            Benchmark(
                f"{case}, ColossalAI layout",
                partial(
                    table_write,
                    lengths=lengths,
                    prompts=prompts,
                    heads=8,
                    size=128,
                    hostile=False,
                    layouts=COLOSSAL_LAYOUT,
                ),
                8192 * (sum(lengths) if prompts else len(lengths)),
            )
            for case, lengths, prompts in (
                ("8 prompts of 1024 tokens", [1024] * 8, True),
                ("last tokens of 16 sequences", LAST_TOKENS[:16], False),
                ("last tokens of 8192 sequences", LAST_TOKENS, False),
            )
        ),
    ],
    "advance_step": [Benchmark("256 sequences", partial(decode_step, sequences=256, live=256), 256 * 44)],
}
