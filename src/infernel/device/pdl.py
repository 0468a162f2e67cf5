"""Programmatic dependent launch (PDL): a kernel starts while the one before it still runs."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Every program calls this before it touches memory or returns.

    It waits for the results of the kernel before, then lets the next one start, which hides that one's launch latency.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(pointer: tl.tensor) -> None:
    """Brings an address into L2. It reads no value, so it may come before `await_inputs`. NVIDIA only."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointer], tl.int32, is_pure=False, pack=1)
