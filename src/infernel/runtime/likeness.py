"""Recognises a call by `torch.compile`'s tensor guards, in a fraction of a fingerprint's time."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from infernel.runtime.symbols import Picker, picker

Test = Callable[..., bool]
Reader = tuple[int, Callable[[Tensor, int], int], int, int]
"""A place among a fingerprint's numbers; `Tensor.size` or `Tensor.stride`; the tensor's index; the dimension."""


class Likeness(NamedTuple):
    """It leaves alignment to the caller."""

    tensors_of: Picker
    all_alike: Test
    """Takes all of the tensors. It also fails if two are one object, as in a call that works in place."""
    each_alike: list[Test]
    """A test for each tensor, for those calls."""
    others_of: Picker
    others: Sequence[Any]
    readers: list[Reader]
    """For the sizes and strides that may differ."""


def likeness_of(
    arguments: tuple[Any, ...], is_integer: Iterable[bool] = (), free: Collection[int] = ()
) -> Likeness | None:
    """`free` has the places of the numbers that may differ. None if this call or this PyTorch cannot have one."""
    if not _has_tensor_guards() or any(isinstance(value, list) for value in arguments):
        return None
    tensors_of = picker([place for place, value in enumerate(arguments) if isinstance(value, Tensor)])
    others_of = picker([place for place, value in enumerate(arguments) if not isinstance(value, Tensor)])
    places, indices = count(), count()
    readers: list[Reader] = []
    for value, counts in zip(arguments, is_integer, strict=False):
        if isinstance(value, Tensor):
            index = next(indices)
            dimensions = [(read, axis) for read in (Tensor.size, Tensor.stride) for axis in range(value.ndim)]
            readers += [(place, read, index, axis) for read, axis in dimensions if (place := next(places)) in free]
        elif counts and isinstance(value, int):
            next(places)
    tensors, others = tensors_of(arguments), others_of(arguments)
    layouts = [_layout(tensor, [item for item in readers if item[2] == index]) for index, tensor in enumerate(tensors)]
    tests = _test(*layouts), [*map(_test, layouts)]
    return Likeness(tensors_of, *tests, others_of, others, readers)


def _layout(tensor: Tensor, readers: Iterable[Reader] = ()) -> tuple[Any, ...]:
    """The tensor, its sizes and its strides, with None for those that are free."""
    numbers: dict[Any, list[int | None]] = {Tensor.size: [*tensor.shape], Tensor.stride: [*tensor.stride()]}
    for _, read, _, axis in readers:
        numbers[read][axis] = None
    return tensor, *numbers.values()


def _test(*layouts: tuple[Any, ...]) -> Test:
    guards: Any = torch._C._dynamo.guards.TensorGuards
    tensors, sizes, strides = map(list, zip(*layouts, strict=True))
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


@cache
def _has_tensor_guards() -> bool:
    """They are private, so they are tried before they are trusted."""
    x = torch.empty(2, 2, device="cpu")
    unlike = x.T, x[:, :1], x.int(), x.to("meta"), x[None], None
    try:
        test = _test(_layout(x), _layout(x.clone(), [(0, Tensor.size, 1, 0)]))
        tells = not any(test(x, other) or test(other, x) for other in unlike) and not test(x[:1], x)
        return test(x.clone(), x[:1]) and tells
    except (AttributeError, TypeError):
        return False
