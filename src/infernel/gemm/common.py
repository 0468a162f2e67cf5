"""What the GEMMs' public functions, checks and PyTorch implementations share."""

from collections.abc import Collection

import torch
from torch import Tensor

from infernel.runtime.allocate import new_empty
from infernel.runtime.checks import FLOATS, check_tensor, require, require_tensor


def result_for(x: Tensor, weight: Tensor, dtype: torch.dtype | None, out: Tensor | None) -> Tensor:
    """`out`, or else a new tensor for `x @ weight.mT`, by default in bf16 if `x` is quantized."""
    if out is not None:
        require_tensor("out", out)
        check_tensor("out", out, dtype)
        return out
    require_tensor("x", x)
    require_tensor("weight", weight)
    require(dtype is None or dtype in FLOATS, "dtype", "be torch.float16, torch.bfloat16 or torch.float32", dtype)
    shape = tuple(x.shape)[:-1] + tuple(weight.shape)[-2:-1]
    return new_empty(x, shape, dtype or (x.dtype if x.dtype in FLOATS else torch.bfloat16))


def partners_of(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """The dtypes that can be multiplied with this one. Tensor cores mix e4m3fn and e5m2, but neither with fnuz."""
    mixable = (torch.float8_e4m3fn, torch.float8_e5m2)
    return mixable if dtype in mixable else (dtype,)


def check_k(x: Tensor) -> None:
    require(x.shape[-1], "x", "have at least one column", 0)


def check_vector(
    name: str, vector: Tensor | None, size: int, *, single: bool = False, dtypes: Collection[torch.dtype] = FLOATS
) -> None:
    """`[size]`, `[size, 1]` or `[1, size]`. With `single`, also one element for all."""
    if vector is not None:
        check_tensor(name, vector, dtypes)
        fits = (vector.numel() == size and vector.squeeze().ndim <= 1) or (single and vector.numel() == 1)
        require(fits, name, f"be a vector of {size} elements{', or of one' if single else ''}", list(vector.shape))


def matmul(x: Tensor, weight: Tensor, precision: torch.dtype) -> Tensor:
    """`x @ weight.mT`. The sums of integers are exact, as they are in double precision."""
    wide = precision if x.is_floating_point() else torch.float64
    return (x.to(wide) @ weight.to(wide).mT).to(precision)


def scaled(acc: Tensor, x_scale: Tensor, weight_scale: Tensor) -> Tensor:
    return acc * weight_scale.reshape(-1) * x_scale.flatten()[:, None]


def with_bias(acc: Tensor, bias: Tensor | None) -> Tensor:
    return acc if bias is None else acc + bias.flatten()
