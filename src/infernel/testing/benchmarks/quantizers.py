"""Benchmarks of the quantizers, alone and fused, and of AWQ's dequantization."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from infernel.quant.absmax import E4M3
from infernel.testing import peers
from infernel.testing.agreement import E4M3_STEP, INT8_STEP, ROUNDINGS, Agreement, equal
from infernel.testing.entry import Arguments, Benchmark, Peer
from infernel.testing.ops.quantizers import awq_weight, dense_rows, gated_rows, normed_rows, nvfp4_rows, whole_tensor
from infernel.testing.timing import Work


def sglang_quantizer(
    x: Tensor, out: Tensor, scales: Tensor, group_size: int | None = None, *, v2: bool = False, **_: Any
) -> Work:
    ops = peers.sglang_ops()
    if group_size is None:
        return partial(ops.sgl_per_token_quant_fp8.default, x, out, scales)
    limits = (-448.0, 448.0) if out.dtype == E4M3 else (-128.0, 127.0)
    arguments = x, out, scales, group_size, 1e-10, *limits, False
    if v2:
        return partial(ops.sgl_per_token_group_quant_8bit_v2.default, *arguments, False, None)
    return partial(ops.sgl_per_token_group_quant_8bit.default, *arguments)


def vllm_quantizer(x: Tensor, out: Tensor, scales: Tensor, group_size: int | None = None, **_: Any) -> Work:
    ops = peers.vllm()._C
    if group_size is not None:
        return partial(ops.per_token_group_fp8_quant, x, out, scales, group_size, 1e-10, -448, 448, False, False, False)
    op = ops.dynamic_per_token_scaled_fp8_quant if out.dtype == E4M3 else ops.dynamic_scaled_int8_quant
    return partial(op, out, x, scales, None)


def vllm_per_tensor(x: Tensor, scale: Tensor, update_scale: bool, out: Tensor) -> Work:
    ops = peers.vllm()._C
    return partial(ops.dynamic_scaled_fp8_quant if update_scale else ops.static_scaled_fp8_quant, out, x, scale)


def _norm_then_quantize(x: Tensor, weight: Tensor, residual: Tensor | None, **outputs: Any) -> Work:
    ops = peers.sglang_ops()
    if residual is None:
        normed = torch.empty_like(x)
        first = partial(ops.rmsnorm.default, normed, x, weight, 1e-6, False)
    else:
        normed, first = x, partial(ops.fused_add_rmsnorm.default, x, residual, weight, 1e-6, False)
    second = sglang_quantizer(normed, **outputs)
    return peers.chain(first, second)


def _activate_then_quantize(x: Tensor, **outputs: Any) -> Work:
    activated = x.new_empty(outputs["out"].shape)
    first = partial(peers.sglang_ops().silu_and_mul.default, activated, x)
    second = sglang_quantizer(activated, **outputs)
    return peers.chain(first, second)


def _vllm_norm(x: Tensor, weight: Tensor, residual: Tensor | None, out: Tensor, scales: Tensor, **_: Any) -> Work:
    return partial(peers.vllm()._C.rms_norm_dynamic_per_token_quant, out, x, weight, scales, 1e-6, None, residual)


def _vllm_activation(x: Tensor, out: Tensor, scales: Tensor, group_size: int, **_: Any) -> Work:
    return partial(peers.vllm()._C.silu_and_mul_per_block_quant, out, x, scales, group_size, None, False)


def _sglang_awq(weight: Tensor, scales: Tensor, zeros: Tensor) -> Work:
    return partial(peers.sglang().awq_dequantize, weight, scales, zeros)


ROW_PEERS: dict[str, Peer] = {"SGLang": sglang_quantizer, "vLLM": vllm_quantizer}
# Each scheme's options and peers.
SCHEMES: dict[str, tuple[Arguments, dict[str, Peer]]] = {
    "fp8 per token": ({}, ROW_PEERS),
    "fp8 per 128": ({"group_size": 128}, ROW_PEERS | {"SGLang v2": partial(sglang_quantizer, v2=True)}),
    "int8 per token": ({"dtype": torch.int8}, {"vLLM": vllm_quantizer}),
}
TOKENS = (16, 8192)
# A fused op's peers round what they quantize to 16 bits first.
FUSED = {"out": E4M3_STEP, "scales": ROUNDINGS}


BENCHMARKS = {
    "quantize": [
        Benchmark(
            f"{name}, {t} x 4096",
            partial(dense_rows, shape=(t, 4096), **options),
            3 * t * 4096,
            peers=rivals,
            agreement=Agreement({"out": INT8_STEP if "int8" in name else E4M3_STEP, "scales": 1e-5}),
        )
        for name, (options, rivals) in SCHEMES.items()
        for t in TOKENS
    ],
    "quantize_per_tensor": [
        Benchmark(
            f"{'dynamic' if update else 'static'}, {t} x 4096",
            partial(whole_tensor, shape=(t, 4096), scale=0.0 if update else 0.01, update_scale=update),
            3 * t * 4096,
            peers={"vLLM": vllm_per_tensor},
            agreement=Agreement({"out": E4M3_STEP, "scale": 1e-5}),
        )
        for update in (False, True)
        for t in TOKENS
    ],
    "quantize_nvfp4": [Benchmark(f"{t} x 4096", partial(nvfp4_rows, rows=t, width=4096), 41 * t * 256) for t in TOKENS],
    "rms_norm_and_quantize": [
        Benchmark(
            f"{'residual, ' if adds else ''}{t} x 4096",
            partial(normed_rows, shape=(t, 4096), adds=adds),
            (7 if adds else 3) * t * 4096,
            peers={"vLLM": _vllm_norm},
            stand_ins={"SGLang, two calls": _norm_then_quantize},
            agreement=Agreement(FUSED | ({"residual": ROUNDINGS} if adds else {})),
        )
        for adds in (False, True)
        for t in TOKENS
    ],
    "gated_activation_and_quantize": [
        Benchmark(
            f"{name}, {t} x 14336",
            partial(gated_rows, shape=(t, 14336), **SCHEMES[name][0]),
            5 * t * 14336,
            peers={"vLLM": _vllm_activation} if "128" in name else {},
            stand_ins={"SGLang, two calls": _activate_then_quantize},
            agreement=Agreement(FUSED),
        )
        for name in ("fp8 per token", "fp8 per 128")
        for t in TOKENS
    ],
    "dequantize_awq": [
        Benchmark(
            "4096 x 14336",
            partial(awq_weight, k=4096, n=14336, group_size=128),
            5 * 2048 * 14336,
            peers={"SGLang": _sglang_awq},
            agreement=equal("out"),
            dtype=torch.float16,
        )
    ],
}
