"""Benchmarks of the experts' products, and of the whole layer."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from infernel.testing.benchmarks import moe_peers
from infernel.testing.entry import Arguments, Benchmark, Peer
from infernel.testing.inputs import Inputs
from infernel.testing.ops.moe_products import CODE_TYPES, grouped_product, layer, nvfp4_product, nvfp4_rows
from infernel.testing.ops.moe_routing import random_ids

WEIGHT_BITS = {"float": 16, "int8": 8, "fp8": 8, "fp8 blocks": 8, "4 bits": 4}
# Experts, H and I.
QWEN3 = (128, 2048, 768)


def _grouped_benchmarks(label: str, kind: str, shares: Sequence[int], peers: Mapping[str, Peer]) -> list[Benchmark]:
    experts, features, depth = 32, 4096, 7168
    x_bytes = 1 if kind in CODE_TYPES else 2
    return [
        Benchmark(
            f"{label}, {experts} experts x {rows} rows x {features} x {depth}",
            partial(
                grouped_product,
                kind=kind,
                counts=[rows] * experts,
                features=features,
                depth=depth,
                spare=0,
                whole=False,
            ),
            experts * (features * depth * WEIGHT_BITS[kind] // 8 + rows * (depth * x_bytes + 2 * features)),
            # 8-bit products run at twice the 16-bit peak, which is the only one that the floor knows.
            experts * rows * features * depth * x_bytes,
            peers,
        )
        for rows in shares
    ]


def _benchmark_ids(tokens: int) -> Tensor:
    """The same on every run, since the floor counts the experts that they touch."""
    return random_ids(Inputs("cpu", torch.float32), tokens, 8, QWEN3[0])


def _qwen3_layer(inputs: Inputs, kind: str, tokens: int) -> Arguments:
    return layer(inputs, kind, tokens, 8, QWEN3, ids=_benchmark_ids(tokens).to(inputs.device))


def _layer_benchmark(label: str, kind: str, tokens: int) -> Benchmark:
    _, hidden, width = QWEN3
    per_expert, touched = 3 * hidden * width, len(_benchmark_ids(tokens).unique())
    return Benchmark(
        f"Qwen3-30B-A3B, {label}, {tokens} tokens",
        partial(_qwen3_layer, kind=kind, tokens=tokens),
        touched * per_expert * WEIGHT_BITS[kind] // 8 + 4 * tokens * hidden,
        8 * tokens * per_expert * (1 if kind in CODE_TYPES else 2),
    )


BENCHMARKS = {
    "grouped_matmul": [
        *_grouped_benchmarks("bf16", "float", (128, 512), {"torch._grouped_mm": moe_peers.torch_grouped}),
        *_grouped_benchmarks("fp8 blocks", "fp8 blocks", (128, 512), {"DeepGEMM": moe_peers.deep_gemm}),
        *_grouped_benchmarks("int8", "int8", (128,), {}),
    ],
    "grouped_quantize_nvfp4": [
        Benchmark(
            "32 experts x 128 rows x 7168",
            partial(nvfp4_rows, counts=[128] * 32, width=7168, spare=0),
            int(32 * 128 * 7168 * (2 + 4.5 / 8)),
        )
    ],
    "grouped_nvfp4_matmul": [
        Benchmark(
            "32 experts x 8 rows x 4096 x 7168",
            partial(nvfp4_product, counts=[8] * 32, features=4096, depth=7168, spare=0),
            int(32 * ((4096 + 8) * 7168 * 4.5 / 8 + 2 * 8 * 4096)),
        )
    ],
    "fused_moe": [
        *(_layer_benchmark("bf16", "float", tokens) for tokens in (1, 16, 64, 4096)),
        *(_layer_benchmark(kind, kind, 16) for kind in ("fp8 blocks", "int8", "4 bits")),
    ],
}
