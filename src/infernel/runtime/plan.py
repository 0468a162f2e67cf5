"""A plan says, as data, which kernels one call launches.

It is made from shapes, strides, dtypes and scalars, never from what the tensors hold, so one plan serves every
call that looks alike. Its kernel arguments are the call's own tensors (not views of them), `Scratch`,
`Reinterpreted`, `Described`, numbers, frozen dataclasses (which are compiled in), and tuples of these.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Scratch:
    """An uninitialised buffer, allocated anew for each call and shared by that call's launches."""

    numel: int
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True, eq=False)
class Reinterpreted:
    """A tensor's address as a pointer to another dtype."""

    tensor: Tensor
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Described:
    """A descriptor for Hopper's copy engine (TMA). `describe` makes it from anything with the buffer's address."""

    buffer: Tensor | Scratch
    describe: Callable[[Any], Any]


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    """By name. A kernel's `OVERLAP` parameter is filled in from the GPU: see `device.await_inputs`."""
    num_warps: int = 4
    num_stages: int = 1
    options: dict[str, Any] = field(default_factory=dict)
    """Further compiler options."""


Plan = list[Launch]


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def next_power_of_2(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def in_aligned_rows(itemsize: int, *tensors: Tensor) -> bool:
    """Whether all have elements of that size, in dense rows that start at multiples of 16 bytes."""
    return all(
        (x.itemsize, x.stride(-1)) == (itemsize, 1)
        and math.gcd(16, x.data_ptr(), *(stride * itemsize for stride in x.stride()[:-1])) == 16
        for x in tensors
    )


def scalar_argument(scalar: Tensor | float) -> tuple[Tensor | None, float]:
    """A number or one-element tensor, as `device.read_scalar` takes it."""
    return (scalar, 0.0) if isinstance(scalar, Tensor) else (None, scalar)
