"""Other libraries' matrix products, called with the native ops' arguments."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from infernel.testing import peers

Work = Callable[[], Any]


def sglang_scaled(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, out: Tensor) -> Work:
    product = peers.sglang().int8_scaled_mm if x.dtype == torch.int8 else peers.sglang().fp8_scaled_mm
    return partial(product, x, weight.T, x_scale, weight_scale, out.dtype)


def torch_scaled(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, out: Tensor) -> Work:
    scales = x_scale[:, None], weight_scale[None, :]
    return partial(torch._scaled_mm, x, weight.T, *scales, out_dtype=out.dtype, use_fast_accum=True)


def sglang_block_scaled(x: Tensor, weight: Tensor, x_scales: Tensor, weight_scales: Tensor, out: Tensor) -> Work:
    return partial(peers.sglang().fp8_blockwise_scaled_mm, x, weight.T, x_scales, weight_scales.T, out.dtype)


def deep_gemm(x: Tensor, weight: Tensor, x_scales: Tensor, weight_scales: Tensor, out: Tensor) -> Work:
    library = importlib.import_module("vllm.third_party.deep_gemm")
    return partial(library.fp8_gemm_nt, (x, x_scales.abs()), (weight, weight_scales.abs()), out)


def cublas_bf16(x: Tensor, weight: Tensor, out: Tensor, **_: Any) -> Work:
    """The product that NVFP4 replaces."""
    dense_x, dense_weight = (torch.randn(len(a), 2 * a.shape[1], device=a.device, dtype=out.dtype) for a in (x, weight))
    return partial(torch.mm, dense_x, dense_weight.T, out=out)


def _no_index(x: Tensor) -> Tensor:
    return x.new_empty(0, dtype=torch.int32)


def _four_bit_type() -> int:
    return importlib.import_module("vllm.scalar_type").scalar_types.uint4b8.id


def vllm_gptq(x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor, **_: Any) -> Work:
    return partial(peers.vllm()._C.gptq_gemm, x, weight, zeros, scales, _no_index(x), True, False, 4)


def machete(x: Tensor, weight: Tensor, scales: Tensor, **_: Any) -> Work:
    """Like Marlin, it is timed on its own repacking of the weight, and without zero points."""
    ops, kind = peers.vllm()._C, _four_bit_type()
    packed = ops.machete_prepack_B(weight.T.contiguous().T, x.dtype, kind, x.dtype)
    return partial(ops.machete_mm, x, packed, kind, None, scales, None, x.shape[1] // len(scales), None, None, None)


def marlin(x: Tensor, weight: Tensor, scales: Tensor, **_: Any) -> Work:
    ops, (tokens, depth), features = peers.vllm()._C, x.shape, weight.shape[1]
    packed = ops.gptq_marlin_repack(weight, _no_index(x), depth, features, 4, False)
    operands = x, None, packed, None, scales, None, None, None, None, None, x.new_zeros(1024, dtype=torch.int32)
    return partial(ops.marlin_gemm, *operands, _four_bit_type(), tokens, features, depth, True, False, True, False)


def sglang_awq(x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor, out: Tensor) -> Work:
    dequantize = peers.sglang().awq_dequantize
    return lambda: torch.mm(x, dequantize(weight, scales, zeros), out=out)


def sglang_qserve(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, out: Tensor, **rest: Any) -> Work:
    if "x_sum" in rest:
        operands = weight_scale, x_scale, rest["weight_offset"], rest["x_sum"]
        return partial(peers.sglang().qserve_w4a8_per_chn_gemm, x, weight, *operands, out)
    operands = rest["group_zeros"], rest["group_scales"], weight_scale, x_scale
    return partial(peers.sglang().qserve_w4a8_per_group_gemm, x, weight, *operands, out)
