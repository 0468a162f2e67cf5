"""Recognises a call by `torch.compile`'s tensor guards, in a fraction of a fingerprint's time."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from infernel.runtime.allocate import allocator_in, contiguous_strides
from infernel.runtime.backend import forced_backend
from infernel.runtime.call import Runner, tensors_in
from infernel.runtime.source import Source, tuple_of
from infernel.runtime.tracing import is_traced
from infernel.runtime.view import ALIGNMENT

Shortcut = Callable[[tuple[Any, ...]], Any]
"""Takes a call's arguments. If it recognises the call it runs it, and gives its `Result` or None. Else `MISSED`."""
MISSED = object()
RunnerFinder = Callable[[tuple[int, ...], tuple[Any, ...]], Runner]
"""Takes a call's numbers and its arguments."""
Layout = tuple[Tensor, Sequence[int | None], Sequence[int | None]]
"""A tensor, its sizes and its strides, with None for those that may differ."""


class Result(NamedTuple):
    """Two places among an op's arguments: of its output, and of an earlier tensor that has the layout to allocate."""

    place: int
    like: int


def no_shortcut(arguments: tuple[Any, ...]) -> Any:
    return MISSED


def shortcut_for(
    arguments: tuple[Any, ...],
    is_integer: Iterable[bool],
    free: Collection[int],
    runner: Runner,
    runner_for: RunnerFinder,
    result: Result | None = None,
    allocates: bool = False,
) -> Shortcut:
    """For calls on this backend that have this one's fingerprint, but for the numbers at the places in `free`.

    `runner` is this call's. With `allocates` they have None for the result. Its guards fail in `torch.jit.trace`.
    """
    is_aligned = not any(tensor.data_ptr() % ALIGNMENT for tensor in tensors_in(arguments))
    if is_traced() or not (is_aligned and _has_tensor_guards()) or any(isinstance(value, list) for value in arguments):
        return no_shortcut
    writer = _Writer(len(arguments), free)
    for place, (name, value, counts) in enumerate(zip(writer.names, arguments, is_integer, strict=True)):
        if result and allocates and place == result.place:
            writer.add_allocated(name, writer.names[result.like])
        elif isinstance(value, Tensor):
            writer.add_tensor(name, value)
        else:
            writer.add_scalar(name, value, counts and isinstance(value, int))
    return writer.finish(runner, runner_for, writer.names[result.place] if result else "None")


class _Writer(Source):
    """It takes the arguments in order, and so meets the numbers in a fingerprint's."""

    def __init__(self, count: int, free: Collection[int]) -> None:
        super().__init__("shortcut", "arguments")
        self.names, self.free = self.unpack("arguments", "a", count), free
        self.tests = [f"{self.name_of(forced_backend.get)}() is {self.name_of(forced_backend.get())}"]
        self.numbers: list[str] = []
        self.readings: dict[str, str] = {}
        """Each free number's variable, and how to read it."""
        self.layouts: dict[str, Layout] = {}
        self.numbers_of: dict[str, list[str]] = {}
        self.allocation: list[str] = []

    def add_scalar(self, name: str, value: Any, is_number: bool) -> None:
        if value is None:
            self.tests.append(f"{name} is None")
            return
        # 4.0 equals 4, but only one of them is a window.
        known, has_type = self.name_of(value), f"type({name}) is {self.name_of(type(value))}"
        is_free = is_number and self._add_number(name, value) is None
        self.tests.append(has_type if is_free else f"({name} is {known} or {has_type} and {name} == {known})")

    def add_tensor(self, name: str, tensor: Tensor) -> None:
        first = len(self.numbers)
        sizes = [self._add_number(f"{name}.shape[{axis}]", size) for axis, size in enumerate(tensor.shape)]
        strides = [self._add_number(f"{name}.stride()[{axis}]", step) for axis, step in enumerate(tensor.stride())]
        if sizes.count(None) == 1 and (rest := math.prod(size for size in sizes if size is not None)):
            # This takes half as long as making the shape.
            self.readings[self.numbers[first + sizes.index(None)]] = f"{name}.numel() // {self.name_of(rest)}"
        self.layouts[name], self.numbers_of[name] = (tensor, sizes, strides), self.numbers[first:]

    def add_allocated(self, name: str, like: str) -> None:
        (tensor, sizes, strides), numbers = self.layouts[like], self.numbers_of[like]
        if None not in sizes[1:] and tuple(strides) == contiguous_strides(tuple(tensor.shape[1:])):
            layout = tuple_of(numbers[: tensor.ndim]), self.name_of(tuple(strides)), self.name_of(tensor.dtype)
            allocation = f"{allocator_in(self, tensor.device)}({', '.join(layout)})"
        else:
            allocation = f"{self.name_of(torch.empty_like)}({like})"
            numbers = [f"{name}.{read}[{axis}]" for read in ("shape", "stride()") for axis in range(tensor.ndim)]
        self.allocation = [f"{name} = {allocation}", f"arguments = {tuple_of(self.names)}"]
        self.tests.append(f"{name} is None")
        self.numbers += numbers
        self.numbers_of[name] = numbers

    def _add_number(self, reading: str, value: int) -> int | None:
        """Its value, unless it is free."""
        if len(self.numbers) not in self.free:
            self.numbers.append(self.name_of(value))
            return value
        self.numbers.append(name := f"n{len(self.numbers)}")
        self.readings[name] = reading
        return None

    def finish(self, runner: Runner, runner_for: RunnerFinder, result: str) -> Shortcut:
        # The guard of all tensors is the quicker, but it also fails if two are one object, as in a call in place.
        all_alike = f"{self.name_of(_guard(*self.layouts.values()))}({', '.join(self.layouts)})"
        each_alike = " and ".join(f"{self.name_of(_guard(layout))}({name})" for name, layout in self.layouts.items())
        pointers = {name: f"{name}_pointer" for name in self.numbers_of}
        missed, numbers = self.name_of(MISSED), tuple_of(self.numbers)
        self.add(
            f"if not ({' and '.join(self.tests)} and ({all_alike} or {each_alike})): return {missed}",
            *(f"{name} = {reading}" for name, reading in self.readings.items()),
            *self.allocation,
            *(f"{pointer} = {name}.data_ptr()" for name, pointer in pointers.items()),
            f"if ({' | '.join(pointers.values())}) & {ALIGNMENT - 1}: return {missed}",
        )
        if self.readings:
            # The latest call's runner and free numbers are one item, so that no thread sees half of them.
            latest = self.name_of([(None,) * (1 + len(self.readings))])
            self.add(
                f"runner, {', '.join(f'{name}_before' for name in self.readings)} = {latest}[0]",
                f"if {' or '.join(f'{name} != {name}_before' for name in self.readings)}:",
                f"    runner = {self.name_of(runner_for)}({numbers}, arguments)",
                f"    {latest}[0] = runner, {', '.join(self.readings)}",
            )
        self.add(f"{'runner' if self.readings else self.name_of(runner)}(arguments, {', '.join(pointers.values())})")
        self.add(f"return {result}")
        return self.function()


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
        pair = x.clone(), x[:1]
        tracer: Any = torch._C._parse_dispatch_key("Tracer")
        with torch._C._IncludeDispatchKeyGuard(tracer):
            tells = tells and not test(*pair)
        return test(*pair) and tells
    except (AttributeError, TypeError):
        return False
