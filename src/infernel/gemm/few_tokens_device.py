"""What Hopper's products of a few tokens share, in Gluon.

One program computes 32 features, and its warps take turns along K. Weights go from memory straight to the thread that
decodes them. That thread holds rows `r`, `r + 8`, `r + 16` and `r + 24` of the tensor cores' left operand, and gives
them to four neighbouring features.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from infernel.device.operands import Operand, Window
from infernel.gemm import gptq_tiling
from infernel.gemm.loop_device import Epilogue, finish
from infernel.runtime.plan import Launch, clamp, next_power_of_2
from infernel.runtime.target import Target

FEATURES, STEP = gl.constexpr(32), gl.constexpr(gptq_tiling.STEP)
# As many warps as an SM's registers hold.
RESIDENT_WARPS = 16


@gluon.constexpr_function
def sums_layout(warps: int) -> gl.NVMMADistributedLayout:
    """Of `[warps, features, tokens]`."""
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.jit
def indices(A: gl.constexpr, B: gl.constexpr, C: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """The indices along each axis of an A x B x C tile."""
    return (
        gl.arange(0, A, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None],
        gl.arange(0, B, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None],
        gl.arange(0, C, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :],
    )


@gluon.jit
def store_sums(
    total: gl.tensor, epilogue: Epilogue, out: gl.tensor, token_count: gl.tensor, OUT_STRIDE: gl.constexpr
) -> None:
    WARPS: gl.constexpr = total.shape[0]
    TOKENS: gl.constexpr = total.shape[2]
    # Each thread gets all the warps' sums of an element.
    GATHERED: gl.constexpr = gl.BlockedLayout([WARPS, 1, 1], [1, 1, 32], [1, WARPS, 1], [2, 1, 0])
    by_token = total.reshape(WARPS, 4, 8, TOKENS).permute(0, 3, 2, 1).reshape(WARPS, TOKENS, FEATURES)
    result = gl.sum(gl.convert_layout(by_token, GATHERED), 0)
    row = gl.arange(0, TOKENS, gl.SliceLayout(1, result.type.layout))
    feature = gl.program_id(0) * FEATURES + gl.arange(0, FEATURES, gl.SliceLayout(0, result.type.layout))
    result = finish(result, epilogue, Window(0, row, row < token_count, 0), Window(0, feature, feature >= 0, 0))
    gl.store((out + row * OUT_STRIDE)[:, None] + feature[None, :], result, (row < token_count)[:, None])


def launch_few(kernel: Any, arguments: dict[str, Any], x: Operand, weight: Operand, target: Target) -> Launch:
    """With as many warps as let all programs run at once, and have a step of their own."""
    programs = weight.rows // FEATURES.value
    most = min(RESIDENT_WARPS * target.sm_count // programs, x.depth // STEP.value)
    warps = 1 << clamp(most, 4, RESIDENT_WARPS).bit_length() - 1
    return Launch(kernel, (programs,), arguments | {"TOKENS": max(next_power_of_2(x.rows), 8), "WARPS": warps}, warps)
