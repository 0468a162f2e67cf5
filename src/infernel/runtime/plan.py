"""A plan says, as data, which kernels one call launches.

It is made from shapes, strides, dtypes and scalars, never from what the tensors hold. Its kernel arguments are the
call's own tensors, `Scratch`, `Reinterpreted`, `TmaDescriptor`, numbers, frozen dataclasses (which are compiled in),
and tuples of these. A step may also be a call of another op, which then chooses its own variant.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from infernel.runtime.call import Call
from infernel.runtime.symbols import gcd
from infernel.runtime.view import Scratch


@dataclass(frozen=True, eq=False)
class Reinterpreted:
    """A tensor's address as a pointer to another dtype."""

    tensor: Tensor
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class TmaDescriptor:
    buffer: Tensor | Scratch
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    describe: Callable[..., Any]
    """Makes Triton's descriptor of those three."""


IN_ORDER = 2
"""A value of `PDL` with which even a short kernel waits before it releases the next: see `pdl.release_and_await`."""


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    """By name. A kernel's `PDL` parameter is filled in from the GPU: see `pdl.await_inputs`."""
    num_warps: int = 4
    num_stages: int = 1
    options: dict[str, Any] = field(default_factory=dict)
    """Further compiler options."""
    releases_early: bool = True
    """If not, its `PDL` is `IN_ORDER`, as all are in batch-invariant mode."""


Plan = Sequence[Launch | Call]


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def next_power_of_2(value: int) -> int:
    """For a token count, its size class: a guard, so that what follows from it is computed only once."""
    return 1 << int(max(value - 1, 0).bit_length())


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def in_aligned_rows(itemsize: int, *tensors: Tensor) -> bool:
    """Whether all have elements of that size, in dense rows that start at multiples of 16 bytes."""
    return all(
        (x.itemsize, x.stride(-1)) == (itemsize, 1)
        and gcd(16, x.data_ptr(), *(stride * itemsize for stride in x.stride()[:-1])) == 16
        for x in tensors
    )
