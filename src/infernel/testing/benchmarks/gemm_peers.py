"""Other libraries' GEMMs, called with the native ops' arguments. Repacking an operand is not timed."""

import importlib
from functools import partial
from typing import Any

import torch
from torch import Tensor

from infernel.quant.nvfp4 import decode_nvfp4
from infernel.quant.packing import pack_awq, pack_gptq, unpack_awq, unpack_gptq
from infernel.runtime.plan import ceil_div
from infernel.testing import peers
from infernel.testing.timing import Work


def cublas(x: Tensor, weight: Tensor, out: Tensor) -> Work:
    return partial(torch.mm, x, weight.T, out=out)


def sglang_scaled(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, out: Tensor) -> Work:
    gemm = peers.sglang().int8_scaled_mm if x.dtype == torch.int8 else peers.sglang().fp8_scaled_mm
    return partial(gemm, x, weight.T, x_scale, weight_scale, out.dtype)


def vllm_scaled(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, out: Tensor) -> Work:
    return partial(peers.vllm()._C.cutlass_scaled_mm, out, x, weight.T, x_scale[:, None], weight_scale[:, None], None)


def torch_scaled(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, out: Tensor) -> Work:
    scales = x_scale[:, None], weight_scale[None, :]
    return partial(torch._scaled_mm, x, weight.T, *scales, out_dtype=out.dtype, use_fast_accum=True)


def sglang_block_scaled(x: Tensor, weight: Tensor, x_scales: Tensor, weight_scales: Tensor, out: Tensor) -> Work:
    return partial(peers.sglang().fp8_blockwise_scaled_mm, x, weight.T, x_scales, weight_scales.T, out.dtype)


def deep_gemm(x: Tensor, weight: Tensor, x_scales: Tensor, weight_scales: Tensor, out: Tensor) -> Work:
    """An engine's quantizer writes the scales in columns aligned for TMA."""
    tokens, blocks = x_scales.shape
    aligned = x_scales.new_zeros(blocks, 4 * ceil_div(tokens, 4)).T[:tokens].copy_(x_scales)
    return partial(peers.deep_gemm().fp8_gemm_nt, (x, aligned), (weight, weight_scales), out)


def cublas_for_nvfp4(
    x: Tensor, weight: Tensor, x_scales: Tensor, weight_scales: Tensor, alpha: Tensor, out: Tensor
) -> Work:
    """The GEMM that NVFP4 replaces."""
    dense_x, dense_weight = decode_nvfp4(x, x_scales) * alpha, decode_nvfp4(weight, weight_scales)
    return cublas(dense_x.to(out.dtype), dense_weight.to(out.dtype), out)


def _no_index(x: Tensor) -> Tensor:
    return x.new_empty(0, dtype=torch.int32)


def vllm_gptq(x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor, **_: Any) -> Work:
    return partial(peers.vllm()._C.gptq_gemm, x, weight, zeros, scales, _no_index(x), True, False, 4)


def _four_bits(weight: Tensor, zeros: Tensor, is_gptq: bool) -> tuple[Tensor, Tensor | None, int]:
    """Codes in GPTQ's plain layout, zero points and vLLM's id of the type, for symmetric shuffled GPTQ or for AWQ."""
    types = importlib.import_module("vllm.scalar_type").scalar_types
    if is_gptq:
        return pack_gptq(unpack_gptq(weight, shuffled=True)), None, types.uint4b8.id
    return pack_gptq(unpack_awq(weight)), unpack_awq(zeros), types.uint4.id


def machete(x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor, shuffled: bool = False, **_: Any) -> Work:
    ops, (words, points, kind) = peers.vllm()._C, _four_bits(weight, zeros, shuffled)
    packed = ops.machete_prepack_B(words.T.contiguous().T, x.dtype, kind, x.dtype)
    offsets = None if points is None else -scales * points
    return partial(ops.machete_mm, x, packed, kind, None, scales, offsets, x.shape[1] // len(scales), None, None, None)


def _in_marlins_order(values: Tensor) -> Tensor:
    """Each 64 columns are transposed as a square."""
    return values.unflatten(1, (-1, 8, 8)).mT.flatten(1)


def marlin(x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor, shuffled: bool = False, **_: Any) -> Work:
    ops, (words, points, kind) = peers.vllm()._C, _four_bits(weight, zeros, shuffled)
    (m, k), n = x.shape, scales.shape[1]
    packed = ops.gptq_marlin_repack(words, _no_index(x), k, n, 4, False)
    points = None if points is None else pack_awq(_in_marlins_order(points))
    locks = x.new_zeros(1024, dtype=torch.int32)
    operands = x, None, packed, None, _in_marlins_order(scales), None, None, points, None, None, locks
    return partial(ops.marlin_gemm, *operands, kind, m, n, k, True, False, True, False)


def sglang_qserve(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, out: Tensor, **rest: Any) -> Work:
    if "x_sum" in rest:
        operands = weight_scale, x_scale, rest["weight_offset"], rest["x_sum"]
        return partial(peers.sglang().qserve_w4a8_per_chn_gemm, x, weight, *operands, out)
    operands = rest["group_zeros"], rest["group_scales"], weight_scale, x_scale
    return partial(peers.sglang().qserve_w4a8_per_group_gemm, x, weight, *operands, out)
