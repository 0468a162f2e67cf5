"""Programmatic dependent launch (PDL): a kernel starts while the one before it still runs.

Every program waits for that kernel's results before it touches memory or returns. Until then it may only prefetch and
peek. The next kernel starts once every program has released it.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from infernel.runtime.plan import IN_ORDER

_IN_ORDER = tl.constexpr(IN_ORDER)
FEW_ROWS = tl.constexpr(64)
"""Up to so many, a kernel that works row by row waits for latency alone, and a prefetch of its inputs pays."""


@triton.jit
def await_inputs(PDL: tl.constexpr, RELEASES: tl.constexpr = True) -> None:
    """Waits and then releases, so the next kernel may read at once what earlier kernels than this one wrote."""
    if PDL:
        gdc_wait()
        if RELEASES:
            gdc_launch_dependents()


@triton.jit
def release_and_await(PDL: tl.constexpr) -> None:
    """For a kernel that takes less time than a launch, which would otherwise hold up the one after it.

    That one then takes whichever SMs have room first. Where that spreads its programs unevenly, a plan turns this off.
    """
    if PDL == _IN_ORDER:
        await_inputs(PDL)
    elif PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def release_if(condition: tl.tensor) -> None:
    """It has no branch, so the compiler still pipelines a loop around it."""
    RELEASE: tl.constexpr = "{ .reg .pred p; setp.ne.s32 p, $1, 0; @p griddepcontrol.launch_dependents; }"
    tl.inline_asm_elementwise(RELEASE, "=r,r", [condition.to(tl.int32)], tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch(pointer: tl.tensor) -> None:
    """Brings a cache line into L2. Any address will do. NVIDIA only."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointer], tl.int32, is_pure=False, pack=1)


@triton.constexpr_function
def _line_count(width: int, bits: int) -> int:
    return 1 << (-(-width * bits // 1024) - 1).bit_length()


@triton.jit
def line_columns(pointer: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """A column in each cache line of a dense row."""
    BITS: tl.constexpr = pointer.dtype.element_ty.primitive_bitwidth
    return tl.minimum(tl.arange(0, _line_count(WIDTH, BITS)) * (1024 // BITS), WIDTH - 1)


@triton.jit
def peek(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A load before the wait. Its value may be stale, so it serves only as a guess, and stays out of L1."""
    return tl.load(pointer, mask, 0, volatile=True)
