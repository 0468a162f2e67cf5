"""`sgl_kernel.gemm`: the quantizers and the quantized GEMMs."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from infernel.compat._names import own_names
from infernel.compat._ops import extended
from infernel.compat.sgl_kernel._ops import RAW
from infernel.gemm.common import partners_of
from infernel.gemm.nvfp4 import nvfp4_matmul
from infernel.gemm.qserve import qserve_matmul
from infernel.gemm.scaled import block_scaled_matmul, scaled_matmul
from infernel.moe import nvfp4 as grouped_nvfp4
from infernel.moe.rows import gather_rows
from infernel.quant.absmax import E4M3, E4M3_FNUZ, quantize
from infernel.quant.awq import dequantize_awq
from infernel.quant.nvfp4 import quantize_nvfp4
from infernel.quant.per_tensor import quantize_per_tensor
from infernel.runtime.checks import FP8, check_scale, check_tensor, require, require_integer, require_tensor

__all__ = [
    "awq_dequantize",
    "bmm_fp8",
    "cutlass_scaled_fp4_mm",
    "fp8_blockwise_scaled_mm",
    "fp8_scaled_mm",
    "int8_scaled_mm",
    "qserve_w4a8_per_chn_gemm",
    "qserve_w4a8_per_group_gemm",
    "scaled_fp4_experts_quant",
    "scaled_fp4_quant",
    "sgl_per_tensor_quant_fp8",
    "sgl_per_token_group_quant_fp8",
    "sgl_per_token_group_quant_int8",
    "sgl_per_token_quant_fp8",
    "shuffle_rows",
]

_QUANTIZE = "Tensor input, Tensor(a!) output_q, Tensor(b!) output_s"
_SCALED = "Tensor mat_a, Tensor mat_b, Tensor scales_a, Tensor scales_b, ScalarType out_dtype"


def _require_tensors(**tensors: object) -> None:
    for name, value in tensors.items():
        require_tensor(name, value)


def _as_matrix(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(x.shape[:-1].numel(), *x.shape[-1:])


def _leading(name: str, buffer: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The buffer's first rows in this shape: engines pad their outputs with spare rows."""
    if buffer.shape == shape:
        return buffer
    *rows, width = shape or (1,)
    count = torch.Size(rows).numel()
    if buffer.ndim == 1 and width == 1:
        buffer = buffer[:, None]
    fits = buffer.ndim == 2 and len(buffer) >= count and buffer.shape[1] == width
    require(fits, name, f"have shape {list(shape)}, or [{count} or more, {width}]", list(buffer.shape))
    return buffer[:count].view(shape)


@own_names
def _quantize_groups(
    input: Tensor,
    output_q: Tensor,
    output_s: Tensor,
    group_size: int,
    eps: float,
    limits: tuple[float, float],
    power_of_two: bool,
) -> None:
    _require_tensors(input=input, output_q=output_q, output_s=output_s)
    if output_s.ndim == 2 and input.ndim != 2:
        output_s = _leading("output_s", output_s, (*input.shape[:-1], output_s.shape[1]))
    extended.quantize(
        *(input, output_q.dtype, group_size),
        min_peak=eps,
        limits=limits,
        truncate=output_q.dtype == torch.int8,
        power_of_two=power_of_two,
        out=output_q,
        scales=output_s,
    )


@RAW.define(
    f"sgl_per_token_group_quant_fp8({_QUANTIZE}, int group_size, float eps, float fp8_min, float fp8_max, "
    "bool scale_ue8m0=False) -> ()"
)
def sgl_per_token_group_quant_fp8(
    input: Tensor,
    output_q: Tensor,
    output_s: Tensor,
    group_size: int,
    eps: float,
    fp8_min: float,
    fp8_max: float,
    scale_ue8m0: bool = False,
) -> None:
    """`quantize` in groups. The strides and dtype of `output_s` choose the scales' layout."""
    _quantize_groups(input, output_q, output_s, group_size, eps, (fp8_min, fp8_max), scale_ue8m0)


@RAW.define(
    f"sgl_per_token_group_quant_int8({_QUANTIZE}, int group_size, float eps, float int8_min, float int8_max) -> ()"
)
def sgl_per_token_group_quant_int8(
    input: Tensor, output_q: Tensor, output_s: Tensor, group_size: int, eps: float, int8_min: float, int8_max: float
) -> None:
    """`quantize` in groups, with codes rounded toward zero."""
    _quantize_groups(input, output_q, output_s, group_size, eps, (int8_min, int8_max), False)


@RAW.define(f"sgl_per_token_quant_fp8({_QUANTIZE}) -> ()")
@own_names
def sgl_per_token_quant_fp8(input: Tensor, output_q: Tensor, output_s: Tensor) -> None:
    """`quantize` with a scale for each row. The outputs may have spare rows."""
    _require_tensors(input=input, output_q=output_q, output_s=output_s)
    out, scales = _leading("output_q", output_q, input.shape), _leading("output_s", output_s, (*input.shape[:-1], 1))
    quantize(input, E4M3_FNUZ if out.dtype == E4M3_FNUZ else E4M3, out=out, scales=scales)


@RAW.define(f"sgl_per_tensor_quant_fp8({_QUANTIZE}, bool is_static) -> ()")
@own_names
def sgl_per_tensor_quant_fp8(input: Tensor, output_q: Tensor, output_s: Tensor, is_static: bool) -> None:
    """`quantize_per_tensor`. Unless `is_static`, `output_s` is raised as far as `input` needs, so zero it first."""
    _require_tensors(input=input, output_q=output_q, output_s=output_s)
    quantize_per_tensor(input, output_s, update_scale=not is_static, out=_leading("output_q", output_q, input.shape))


@own_names
def scaled_fp4_quant(input: Tensor, input_global_scale: Tensor) -> tuple[Tensor, Tensor]:
    """`quantize_nvfp4`, with the leading dimensions flattened."""
    require_tensor("input", input)
    return quantize_nvfp4(_as_matrix(input), input_global_scale)


@RAW.define("scaled_fp4_quant(Tensor(a!) output, Tensor input, Tensor(b!) output_scale, Tensor input_scale) -> ()")
@own_names
def _scaled_fp4_quant(output: Tensor, input: Tensor, output_scale: Tensor, input_scale: Tensor) -> None:
    quantize_nvfp4(input, input_scale, out=output, scales=_as_block_scales(output_scale))


def _as_block_scales(output_scale: Tensor) -> Tensor:
    check_tensor("output_scale", output_scale, (torch.int32, torch.uint8, torch.int8, E4M3))
    require(output_scale.is_contiguous(), "output_scale", "be contiguous", f"strides {output_scale.stride()}")
    return output_scale.view(E4M3)


@own_names
def scaled_fp4_experts_quant(
    input_tensor: Tensor,
    input_global_scale: Tensor,
    expert_offsets: Tensor,
    blockscale_offsets: Tensor,
    topk: int,
    expert_map: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`grouped_quantize_nvfp4`. `expert_map` is the row of the input that each sorted row takes."""
    sources = input_tensor if expert_map is None else expert_map
    _require_tensors(input_tensor=input_tensor, input_global_scale=input_global_scale, expert_map=sources)
    require_integer("topk", topk)
    check_tensor("input_tensor", input_tensor, None, ["rows", "K"])
    rows, width = len(input_tensor) if expert_map is None else expert_map.numel(), input_tensor.shape[1]
    needed, columns = grouped_nvfp4.scales_shape(rows, input_global_scale.numel(), width)
    usual = int(os.environ.get("MODELOPT_MAX_TOKENS_PER_EXPERT", 65536)) * topk
    codes = input_tensor.new_empty((rows, width // 2), dtype=torch.uint8)
    scales = input_tensor.new_empty((max(usual, needed), columns), dtype=E4M3)
    offsets = expert_offsets, blockscale_offsets
    grouped_nvfp4.run_quantize(input_tensor, expert_map, input_global_scale, *offsets, codes, scales)
    return codes, scales


@RAW.define(
    "scaled_fp4_experts_quant(Tensor(a!) output, Tensor(b!) output_scale, Tensor input, Tensor input_global_scale, "
    "Tensor input_offset_by_experts, Tensor output_scale_offset_by_experts) -> ()"
)
@own_names
def _scaled_fp4_experts_quant(
    output: Tensor,
    output_scale: Tensor,
    input: Tensor,
    input_global_scale: Tensor,
    input_offset_by_experts: Tensor,
    output_scale_offset_by_experts: Tensor,
) -> None:
    offsets = input_offset_by_experts, output_scale_offset_by_experts
    grouped_nvfp4.run_quantize(input, None, input_global_scale, *offsets, output, _as_block_scales(output_scale))


@own_names
def shuffle_rows(input_tensor: Tensor, dst2src_map: Tensor, output_tensor_shape: Sequence[int]) -> Tensor:
    """`gather_rows` into a new tensor of this shape. The map may have spare entries."""
    require_tensor("input_tensor", input_tensor)
    fits = len(output_tensor_shape) == 2 and input_tensor.shape[-1:] == (output_tensor_shape[1],)
    require(fits, "output_tensor_shape", "have two sizes, the second being the input's width", output_tensor_shape)
    output = input_tensor.new_empty(output_tensor_shape)
    _shuffle_rows(input_tensor, dst2src_map, output)
    return output


@RAW.define("shuffle_rows(Tensor input, Tensor dst2src_map, Tensor(a!) output) -> ()")
@own_names
def _shuffle_rows(input: Tensor, dst2src_map: Tensor, output: Tensor) -> None:
    require_tensor("dst2src_map", dst2src_map)
    check_tensor("output", output, None, ["rows", "width"])
    fits = dst2src_map.ndim == 1 and len(dst2src_map) >= len(output)
    require(fits, "dst2src_map", f"be a vector of at least {len(output)} elements", list(dst2src_map.shape))
    gather_rows(input, dst2src_map[: len(output)], out=output)


def _fake_weight(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Tensor:
    return scales.new_empty((qweight.shape[0], scales.shape[1]))


@RAW.define("awq_dequantize(Tensor qweight, Tensor scales, Tensor qzeros) -> Tensor", _fake_weight)
@own_names
def awq_dequantize(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Tensor:
    """`dequantize_awq`."""
    return dequantize_awq(qweight, scales, qzeros)


def _fake_gemm(
    mat_a: Tensor, mat_b: Tensor, scales_a: Tensor, scales_b: Tensor, out_dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    return mat_a.new_empty((mat_a.shape[0], mat_b.shape[1]), dtype=out_dtype)


def _weight_of(mat_a: Tensor, mat_b: Tensor, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    _require_tensors(mat_a=mat_a, mat_b=mat_b)
    check_tensor("mat_a", mat_a, dtypes, ["M", "K"])
    check_tensor("mat_b", mat_b, partners_of(mat_a.dtype), [mat_a.shape[1], "N"])
    return mat_b.T


@RAW.define(f"int8_scaled_mm({_SCALED}, Tensor? bias) -> Tensor", _fake_gemm)
@own_names
def int8_scaled_mm(
    mat_a: Tensor, mat_b: Tensor, scales_a: Tensor, scales_b: Tensor, out_dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """`scaled_matmul` with `mat_b` as `[K, N]`."""
    return scaled_matmul(mat_a, _weight_of(mat_a, mat_b, (torch.int8,)), scales_a, scales_b, bias, dtype=out_dtype)


@RAW.define(f"fp8_scaled_mm({_SCALED}, Tensor? bias) -> Tensor", _fake_gemm)
@own_names
def fp8_scaled_mm(
    mat_a: Tensor, mat_b: Tensor, scales_a: Tensor, scales_b: Tensor, out_dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """`scaled_matmul` with `mat_b` as `[K, N]`."""
    return scaled_matmul(mat_a, _weight_of(mat_a, mat_b, FP8), scales_a, scales_b, bias, dtype=out_dtype)


@RAW.define(f"fp8_blockwise_scaled_mm({_SCALED}) -> Tensor", _fake_gemm)
@own_names
def fp8_blockwise_scaled_mm(
    mat_a: Tensor, mat_b: Tensor, scales_a: Tensor, scales_b: Tensor, out_dtype: torch.dtype
) -> Tensor:
    """`block_scaled_matmul` with `mat_b` and `scales_b` transposed."""
    require_tensor("scales_b", scales_b)
    check_tensor("scales_b", scales_b, torch.float32, ["K / 128", "N / 128"])
    return block_scaled_matmul(mat_a, _weight_of(mat_a, mat_b, FP8), scales_a, scales_b.T, dtype=out_dtype)


def bmm_fp8(
    A: Tensor, B: Tensor, A_scale: Tensor, B_scale: Tensor, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    """`scaled_matmul` on `[H, M, K]` and `[H, K, N]`. With `out`, `dtype` is ignored."""
    _require_tensors(A=A, B=B)
    check_tensor("A", A, FP8, ["H", "M", "K"])
    check_tensor("B", B, partners_of(A.dtype), [A.shape[0], A.shape[2], "N"])
    check_scale("A_scale", A_scale)
    check_scale("B_scale", B_scale)
    return scaled_matmul(A, B.mT, A_scale, B_scale, dtype=dtype if out is None else None, out=out)


@RAW.define(
    "bmm_fp8(Tensor A, Tensor B, Tensor(a!) D, Tensor A_scale, Tensor B_scale, Tensor workspace_buffer, "
    "int cublas_handle, int cuda_stream) -> ()"
)
def _bmm_fp8(A: Tensor, B: Tensor, D: Tensor, A_scale: Tensor, B_scale: Tensor, *unused: object) -> None:
    bmm_fp8(A, B, A_scale, B_scale, D.dtype, D)


@own_names
def cutlass_scaled_fp4_mm(
    a: Tensor, b: Tensor, block_scale_a: Tensor, block_scale_b: Tensor, alpha: Tensor, out_dtype: torch.dtype
) -> Tensor:
    """`nvfp4_matmul`."""
    return nvfp4_matmul(a, b, block_scale_a, block_scale_b, alpha, dtype=out_dtype)


@RAW.define(
    "cutlass_scaled_fp4_mm(Tensor(a!) out, Tensor a, Tensor b, Tensor block_scale_a, Tensor block_scale_b, "
    "Tensor alpha) -> ()"
)
@own_names
def _cutlass_scaled_fp4_mm(
    out: Tensor, a: Tensor, b: Tensor, block_scale_a: Tensor, block_scale_b: Tensor, alpha: Tensor
) -> None:
    nvfp4_matmul(a, b, block_scale_a, block_scale_b, alpha, out=out)


def _qserve(x: Tensor, weight: Tensor, scales: tuple[Tensor, Tensor], out: Tensor | None, **scheme: Tensor) -> Tensor:
    _require_tensors(**scheme)
    if out is None:
        return qserve_matmul(x, weight, *scales, group_size=None, dtype=torch.float16, out=None, **scheme)
    require_tensor("out_feats", out)
    qserve_matmul(
        x, weight, *scales, group_size=None, dtype=None, out=out.squeeze(0) if out.ndim == 3 else out, **scheme
    )
    return out


@own_names
def qserve_w4a8_per_chn_gemm(
    in_feats: Tensor,
    kernel: Tensor,
    wscales: Tensor,
    ascales: Tensor,
    w_szs: Tensor,
    a_ssums: Tensor,
    out_feats: Tensor | None = None,
) -> Tensor:
    """`qserve_matmul` per channel. The result is fp16 unless `out_feats` is given."""
    return _qserve(in_feats, kernel, (ascales, wscales), out_feats, x_sum=a_ssums, weight_offset=w_szs)


@own_names
def qserve_w4a8_per_group_gemm(
    in_feats: Tensor,
    kernel: Tensor,
    zeros: Tensor,
    scales_i8: Tensor,
    wscales: Tensor,
    ascales: Tensor,
    out_feats: Tensor | None = None,
) -> Tensor:
    """`qserve_matmul` per group. The result is fp16 unless `out_feats` is given."""
    return _qserve(in_feats, kernel, (ascales, wscales), out_feats, group_scales=scales_i8, group_zeros=zeros)


@RAW.define(
    "qserve_w4a8_per_chn_gemm(Tensor _in_feats, Tensor _kernel, Tensor _wscales, Tensor _ascales, Tensor _w_szs, "
    "Tensor _a_ssums, Tensor(a!) _out_feats) -> ()"
)
def _qserve_per_channel(*tensors: Tensor) -> None:
    qserve_w4a8_per_chn_gemm(*tensors)


@RAW.define(
    "qserve_w4a8_per_group_gemm(Tensor _in_feats, Tensor _kernel, Tensor _zeros, Tensor _scales_i8, Tensor _wscales, "
    "Tensor _ascales, Tensor(a!) _out_feats) -> ()"
)
def _qserve_per_group(*tensors: Tensor) -> None:
    qserve_w4a8_per_group_gemm(*tensors)
