"""Benchmarks of the matrix products."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import permutations

import torch

from infernel.testing.benchmarks import gemm_peers
from infernel.testing.entry import Arguments, Benchmark, Peer
from infernel.testing.ops.gemm import (
    awq_product,
    block_scaled_product,
    int8_product,
    nvfp4_product,
    qserve_product,
    scaled_product,
    shuffled_product,
)

FEATURES, DEPTH = 14336, 4096
# Qwen2.5 7B's MLP.
UNTUNED = [(tokens, *widths) for widths in permutations((18944, 3584)) for tokens in (3, 100, 777)]


def _benchmarks(
    label: str,
    make: Callable[..., Arguments],
    token_counts: Sequence[int],
    bits: tuple[float, float],
    peers: Mapping[str, Peer],
    dtype: torch.dtype = torch.bfloat16,
) -> list[Benchmark]:
    """`bits` are those of an activation and of a weight. A format that has several cases gets the untuned ones too."""
    shapes = [(tokens, FEATURES, DEPTH) for tokens in token_counts] + (UNTUNED if len(token_counts) > 1 else [])
    return [
        Benchmark(
            f"{'untuned, ' * (depth != DEPTH)}{label}, {tokens} x {features} x {depth}",
            partial(make, shape=(tokens, features, depth)),
            int(depth * (tokens * bits[0] + features * bits[1]) / 8) + 2 * tokens * features,
            # The floor knows only the 16-bit peak, and 8-bit products run at twice that.
            2 * tokens * features * depth // (2 if bits[0] == 8 else 1),
            peers,
            dtype,
        )
        for tokens, features, depth in shapes
    ]


TOKENS = (16, 128, 4096)
FP8_PEERS: dict[str, Peer] = {"SGLang": gemm_peers.sglang_scaled, "torch._scaled_mm": gemm_peers.torch_scaled}
BLOCK_PEERS: dict[str, Peer] = {"SGLang": gemm_peers.sglang_block_scaled, "DeepGEMM": gemm_peers.deep_gemm}
GPTQ_PEERS: dict[str, Peer] = {"vLLM": gemm_peers.vllm_gptq, "Machete": gemm_peers.machete, "Marlin": gemm_peers.marlin}
QSERVE_PEERS: dict[str, Peer] = {"QServe": gemm_peers.sglang_qserve}


BENCHMARKS = {
    "scaled_matmul": [
        *_benchmarks("fp8", partial(scaled_product, whole=False), TOKENS, (8, 8), FP8_PEERS),
        *_benchmarks("int8", int8_product, TOKENS, (8, 8), {"SGLang": gemm_peers.sglang_scaled}),
    ],
    "block_scaled_matmul": _benchmarks("fp8", partial(block_scaled_product, whole=False), TOKENS, (8, 8), BLOCK_PEERS),
    "nvfp4_matmul": _benchmarks("NVFP4", nvfp4_product, (16,), (4.5, 4.5), {"cuBLAS, bf16": gemm_peers.cublas_bf16}),
    "gptq_matmul": _benchmarks("4 bits", shuffled_product, (1, *TOKENS), (16, 4), GPTQ_PEERS, torch.float16),
    "awq_matmul": _benchmarks(
        "4 bits", awq_product, (16,), (16, 4), {"SGLang, two calls": gemm_peers.sglang_awq}, torch.float16
    ),
    "qserve_matmul": [
        *_benchmarks("per channel", qserve_product, (1, *TOKENS), (8, 4), QSERVE_PEERS, torch.float16),
        *_benchmarks("per 128", partial(qserve_product, group_size=128), (16,), (8, 4), QSERVE_PEERS, torch.float16),
    ],
}
