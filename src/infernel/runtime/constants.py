"""Lets a frozen dataclass be a kernel's compile-time argument, alone or inside a tuple."""

from dataclasses import is_dataclass
from typing import Any

import triton
import triton.language as tl


class _Fields:
    """Triton's compiler passes values between functions only if they are wrapped, and it does not wrap attributes."""

    def __init__(self, constants: Any) -> None:
        self._text = repr(constants)
        vars(self).update({name: _wrap(value) for name, value in vars(constants).items()})

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Fields) and self._text == other._text


def _wrap(value: Any) -> Any:
    if isinstance(value, tuple):
        return tl.tuple([_wrap(item) for item in value])
    return tl.constexpr(_Fields(value) if is_dataclass(value) else value)


def as_constant(constants: Any) -> Any:
    return constants if triton.knobs.runtime.interpret else _wrap(constants)


def check_nesting(name: str, value: Any, depth: int = 0) -> None:
    """Triton 3.6 silently turns a constant into None if it lies in a tuple within a tuple. It makes 1 a constant."""
    if isinstance(value, tuple):
        for item in value:
            check_nesting(name, item, depth + 1)
    elif depth > 1 and (isinstance(value, tl.constexpr) or value is None or (type(value) is int and value == 1)):
        raise RuntimeError(f"kernel argument {name} has the constant {value} in a nested tuple")
