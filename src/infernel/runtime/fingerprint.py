"""Tells whether two calls look alike: in everything but their tensors' contents and addresses."""

from collections.abc import Callable, Sequence
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

TENSOR_TYPES = frozenset({Tensor, torch.nn.Parameter})
_SCALAR_TYPES = frozenset({type(None), bool, int, float, str})
ALIGNMENT = 16

Picker = Callable[[Sequence[Any]], Sequence[Any]]
Test = Callable[..., bool]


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


class Likeness(NamedTuple):
    """Recognises a call in a fraction of a fingerprint's time. It leaves alignment to the caller."""

    tensors_of: Picker
    all_alike: Test
    """Takes all of the tensors. It also fails if two are one object, as in a call that works in place."""
    each_alike: list[Test]
    """A test for each tensor, for those calls."""
    others_of: Picker
    others: Sequence[Any]
    other_types: list[type]
    """4.0 equals 4, but only one of them is a window."""


def likeness_of(arguments: tuple[Any, ...]) -> Likeness | None:
    """None if this call or this PyTorch cannot have one."""
    if not _has_tensor_guards() or any(isinstance(value, list) for value in arguments):
        return None
    tensors_of = _picker([place for place, value in enumerate(arguments) if isinstance(value, Tensor)])
    others_of = _picker([place for place, value in enumerate(arguments) if not isinstance(value, Tensor)])
    tensors, others = tensors_of(arguments), others_of(arguments)
    tests = _tensor_test(*tensors), [*map(_tensor_test, tensors)]
    return Likeness(tensors_of, *tests, others_of, others, [*map(type, others)])


def _picker(places: list[int]) -> Picker:
    # Given one place, `itemgetter` would return the bare item.
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _tensor_test(*tensors: Tensor) -> Test:
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@cache
def _has_tensor_guards() -> bool:
    """`torch.compile`'s check of tensors' metadata is private, so it is tried before it is trusted."""
    x = torch.empty(2, 2, device="cpu")
    unlike = x.T, x[:1], x.int(), x.to("meta"), None
    try:
        test = _tensor_test(x, x.clone())
        return test(x.clone(), x.clone()) and not any(test(x, other) or test(other, x) for other in unlike)
    except (AttributeError, TypeError):
        return False
