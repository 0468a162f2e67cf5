"""A plan with slots for its buffers and its run-time numbers, which serves every call that passes its guards."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from infernel.runtime.call import Call, tensors_in
from infernel.runtime.constants import as_constant, check_nesting
from infernel.runtime.plan import IN_ORDER, Launch, Reinterpreted, TmaDescriptor
from infernel.runtime.symbols import Symbol, Tape, replay_of
from infernel.runtime.target import Feature, Target
from infernel.runtime.variants import choose
from infernel.runtime.view import Scratch, View, with_symbols


@dataclass(frozen=True)
class BufferSlot:
    index: int
    """Among the call's tensors, followed by its scratch."""
    dtype: torch.dtype | None = None
    """What the kernel takes it for, if not its own."""


@dataclass(frozen=True)
class NumberSlot:
    index: int


@dataclass(frozen=True)
class DescriptorSlot:
    buffer: BufferSlot
    shape: tuple[int | NumberSlot, ...]
    strides: tuple[int | NumberSlot, ...]
    describe: Callable[..., Any]


class Step(NamedTuple):
    kernel: Any
    grid: tuple[int | NumberSlot, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, tuple):
        return function(value)
    items = [map_leaves(function, item) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


class Template:
    """The call is checked and planned on symbols. It keeps none of the tensors."""

    def __init__(self, call: Call, target: Target) -> None:
        traced = with_symbols(call, tape := Tape())
        traced.check()
        traced.check_memory()
        launches = [(launch, _arguments(launch, target)) for launch in choose(traced, target).launches()]
        slots = _Slots(tensors_in(vars(call).values()), tape.known())
        self.steps = [
            Step(launch.kernel, slots.of(launch.grid), slots.of(arguments), _options(launch, target))
            for launch, arguments in launches
        ]
        self.scratch = [(slots.number(scratch.numel), scratch.dtype) for scratch in slots.scratch]
        """Each buffer's size, as an index into the numbers, and its dtype."""
        self.parts = slots.parts
        """For each of those that is only a view into another: that one's place among them, and the offset in bytes."""
        self.has_descriptors = slots.has_descriptors
        nodes = [tape.node_of(number) for number in slots.numbers]
        self.numbers = tuple(tape.values[node] for node in nodes)
        """Those of the call that was traced."""
        self.numbers_for = replay_of(tape, nodes)
        """Takes another call's sizes, strides and integers."""


class _Slots:
    def __init__(self, tensors: list[Tensor], known: set[int]) -> None:
        self.indices = {id(tensor): index for index, tensor in enumerate(tensors)}
        self.known = known
        self.scratch: list[Scratch] = []
        self.parts: dict[int, tuple[int, int]] = {}
        self.numbers: list[Any] = []
        self.has_descriptors = False

    def of(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        return map_leaves(self._slot, values)

    def number(self, value: Any) -> int:
        self.numbers.append(value)
        return len(self.numbers) - 1

    def _slot(self, value: Any) -> Any:
        if type(value) is Symbol:
            return value.value if value.node in self.known else NumberSlot(self.number(value))
        if isinstance(value, Reinterpreted):
            return BufferSlot(self._index(value.tensor), value.dtype)
        if isinstance(value, TmaDescriptor):
            self.has_descriptors = True
            buffer = BufferSlot(self._index(value.buffer))
            return DescriptorSlot(buffer, self.of(value.shape), self.of(value.strides), value.describe)
        if isinstance(value, Tensor | Scratch):
            is_cast = type(value) is View and value.dtype != value.buffer.dtype
            return BufferSlot(self._index(value), value.dtype if is_cast else None)
        return value

    def _index(self, value: Any) -> int:
        buffer = value.buffer if type(value) is View and not value.offset else value
        if type(buffer) is View and isinstance(buffer.buffer, Scratch):
            whole = self._index(buffer.buffer) - (len(self.indices) - len(self.scratch))
            self.parts[len(self.scratch)], buffer = (whole, buffer.offset), Scratch(0, buffer.buffer.dtype)
        if isinstance(buffer, Scratch) and id(buffer) not in self.indices:
            self.indices[id(buffer)] = len(self.indices)
            self.scratch.append(buffer)
        if id(buffer) not in self.indices:
            raise RuntimeError(
                "a plan may pass only scratch and the call's own tensors, or views that start as they do"
            )
        return self.indices[id(buffer)]


def _arguments(launch: Launch, target: Target) -> tuple[Any, ...]:
    """In the kernel's order, with a guard on all that Triton compiles into it."""
    pdl = target.has(Feature.PDL) and ((launch.releases_early and not target.batch_invariant) or IN_ORDER)
    named = {"PDL": pdl, **launch.arguments}
    arguments = []
    for name, is_constant, is_specialised in _parameters(launch.kernel.fn, _unspecialised(launch.kernel)):
        value = _fixed(named[name]) if is_constant else named[name]
        if type(value) is Symbol and not is_specialised:
            value.tape.apply(_width, value, 0).fix()
        else:
            value = map_leaves(_guarded, value)
        check_nesting(name, value)
        arguments.append(value)
    return tuple(arguments)


def _unspecialised(kernel: Any) -> tuple[str, ...]:
    # The interpreter's kernels keep their decorator's options as they came.
    return tuple(getattr(kernel, "kwargs", vars(kernel)).get("do_not_specialize") or ())


@cache
def _parameters(function: Callable[..., None], unspecialised: tuple[str, ...]) -> list[tuple[str, bool, bool]]:
    parameters = inspect.signature(function).parameters.items()
    return [(name, item.annotation is tl.constexpr, name not in unspecialised) for name, item in parameters]


def _guarded(value: Any) -> Any:
    if type(value) is Symbol:
        value.tape.apply(_specialisation, value, 0).fix()
        return value.fix() if value.value == 1 else value
    if isinstance(value, Tensor | Scratch | Reinterpreted | TmaDescriptor):
        return value
    return as_constant(_fixed(value)) if is_dataclass(value) else _fixed(value)


def _width(value: float, _: int) -> int:
    """Triton takes an integer as int32, int64 or uint64, whichever first holds it."""
    return 0 if -(2**31) <= value < 2**31 else 1 if value < 2**63 else 2


def _specialisation(value: float, _: int) -> int:
    """It also compiles anew for 1 and for multiples of 16."""
    return -1 if value == 1 else 2 * _width(value, 0) + (value % 16 == 0)


def _fixed(value: Any) -> Any:
    if type(value) is Symbol:
        return value.fix()
    if isinstance(value, tuple):
        return map_leaves(_fixed, value)
    if isinstance(value, tl.constexpr):
        return tl.constexpr(_fixed(value.value))
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{field.name: _fixed(getattr(value, field.name)) for field in fields(value)})
    return value


def _options(launch: Launch, target: Target) -> dict[str, Any]:
    options = {"num_warps": launch.num_warps, "num_stages": launch.num_stages, "enable_fp_fusion": True}
    if target.has(Feature.PDL) and "PDL" in launch.kernel.arg_names:
        options["launch_pdl"] = True
    # The compiler may fuse a multiply and an add in one copy of a loop and not in another.
    options |= launch.options | ({"enable_fp_fusion": False} if target.batch_invariant else {})
    return {name: _fixed(value) for name, value in options.items()}
