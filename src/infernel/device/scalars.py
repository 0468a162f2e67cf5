"""A kernel argument that is a number or a tensor of one element, such as a scale."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Scalar(NamedTuple):
    pointer: Tensor | None
    number: float
    """It counts only where there is no pointer."""


def scalar_argument(scalar: Tensor | float) -> Scalar:
    """A number or one-element tensor, as `read_scalar` takes it."""
    return Scalar(scalar, 0.0) if isinstance(scalar, Tensor) else Scalar(None, scalar)


@triton.jit
def read_scalar(pointer: tl.tensor, number: tl.tensor) -> tl.tensor:
    """The fp32 value of a `scalar_argument`."""
    if pointer is None:
        return tl.full((), number, tl.float32)
    else:
        return tl.load(pointer).to(tl.float32)
