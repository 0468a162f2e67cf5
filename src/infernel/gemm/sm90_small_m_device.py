"""The mainloop of Hopper's GEMMs for an M of at most 16, in Gluon. A format supplies how to load and decode its weight.

One program computes 32 columns of the result, and its warps split K. Weights go from memory straight to the thread that
decodes them. That thread holds rows `r`, `r + 8`, `r + 16` and `r + 24` of the tensor cores' left operand, and gives
them to four neighbours along N.
"""

from dataclasses import dataclass
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from infernel.device.operands import Window
from infernel.gemm.epilogue_device import Epilogue, apply_epilogue
from infernel.gemm.lowering import Gemm
from infernel.gemm.tuning import SM90_SMALL_M
from infernel.runtime.plan import Launch, Plan, clamp
from infernel.runtime.target import Target

BLOCK_N, BLOCK_K = gl.constexpr(32), gl.constexpr(128)
MAX_M = 16


@dataclass(frozen=True, kw_only=True)
class SmallMConfig:
    block_m: int
    num_warps: int


@gluon.constexpr_function
def acc_layout(warps: int) -> gl.NVMMADistributedLayout:
    """Of `[warps, N, M]`."""
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.jit
def indices(OUTER: gl.constexpr, MIDDLE: gl.constexpr, INNER: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """The indices along each axis of a tile of that shape."""
    return (
        gl.arange(0, OUTER, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None],
        gl.arange(0, MIDDLE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None],
        gl.arange(0, INNER, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :],
    )


@gluon.jit
def x_indices(BLOCK_M: gl.constexpr, WARPS: gl.constexpr) -> gl.tuple:
    """The warp, the place along K and the row, of each element of x in the tensor cores' right operand."""
    return indices(WARPS, BLOCK_K, BLOCK_M, gl.DotOperandLayout(1, acc_layout(WARPS), 8))


@gluon.jit
def small_m_mainloop(
    x_pointers: gl.tensor,
    weight: gl.tuple,
    m: gl.tensor,
    LOAD: gl.constexpr,
    DECODE: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.tensor:
    """Each warp's accumulator. The loads of one step are in flight while the step before is decoded.

    Args:
        x_pointers: To each warp's first step, laid out as `x_indices`.
        LOAD: `(weight, first, WARPS, LAYOUT)` loads a step for each warp from step `first`, and zeros past K.
        DECODE: `(loaded, WARPS, LAYOUT)` gives that as `[warps, N, K]`, in registers as the left operand wants them.
        LAYOUT: The format's own. The loop uses its `steps`.
    """
    WARPS: gl.constexpr = x_pointers.shape[0]
    BLOCK_M: gl.constexpr = x_pointers.shape[2]
    LEFT: gl.constexpr = gl.DotOperandLayout(0, acc_layout(WARPS), 8)
    warp, _, row = x_indices(BLOCK_M, WARPS)
    acc = gl.zeros((WARPS, BLOCK_N, BLOCK_M), gl.float32, acc_layout(WARPS))
    ahead = LOAD(weight, 0, WARPS, LAYOUT)
    for first in range(0, LAYOUT.steps, WARPS):
        x = gl.load(x_pointers + first * BLOCK_K, (row < m) & (first + warp < LAYOUT.steps), 0)
        loaded, ahead = ahead, LOAD(weight, first + WARPS, WARPS, LAYOUT)
        acc = mma_v2(gl.convert_layout(DECODE(loaded, WARPS, LAYOUT), LEFT, assert_trivial=True), x, acc)
    return acc


@gluon.jit
def reduce_and_store(
    acc: gl.tensor, epilogue: Epilogue, out: gl.tensor, m: gl.tensor, OUT_STRIDE: gl.constexpr
) -> None:
    WARPS: gl.constexpr = acc.shape[0]
    BLOCK_M: gl.constexpr = acc.shape[2]
    # Each thread gets all the warps' sums of an element.
    GATHERED: gl.constexpr = gl.BlockedLayout([WARPS, 1, 1], [1, 1, 32], [1, WARPS, 1], [2, 1, 0])
    by_row = acc.reshape(WARPS, 4, 8, BLOCK_M).permute(0, 3, 2, 1).reshape(WARPS, BLOCK_M, BLOCK_N)
    result = gl.sum(gl.convert_layout(by_row, GATHERED), 0)
    row = gl.arange(0, BLOCK_M, gl.SliceLayout(1, result.type.layout))
    column = gl.program_id(0) * BLOCK_N + gl.arange(0, BLOCK_N, gl.SliceLayout(0, result.type.layout))
    result = apply_epilogue(result, epilogue, Window(0, row, row < m, 0), Window(0, column, column >= 0, 0))
    gl.store((out + row * OUT_STRIDE)[:, None] + column[None, :], result, (row < m)[:, None])


def declines_m(gemm: Gemm) -> str | None:
    return f"x has more than {MAX_M} rows" if gemm.m > MAX_M else None


def configure_small_m(gemm: Gemm, target: Target) -> SmallMConfig:
    """As many warps as let all programs run at once, and have a step of their own."""
    tuning = SM90_SMALL_M[target]
    most = min(tuning.resident_warps * target.sm_count // (gemm.n // BLOCK_N.value), gemm.k // BLOCK_K.value)
    warps = 1 << clamp(most, tuning.min_warps, tuning.resident_warps).bit_length() - 1
    return SmallMConfig(block_m=MAX_M if gemm.m > 8 else 8, num_warps=warps)


def plan_small_m(kernel: Any, arguments: dict[str, Any], gemm: Gemm, config: SmallMConfig) -> Plan:
    sizes = {"BLOCK_M": config.block_m, "WARPS": config.num_warps}
    return [*gemm.prologue, Launch(kernel, (gemm.n // BLOCK_N.value,), arguments | sizes, config.num_warps)]
