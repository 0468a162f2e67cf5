"""Shapes that servers produce: mixed batches, real models' attention, small projections and whole MoE layers."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch.nn.functional as F

from infernel.runtime.plan import ceil_div
from infernel.testing.benchmarks import attention_peers, gemm
from infernel.testing.benchmarks.attention import FA3, FASTEST, causal_pairs, paged_benchmark
from infernel.testing.benchmarks.moe_gemms import layer_benchmark
from infernel.testing.entry import SERVING, Arguments, Benchmark, Peer
from infernel.testing.inputs import Inputs
from infernel.testing.ops.attention import paged_batch
from infernel.testing.ops.cache import E4M3

Batch = list[tuple[int, int]]
"""Each sequence's new tokens, and all its tokens."""


def _decodes(count: int, length: int) -> Batch:
    return [(1, length + 37 * (index % 29)) for index in range(count)]


def _batch(inputs: Inputs, has_sinks: bool = False, context: int = 0, **options: Any) -> Arguments:
    """The table has room for `context` tokens."""
    arguments = paged_batch(inputs, **options)
    table, page_size = arguments["block_table"], arguments["key_cache"].shape[1]
    spare = max(0, ceil_div(context, page_size) - table.shape[1])
    sinks = inputs.normal(arguments["query"].shape[1]) if has_sinks else None
    return arguments | {"block_table": F.pad(table, (0, spare)), "sinks": sinks}


def paged_case(case: str, batch: Batch, peers: Mapping[str, Peer] = FA3, **options: Any) -> Benchmark:
    queries, lengths = zip(*batch, strict=True)
    return paged_benchmark(case, lengths, peers, queries, _batch, **options)


def _sequences(
    inputs: Inputs, count: int, length: int, heads: tuple[int, int], sizes: tuple[int, int], causal: bool
) -> Arguments:
    tokens, starts = count * length, inputs.tensor([*accumulate([length] * count, initial=0)])
    return {
        "query": inputs.normal(tokens, heads[0], sizes[0]),
        "key_cache": inputs.normal(tokens, 1, heads[1], sizes[0]),
        "value_cache": inputs.normal(tokens, 1, heads[1], sizes[1]),
        "block_table": None,
        "seq_lens": starts.diff(),
        "query_starts": starts,
        "key_starts": starts[:-1],
        "lookahead": 0 if causal else None,
        "out": inputs.poisoned(tokens, heads[0], sizes[1]),
    }


def _packed(
    case: str, count: int, length: int, heads: tuple[int, int], sizes: tuple[int, int], causal: bool = True
) -> Benchmark:
    return Benchmark(
        case,
        partial(_sequences, count=count, length=length, heads=heads, sizes=sizes, causal=causal),
        2 * count * length * sum(heads) * sum(sizes),
        2 * count * (causal_pairs(length, length) if causal else length**2) * heads[0] * sum(sizes),
        {"FA3": attention_peers.packed_fa3},
    )


def _gemms(kind: gemm.Format, *weights: tuple[int, int]) -> list[Benchmark]:
    return [kind.benchmark((m, n, k)) for m in (8, 48, 256, 1024) for n, k in weights]


GPT_OSS: dict[str, Any] = {"heads": (64, 8), "size": 64, "has_sinks": True}
# Llama 3 8B's output projection, and 70B's QKV projection on 8 ranks.
PROJECTIONS = (4096, 4096), (1280, 8192)

CASES = {
    "paged_attention": [
        paged_case("mixed: 2048-token chunk + 63 decodes", [(2048, 4096), *_decodes(63, 1500)]),
        paged_case("mixed: 512-token chunk over 16k + 127 decodes", [(512, 16384), *_decodes(127, 1000)]),
        paged_case("mixed: 1024-token chunk over 8k + 255 decodes", [(1024, 8192), *_decodes(255, 500)]),
        paged_case("mixed: 8000-token prompt + 192 decodes", [(8000, 8000), *_decodes(192, 2000)]),
        paged_case("prefix hit: 16 x 64 new over 8k", [(64, 8192)] * 16),
        paged_case("short prompts: 64 x 100", [(100, 100)] * 64),
        paged_case("Gemma 3 prefill 8192, window 1024", [(8192, 8192)], heads=(32, 16), window=1024),
        paged_case(
            "Gemma 2 prefill 4096, softcap, heads of 256", [(4096, 4096)], heads=(16, 8), size=256, softcap=50.0
        ),
        paged_case("gpt-oss prefill 4096, sinks", [(4096, 4096)], **GPT_OSS),
        paged_case("gpt-oss prefill 4096, sinks, window 128", [(4096, 4096)], **GPT_OSS, window=128),
        paged_case("gpt-oss decode 64, sinks", _decodes(64, 4000), **GPT_OSS),
        paged_case("gpt-oss decode 64, sinks, window 128", _decodes(64, 4000), **GPT_OSS, window=128),
        paged_case("fp8 cache prefill 4096", [(4096, 4096)], fp8=E4M3),
        paged_case("fp8 cache decode 64", _decodes(64, 4000), fp8=E4M3),
        paged_case("Phi-3 prefill 4096, heads of 96", [(4096, 4096)], heads=(32, 32), size=96),
        paged_case("Phi-3 decode 32, heads of 96", _decodes(32, 2000), heads=(32, 32), size=96),
        paged_case("70B on 8 ranks decode 128", _decodes(128, 2000), FASTEST, heads=(8, 1)),
        paged_case("Qwen3.5 decode 64, heads of 256", _decodes(64, 4000), heads=(16, 2), size=256),
        paged_case("decode 4 x 300, table for 128k", _decodes(4, 300), FASTEST, context=131072),
        paged_case("decode 512 x 200", _decodes(512, 200), FASTEST),
        _packed("packed causal 4 x 2048", 4, 2048, (32, 8), (128, 128)),
        _packed("MLA prefill 2 x 4096, 192/128", 2, 4096, (32, 32), (192, 128)),
        _packed("vision tower 4 x 4096, heads of 80", 4, 4096, (16, 16), (80, 80), causal=False),
        replace(paged_case("batch-invariant decode 1 x 32768", [(1, 32768)]), batch_invariant=True),
        replace(paged_case("batch-invariant prefill 8192", [(8192, 8192)]), batch_invariant=True),
    ],
    "scaled_matmul": [*_gemms(gemm.FP8, *PROJECTIONS), *_gemms(gemm.BF16, *PROJECTIONS)],
    "block_scaled_matmul": [
        # SGLang's kernel needs whole blocks along N.
        *_gemms(replace(gemm.FP8_BLOCKS, peers={"DeepGEMM": gemm.FP8_BLOCKS.peers["DeepGEMM"]}), (2112, 7168)),
        *_gemms(gemm.FP8_BLOCKS, (7168, 2048)),
    ],
    "gptq_matmul": _gemms(gemm.GPTQ, *PROJECTIONS),
    "awq_matmul": _gemms(gemm.AWQ, (6144, 4096)),
    "fused_moe": [
        layer_benchmark(kind, tokens) for kind in ("float", "fp8 blocks") for tokens in (16, 256, 2048, 8192)
    ],
}
BENCHMARKS = {op: [replace(item, case=f"{SERVING} {item.case}") for item in items] for op, items in CASES.items()}
