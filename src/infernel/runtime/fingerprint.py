"""Tells whether two calls look alike: in everything but their tensors' contents and addresses."""

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

TENSOR_TYPES = frozenset({Tensor, torch.nn.Parameter})
_SCALAR_TYPES = frozenset({type(None), bool, int, float, str})
ALIGNMENT = 16

Test = Callable[[Any], bool]


def fingerprint(arguments: Sequence[Any], pointers: list[int]) -> tuple[Any, ...] | None:
    """A key that alike calls share, or None if an argument's type is unknown. Addresses are appended to `pointers`."""
    key: list[Any] = []
    for value in arguments:
        kind = type(value)
        if kind in TENSOR_TYPES:
            pointer = value.data_ptr()
            pointers.append(pointer)
            key += (value.dtype, value.shape, value.stride(), value.device, pointer % ALIGNMENT)
        elif kind in _SCALAR_TYPES:
            key += (kind, value)
        elif kind is list and (items := fingerprint(value, pointers)) is not None:
            key.append(items)
        else:
            return None
    return tuple(key)


def likeness_tests(arguments: Sequence[Any]) -> list[Test] | None:
    """A test for each argument, that an alike call's passes. They leave alignment to the caller.

    Together they take a third of the time of a fingerprint. None if this call or this PyTorch cannot have them.
    """
    if not _has_tensor_guards() or any(isinstance(value, list) for value in arguments):
        return None
    # A set compares by hash first, so it never asks a tensor whether it equals a number.
    return [
        _tensor_test(value)
        if isinstance(value, Tensor)
        else partial(operator.is_, None)
        if value is None
        else frozenset([value]).__contains__
        for value in arguments
    ]


def _tensor_test(tensor: Tensor) -> Test:
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@cache
def _has_tensor_guards() -> bool:
    """`torch.compile`'s check of a tensor's metadata is private, so it is tried before it is trusted."""
    x = torch.empty(2, 2, device="cpu")
    try:
        test = _tensor_test(x)
        return test(x.clone()) and not any(map(test, [x.T, x[:1], x.int(), x.to("meta"), None]))
    except (AttributeError, TypeError):
        return False
