"""Argument checks. Each error names the argument, what was expected and what came."""

from collections.abc import Collection, Sequence
from numbers import Integral

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)
INDICES = (torch.int32, torch.int64)
# By their size, the integers as which elements of any dtype are moved bit for bit.
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def check_tensor(
    name: str,
    tensor: Tensor | None,
    dtypes: torch.dtype | Collection[torch.dtype] | None,
    shape: Sequence[int | str] | None = None,
) -> None:
    """A string in `shape` names a dimension of any size. An absent tensor passes."""
    if tensor is None:
        return
    allowed = [dtypes] if isinstance(dtypes, torch.dtype) else dtypes
    if allowed is not None and tensor.dtype not in allowed:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, allowed))}, got {tensor.dtype}")
    if shape is not None and (
        tensor.ndim != len(shape)
        or any(not isinstance(want, str) and want != size for want, size in zip(shape, tensor.shape, strict=True))
    ):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(tensor.shape)}")


def check_scale(name: str, scale: Tensor | float) -> None:
    if isinstance(scale, Tensor):
        check_tensor(name, scale, FLOATS)
        require(scale.numel() == 1, name, "be a number or have one element", f"shape {list(scale.shape)}")


def check_presence(name: str, tensor: Tensor | None, is_needed: bool, weight_dtype: torch.dtype) -> None:
    """For a tensor that some formats of a weight need, and the others cannot take."""
    expectation = f"be {'a tensor' if is_needed else 'None'} for weights of {weight_dtype}"
    require((tensor is not None) == is_needed, name, expectation, "None" if tensor is None else "a tensor")


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    require(value in choices, name, f"be one of {', '.join(choices)}", repr(value))


def require(condition: object, name: str, expectation: str, got: object) -> None:
    if not condition:
        raise ValueError(f"{name} must {expectation}, got {got}")


def require_tensor(name: str, value: object) -> None:
    """For a public function that must look at an argument before its op checks it."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be Tensor, got {type(value).__name__}")


def require_integer(name: str, value: object) -> None:
    """For a size that a public function allocates by, before its op checks it."""
    if not isinstance(value, Integral | torch.SymInt):
        raise TypeError(f"{name} must be int, got {type(value).__name__}")
