"""A kernel argument that is a number or a tensor of one element, such as a scale."""

import triton
import triton.language as tl
from torch import Tensor


def scalar_argument(scalar: Tensor | float) -> tuple[Tensor | None, float]:
    """A number or one-element tensor, as `read_scalar` takes it."""
    return (scalar, 0.0) if isinstance(scalar, Tensor) else (None, scalar)


@triton.jit
def read_scalar(pointer: tl.tensor, number: tl.tensor) -> tl.tensor:
    """The fp32 value of a `scalar_argument`."""
    if pointer is None:
        return tl.full((), number, tl.float32)
    else:
        return tl.load(pointer).to(tl.float32)
