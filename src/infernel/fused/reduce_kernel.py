"""Split-K's second kernel with a residual, a norm and perhaps a quantization in it.

It can follow any GEMM variant that splits K, but is chosen only after the portable one, which leaves room on the SMs.
"""

from typing import Any

import triton
import triton.language as tl

from infernel.device.absmax import encode, scale_for, store_scales
from infernel.device.fp8 import fp8_as_bytes
from infernel.device.norm import await_norm_inputs
from infernel.device.operands import Window
from infernel.device.strided import Rows, row_pointers, rows_of
from infernel.fused.ops import MatmulAndRmsNorm
from infernel.fused.steps_plan import Unfused
from infernel.fused.tuning import REDUCE, ReduceConfig
from infernel.gemm.epilogue_device import Epilogue, apply_epilogue, prefetch_epilogue
from infernel.gemm.portable_kernel import gemm_kernel
from infernel.gemm.split_k_kernel import partial_pointers, split_k_reduce_kernel, sum_of_splits
from infernel.quant.absmax import Quantize
from infernel.quant.absmax_kernel import scheme_of
from infernel.runtime.plan import Launch, Plan, clamp, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant
from infernel.runtime.view import scratch_tensor


@triton.jit(do_not_specialize=["m"])
def reduce_and_norm_kernel(
    partials: tl.tensor,
    epilogue: Epilogue,
    residual: Rows,
    weight: Rows,
    total: Rows,
    out: Rows,
    scales: Rows,
    m: tl.int32,
    eps: tl.float32,
    SPLIT_K: tl.constexpr,
    N: tl.constexpr,
    COLUMNS: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr,
    LANES: tl.constexpr,
    SCHEME: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program adds up a row's splits and its residual, then normalises and may quantize it. Latency limits it."""
    row, column = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, COLUMNS)
    m_window, n_window = Window(row * 0, row, row < m, 0), Window(0, column, column < N, 0)
    mask = n_window.is_row[None, :]
    if PDL:
        prefetch_epilogue(epilogue, m_window, n_window)
    await_norm_inputs(weight, residual, row, m, N, PDL)
    z = tl.load(row_pointers(residual, row, column), mask, 0.0)
    gain = tl.load(row_pointers(weight, row * 0, column), mask, 0.0).to(tl.float32) + WEIGHT_OFFSET
    acc = sum_of_splits(partial_pointers(partials, m_window, n_window, m, N, SPLIT_K), mask, N, SPLIT_K)
    result = apply_epilogue(acc, epilogue, m_window, n_window).to(z.dtype)
    z = tl.where(mask, result.to(tl.float32), 0.0) + z.to(tl.float32)
    tl.store(row_pointers(total, row, column), z, mask)
    z = z * tl.rsqrt(tl.sum(z * z, 1) / N + eps)[:, None] * gain
    if scales is None:
        tl.store(row_pointers(out, row, column), z, mask)
    else:
        groups = z.reshape(1, COLUMNS // LANES, LANES)
        scale = scale_for(tl.max(tl.abs(groups), 2), SCHEME)
        tl.store(row_pointers(out, row, column), encode(groups, scale[:, :, None], SCHEME).reshape(1, COLUMNS), mask)
        store_scales(scales, row, tl.arange(0, COLUMNS // LANES), scale, row < m, (N + LANES - 1) // LANES)


def _declines(unfused: Unfused[MatmulAndRmsNorm], target: Target) -> str | None:
    if unfused.gemm_launches[-1].kernel is not split_k_reduce_kernel:
        return "the GEMM does not split K"
    if unfused.call.n > REDUCE[target].max_columns:
        return f"a row of more than {REDUCE[target].max_columns} does not fit the registers"
    size = getattr(unfused.call.steps(scratch_tensor)[1], "group_size", None)
    return "the groups' size is no power of two" if size and size != next_power_of_2(size) else None


def _defers(unfused: Unfused[MatmulAndRmsNorm], target: Target) -> str | None:
    *_, gemm, reduction = unfused.gemm_launches
    if gemm.kernel is not gemm_kernel:
        return "the GEMM's programs fill their SMs, so the norm's would crowd onto the few that are left"
    sums = reduction.arguments["SPLIT_K"] * unfused.call.n
    return "a row has too many partial sums for one SM" if sums > REDUCE[target].max_sums else None


def _plan(unfused: Unfused[MatmulAndRmsNorm], target: Target, config: ReduceConfig) -> Plan:
    call, (*launches, reduction) = unfused.call, unfused.gemm_launches
    norm: Any = call.steps(scratch_tensor)[1]
    columns, quantizes = next_power_of_2(call.n), isinstance(norm, Quantize)
    arguments = reduction.arguments | {
        "residual": rows_of(call.residual),
        "weight": rows_of(call.norm_weight),
        "total": rows_of(call.residual if call.residual_out is None else call.residual_out),
        "out": rows_of(call.out, fp8_as_bytes(call.out)),
        "scales": rows_of(call.out_scale),
        "eps": call.eps,
        "N": call.n,
        "COLUMNS": columns,
        "WEIGHT_OFFSET": call.weight_offset,
        "LANES": (quantizes and norm.group_size) or columns,
        "SCHEME": scheme_of(norm, target) if quantizes else None,
    }
    warps = clamp(columns // config.elements_per_warp, 1, 16)
    return [*launches, Launch(reduce_and_norm_kernel, (call.x.shape[0],), arguments, warps)]


NORM_IN_REDUCTION = Variant(
    name="in_reduction",
    batch_invariant=False,
    lower=Unfused,
    declines=_declines,
    defers=_defers,
    configure=REDUCE,
    plan=_plan,
)
