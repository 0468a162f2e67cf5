"""Recognises a call by `torch.compile`'s tensor guards, in a fraction of a fingerprint's time."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from infernel.runtime.backend import forced_backend
from infernel.runtime.call import Runner, tensors_in
from infernel.runtime.source import Source, tuple_of
from infernel.runtime.view import ALIGNMENT

Shortcut = Callable[[tuple[Any, ...]], bool]
"""Takes a call's arguments. It runs the call if it recognises it, and says whether it did."""
Layout = tuple[Tensor, Sequence[int | None], Sequence[int | None]]
"""A tensor, its sizes and its strides, with None for those that may differ."""


def no_shortcut(arguments: tuple[Any, ...]) -> bool:
    return False


def shortcut_for(
    arguments: tuple[Any, ...],
    is_integer: Iterable[bool],
    free: Collection[int],
    runner_for: Callable[[tuple[int, ...], tuple[Any, ...]], Runner],
) -> Shortcut:
    """For calls on this backend that have this one's fingerprint, but for its numbers at the places in `free`.

    `runner_for` takes such a call's numbers and its arguments.
    """
    is_aligned = not any(tensor.data_ptr() % ALIGNMENT for tensor in tensors_in(arguments))
    if not (is_aligned and _has_tensor_guards()) or any(isinstance(value, list) for value in arguments):
        return no_shortcut
    source = Source("shortcut", "arguments")
    name_of, names = source.name_of, source.unpack("arguments", "a", len(arguments))
    tests = [f"{name_of(forced_backend.get)}() is {name_of(forced_backend.get())}"]
    numbers: list[str] = []
    readings: dict[str, str] = {}
    layouts: dict[str, Layout] = {}

    def add_number(reading: str, value: int) -> int | None:
        if len(numbers) not in free:
            numbers.append(name_of(value))
            return value
        numbers.append(name := f"n{len(numbers)}")
        readings[name] = reading
        return None

    for name, value, counts in zip(names, arguments, is_integer, strict=True):
        if isinstance(value, Tensor):
            sizes = [add_number(f"{name}.shape[{axis}]", size) for axis, size in enumerate(value.shape)]
            strides = [add_number(f"{name}.stride()[{axis}]", stride) for axis, stride in enumerate(value.stride())]
            layouts[name] = value, sizes, strides
        elif value is None:
            tests.append(f"{name} is None")
        else:
            # 4.0 equals 4, but only one of them is a window.
            known, has_type = name_of(value), f"type({name}) is {name_of(type(value))}"
            is_free = counts and isinstance(value, int) and add_number(name, value) is None
            tests.append(has_type if is_free else f"({name} is {known} or {has_type} and {name} == {known})")
    # The guard of all tensors is the quicker, but it also fails if two are one object, as in a call in place.
    each_alike = " and ".join(f"{name_of(_guard(layout))}({name})" for name, layout in layouts.items())
    tests.append(f"({name_of(_guard(*layouts.values()))}({', '.join(layouts)}) or {each_alike})")
    pointers = [f"{name}_pointer" for name in layouts]
    # The latest call's free numbers and its runner, as one item so that no thread sees half of them.
    latest = name_of([(None, None)])
    source.add(
        f"if not ({' and '.join(tests)}): return False",
        *(f"{pointer} = {name}.data_ptr()" for pointer, name in zip(pointers, layouts, strict=True)),
        f"if ({' | '.join(pointers)}) % {ALIGNMENT}: return False",
        *(f"{name} = {reading}" for name, reading in readings.items()),
        f"before, runner = {latest}[0]",
        f"if (now := {tuple_of(readings)}) != before:",
        f"    runner = {name_of(runner_for)}({tuple_of(numbers)}, arguments)",
        f"    {latest}[0] = now, runner",
        f"runner(arguments, {tuple_of(pointers)})",
        "return True",
    )
    return source.function()


def _guard(*layouts: Layout) -> Callable[..., bool]:
    guards: Any = torch._C._dynamo.guards.TensorGuards
    tensors, sizes, strides = map(list, zip(*layouts, strict=True))
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


@cache
def _has_tensor_guards() -> bool:
    """They are private, so they are tried before they are trusted."""
    x = torch.empty(2, 2, device="cpu")
    unlike = x.T, x[:, :1], x.int(), x.to("meta"), x[None], None
    try:
        test = _guard((x, [2, 2], [2, 1]), (x.clone(), [None, 2], [2, 1]))
        tells = not any(test(x, other) or test(other, x) for other in unlike) and not test(x[:1], x)
        return test(x.clone(), x[:1]) and tells
    except (AttributeError, TypeError):
        return False
