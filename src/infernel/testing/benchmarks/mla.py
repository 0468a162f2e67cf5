"""Benchmarks of MLA and its cache."""

import importlib
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from infernel import AttentionSchedule
from infernel.testing import peers
from infernel.testing.agreement import close, equal
from infernel.testing.benchmarks.attention import FP8_WEIGHTS
from infernel.testing.entry import Arguments, Benchmark
from infernel.testing.inputs import Inputs
from infernel.testing.ops.cache import E4M3
from infernel.testing.ops.mla import mla_batch, new_rows, rows_to_gather
from infernel.testing.timing import Work


def flash_mla(
    query: Tensor,
    rope_query: Tensor,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    scale: float,
    cache_scale: Tensor | None = None,
    **_: Tensor,
) -> Work:
    """For sequences with equally many queries. Its schedule, and the query in the cache's dtype, are not timed."""
    module = importlib.import_module("sgl_kernel.flash_mla")
    joined = torch.cat([query, rope_query], 2).unflatten(0, (len(seq_lens), -1)).to(cache.dtype)
    rows = joined.shape[1] * joined.shape[2]
    schedule = module.get_mla_metadata(seq_lens, rows, 1, is_fp8_kvcache=cache_scale is not None)
    arguments = joined, cache.unsqueeze(2), block_table, seq_lens, query.shape[2], *schedule
    scales = {} if cache_scale is None else {"descale_q": cache_scale.new_ones(1), "descale_k": cache_scale.view(1)}
    return partial(module.flash_mla_with_kvcache, *arguments, softmax_scale=scale, causal=joined.shape[1] > 1, **scales)


def _batch(inputs: Inputs, **options: Any) -> Arguments:
    """Beside an fp8 cache the query has values that e4m3 holds, so that the peer gets the same."""
    arguments = mla_batch(inputs, hostile=False, **options)
    if arguments["cache"].dtype == E4M3:
        for name in "query", "rope_query":
            arguments[name].copy_(arguments[name].to(E4M3))
    return arguments


def _benchmark(batch: int, length: int, heads: int, note: str = "", **options: Any) -> Benchmark:
    codes, tokens = options.get("codes"), sum(options.get("queries", [batch]))
    item = 1 if codes else 2
    return Benchmark(
        f"{batch} x {length}, {heads} heads{note}",
        partial(_batch, lengths=[length] * batch, heads=heads, **options),
        batch * length * (576 * item + 8 * (codes == torch.int8)) + tokens * heads * (576 * item + 1024),
        item * tokens * heads * length * 1088,
        {} if codes == torch.int8 else {"FlashMLA": flash_mla},
        agreement=FP8_WEIGHTS if codes else close("out"),
    )


def _scheduled_ahead(benchmark: Benchmark) -> Benchmark:
    """As in every layer but a step's first, and as FlashMLA is always timed."""
    return replace(benchmark, make=lambda inputs: benchmark.make(inputs) | {"schedule": AttentionSchedule()})


def vllm_write(latent: Tensor, rope_key: Tensor, cache: Tensor, slots: Tensor) -> Work:
    one = torch.ones((), device=cache.device)
    return partial(peers.vllm()._C_cache_ops.concat_and_cache_mla, latent, rope_key, cache, slots, "auto", one)


def vllm_gather(cache: Tensor, block_table: Tensor, row_starts: Tensor, out: Tensor, **_: Any) -> Work:
    gather = peers.vllm()._C_cache_ops.cp_gather_cache
    return partial(gather, cache, out, block_table, row_starts, len(block_table), None)


BENCHMARKS = {
    "mla_attention": [
        _benchmark(64, 4096, 16),
        _benchmark(1, 32768, 16),
        _benchmark(64, 4096, 128),
        _scheduled_ahead(_benchmark(64, 4096, 128, ", scheduled ahead")),
        _benchmark(64, 4096, 16, ", 2 query tokens", queries=[2] * 64),
        _benchmark(64, 4096, 16, ", int8", codes=torch.int8, int8_query=True),
        _benchmark(64, 4096, 16, ", fp8", codes=E4M3),
    ],
    "write_mla_cache": [
        Benchmark(
            f"{t} tokens",
            partial(new_rows, tokens=t, padded=False),
            2304 * t,
            peers={"vLLM": vllm_write},
            agreement=equal("cache"),
        )
        for t in (16, 8192)
    ],
    "gather_mla_cache": [
        Benchmark(
            f"16 x 8192{note}",
            partial(rows_to_gather, counts=[8192] * 16, page_size=64, codes=codes, hostile=False),
            16 * 8192 * (1152 + row_bytes),
            peers={} if codes else {"vLLM": vllm_gather},
            agreement=equal("out"),
        )
        for note, codes, row_bytes in (("", None, 1152), (", int8", torch.int8, 584))
    ],
}
