"""Benchmarks of the experts' GEMMs, and of the whole layer."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from infernel import fused_moe, route_tokens
from infernel.testing.agreement import ROUNDINGS, close
from infernel.testing.benchmarks import moe_peers
from infernel.testing.entry import Arguments, Benchmark
from infernel.testing.inputs import Inputs
from infernel.testing.ops.moe_gemms import (
    CODE_TYPES,
    expert_weights,
    gpt_oss_layer,
    grouped_gemm,
    nvfp4_gemm,
    nvfp4_rows,
)
from infernel.testing.ops.moe_routing import random_ids

WEIGHT_BITS = {"float": 16, "int8": 8, "fp8": 8, "fp8 blocks": 8, "4 bits": 4}
# The activations are quantized twice, and a code on a boundary falls to either side.
REQUANTIZED = 4 * ROUNDINGS
# Experts, H and I.
QWEN3, GPT_OSS = (128, 2048, 768), (32, 2880, 2880)
GPT_OSS_TOP_K = 4


def _grouped_benchmarks(label: str, kind: str, shares: Sequence[int], **rivals: Any) -> list[Benchmark]:
    experts, n, k = 32, 4096, 7168
    x_bytes = 1 if kind in CODE_TYPES else 2
    return [
        Benchmark(
            f"{label}, {experts} experts x {rows} rows x {n} x {k}",
            partial(
                grouped_gemm,
                kind=kind,
                counts=[rows] * experts,
                n=n,
                k=k,
                spare=0,
                whole=False,
            ),
            experts * (n * k * WEIGHT_BITS[kind] // 8 + rows * (k * x_bytes + 2 * n)),
            experts * rows * n * k * x_bytes,
            **rivals,
        )
        for rows in shares
    ]


@cache
def _benchmark_ids(tokens: int) -> Tensor:
    """The same on every run, since the floor counts the experts that they touch."""
    return random_ids(Inputs("cpu", torch.float32), tokens, 8, QWEN3[0])


def _qwen3_layer(inputs: Inputs, kind: str, tokens: int) -> Arguments:
    experts, hidden, width = QWEN3
    return {
        "x": inputs.normal(tokens, hidden),
        **expert_weights(inputs, "gate_up", kind, experts, 2 * width, hidden, whole=False),
        **expert_weights(inputs, "down", kind, experts, hidden, width, whole=False),
        "weights": inputs.normal(tokens, 8, std=0.3, dtype=torch.float32).softmax(1),
        "ids": _benchmark_ids(tokens).to(inputs.device, copy=True),
        "out": inputs.poisoned(tokens, hidden),
    }


def layer_benchmark(kind: str, tokens: int) -> Benchmark:
    _, hidden, width = QWEN3
    per_expert, touched = 3 * hidden * width, len(_benchmark_ids(tokens).unique())
    return Benchmark(
        f"Qwen3-30B-A3B, {'bf16' if kind == 'float' else kind}, {tokens} tokens",
        partial(_qwen3_layer, kind=kind, tokens=tokens),
        touched * per_expert * WEIGHT_BITS[kind] // 8 + 4 * tokens * hidden,
        8 * tokens * per_expert * (1 if kind in CODE_TYPES else 2),
        # For 4 bits vLLM calls Marlin's MoE kernel, not this.
        {} if kind == "4 bits" else {"vLLM": moe_peers.vllm_layer},
        agreement=close("out", bound=REQUANTIZED if kind in CODE_TYPES else ROUNDINGS),
    )


@cache
def _gpt_oss_logits(tokens: int) -> Tensor:
    """With no ties, which routers break in different ways."""
    return Inputs("cpu", torch.float32).normal(tokens, GPT_OSS[0]).argsort(1).div(8).bfloat16()


def _gpt_oss_layer(inputs: Inputs, tokens: int) -> Arguments:
    arguments = gpt_oss_layer(inputs, "MXFP4", tokens, GPT_OSS_TOP_K, GPT_OSS, limit=7.0)
    del arguments["weights"], arguments["ids"]
    return arguments | {"logits": _gpt_oss_logits(tokens).to(inputs.device, copy=True), "top_k": GPT_OSS_TOP_K}


def _routed_layer(logits: Tensor, top_k: int, **layer: Any) -> Tensor:
    weights, ids = route_tokens(logits, top_k, renormalize=True)
    return fused_moe(weights=weights, ids=ids, **layer)


def _gpt_oss_benchmark(tokens: int) -> Benchmark:
    """From the logits, since the peer's router also sorts."""
    _, hidden, width = GPT_OSS
    per_expert, touched = 3 * hidden * width, len(_gpt_oss_logits(tokens).topk(GPT_OSS_TOP_K).indices.unique())
    return Benchmark(
        f"new: gpt-oss-20b with its router, MXFP4, {tokens} tokens",
        partial(_gpt_oss_layer, tokens=tokens),
        touched * per_expert * 17 // 32 + 4 * tokens * hidden,
        2 * GPT_OSS_TOP_K * tokens * per_expert,
        {"triton_kernels": moe_peers.vllm_gpt_oss},
        function=_routed_layer,
    )


BENCHMARKS = {
    "grouped_matmul": [
        *_grouped_benchmarks("bf16", "float", (128, 512), stand_ins={"torch._grouped_mm": moe_peers.torch_grouped}),
        *_grouped_benchmarks("fp8 blocks", "fp8 blocks", (128, 512), peers={"DeepGEMM": moe_peers.deep_gemm}),
        *_grouped_benchmarks("int8", "int8", (128,)),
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
            partial(nvfp4_gemm, counts=[8] * 32, n=4096, k=7168, spare=0),
            int(32 * ((4096 + 8) * 7168 * 4.5 / 8 + 2 * 8 * 4096)),
        )
    ],
    "fused_moe": [
        *(layer_benchmark("float", tokens) for tokens in (1, 16, 64, 4096)),
        *(layer_benchmark(kind, 16) for kind in ("fp8 blocks", "int8", "4 bits")),
        *map(_gpt_oss_benchmark, (1, 64, 4096)),
    ],
}
