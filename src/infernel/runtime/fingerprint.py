"""Tells whether two calls look alike: in everything but their tensors' contents and addresses."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from infernel.runtime.symbols import Picker, picker
from infernel.runtime.view import ALIGNMENT

TENSOR_TYPES = frozenset({Tensor, torch.nn.Parameter})
_SCALAR_TYPES = frozenset({type(None), bool, int, float, str})

Test = Callable[..., bool]


def fingerprint(
    arguments: Sequence[Any], is_integer: Iterable[bool], numbers: list[int], pointers: list[int]
) -> tuple[Any, ...] | None:
    """The call's form: all but its sizes, strides and integers, which go to `numbers`. Addresses go to `pointers`.

    None if an argument's type is unknown.
    """
    form: list[Any] = []
    for value, counts in zip(arguments, is_integer):  # noqa: B905, as the keyword takes time.
        kind = type(value)
        if kind in TENSOR_TYPES:
            pointers.append(pointer := value.data_ptr())
            numbers += (shape := value.shape)
            numbers += value.stride()
            form += (value.dtype, len(shape), value.device, pointer % ALIGNMENT)
        elif counts and (kind is int or kind is bool):
            numbers.append(value)
            form.append(kind)
        elif kind in _SCALAR_TYPES:
            form += (kind, value)
        elif kind is list and (items := fingerprint(value, repeat(False), numbers, pointers)) is not None:
            form.append(items)
        else:
            return None
    return tuple(form)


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
    tensors_of = picker([place for place, value in enumerate(arguments) if isinstance(value, Tensor)])
    others_of = picker([place for place, value in enumerate(arguments) if not isinstance(value, Tensor)])
    tensors, others = tensors_of(arguments), others_of(arguments)
    tests = _tensor_test(*tensors), [*map(_tensor_test, tensors)]
    return Likeness(tensors_of, *tests, others_of, others, [*map(type, others)])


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
