"""Device functions that kernels of every family use."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Every program calls this before it touches memory or returns.

    With programmatic dependent launch a kernel starts while the one before it still runs, which hides the
    launch latency. This waits for that kernel's results, then lets the next one start.
    """
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def read_scalar(pointer: tl.tensor, number: tl.tensor) -> tl.tensor:
    """The fp32 value of a `plan.scalar_argument`."""
    if pointer is None:
        return tl.full((), number, tl.float32)
    else:
        return tl.load(pointer).to(tl.float32)


@triton.jit
def prefetch(pointer: tl.tensor) -> None:
    """Brings an address into L2. It reads no value, so it may come before `await_inputs`. NVIDIA only."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointer], tl.int32, is_pure=False, pack=1)


@triton.jit
def last_at_most(pointer: tl.tensor, stride: tl.tensor, count: tl.tensor, value: tl.tensor) -> tl.tensor:
    """For each value, the index of the last of `count` ascending entries that does not exceed it; 0 if none."""
    index = tl.zeros(value.shape, tl.int32)
    while count > 1:
        half = count // 2
        index = tl.where(tl.load(pointer + (index + half).to(tl.int64) * stride) <= value, index + half, index)
        count -= half
    return index
