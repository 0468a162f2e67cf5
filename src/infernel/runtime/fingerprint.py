"""Tells whether two calls look alike: in everything but their tensors' contents and addresses."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from infernel.runtime.view import ALIGNMENT

TENSOR_TYPES = frozenset({Tensor, torch.nn.Parameter})
_SCALAR_TYPES = frozenset({type(None), bool, int, float, str})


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
