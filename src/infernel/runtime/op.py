"""Defines an op: registers it with PyTorch, and gives eager calls a short way to their kernels."""

import operator
from collections.abc import Callable, Sequence
from math import gcd
from typing import Any

import torch
from torch import Tensor

from infernel.runtime.backend import forced_backend
from infernel.runtime.call import OPS, Call
from infernel.runtime.call_cache import CallCache, Known
from infernel.runtime.fingerprint import TENSOR_TYPES, fingerprint
from infernel.runtime.likeness import Likeness, likeness_of
from infernel.runtime.mode import on_change
from infernel.runtime.schema import Schema, to_dispatcher
from infernel.runtime.tracing import is_traced
from infernel.runtime.view import ALIGNMENT

_LIBRARY = torch.library.Library("infernel", "FRAGMENT")

_apply = getattr(operator, "call", lambda function, value: function(value))
_address, _is = Tensor.data_ptr, operator.is_
_forced_backend = forced_backend.get

# A shortcut is a call's runner, its forced backend, and the fields of its `Likeness`, in a plain tuple since that is
# the quickest to unpack. A resizer has the known call for the runner. No backend is this one's object.
_NO_SHORTCUT: tuple[Any, ...] = (None, object(), *(None for _ in Likeness._fields))

CACHES: dict[str, CallCache] = {}


def define_op(name: str, kind: type[Call]) -> Callable[..., None]:
    """Registers `torch.ops.infernel.<name>`, and returns a function that takes all fields of `kind` by position."""
    kind.op, OPS[name] = name, kind
    schema = Schema(kind)
    cache = CACHES[name] = CallCache(schema)
    is_split, is_integer, calls = schema.is_split, schema.is_integer, cache.calls
    shortcut = resizer = _NO_SHORTCUT
    latest: Known | None = None

    def run(*arguments: Any) -> None:
        if is_traced():
            return registered(*to_dispatcher(is_split, arguments))
        # A model repeats one call layer after layer, and recognising it is quicker than looking it up.
        runner, backend, tensors_of, all_alike, each_alike, others_of, others, _ = shortcut
        if backend is _forced_backend() and (
            all(map(_is, mine := others_of(arguments), others)) or _equal(mine, others)
        ):
            if all_alike(*(tensors := tensors_of(arguments))) or all(map(_apply, each_alike, tensors)):
                pointers = [*map(_address, tensors)]
                if gcd(ALIGNMENT, *pointers) == ALIGNMENT:
                    return runner(arguments, pointers)
        # Then it makes the same call with another token count. A shared function for this test would slow that one.
        known, backend, tensors_of, all_alike, each_alike, others_of, others, readers = resizer
        if backend is _forced_backend() and (
            all(map(_is, mine := others_of(arguments), others)) or _equal(mine, others)
        ):
            if all_alike(*(tensors := tensors_of(arguments))) or all(map(_apply, each_alike, tensors)):
                pointers, numbers = [*map(_address, tensors)], [*known.numbers]
                for place, read, index, axis in readers:
                    numbers[place] = read(tensors[index], axis)
                if gcd(ALIGNMENT, *pointers) == ALIGNMENT:
                    return find(known.form, tuple(numbers), arguments, pointers).runner(arguments, pointers)
        look_up_and_run(arguments)

    def look_up_and_run(arguments: tuple[Any, ...]) -> None:
        nonlocal resizer
        numbers: list[int] = []
        pointers: list[int] = []
        form: Any = _forced_backend(), fingerprint(arguments, is_integer, numbers, pointers)
        if form[1] is None:
            # NumPy numbers become plain ones here, and tensor subclasses such as fakes need the dispatcher.
            return registered(*to_dispatcher(is_split, tuple(vars(schema.bind(arguments)).values())))
        before, known = latest, find(form, tuple(numbers), arguments, pointers)
        if before and before is not known and before.form == form:
            free, made = cache.resizers.get(form) or (set(), _NO_SHORTCUT)
            if moved := {place for place, number in enumerate(numbers) if number != before.numbers[place]} - free:
                free, made = free | moved, shortcut_for(known, arguments, pointers, free | moved)
                cache.resizers[form] = free, made
            resizer = made
        known.runner(arguments, pointers)

    def find(form: Any, numbers: tuple[int, ...], arguments: tuple[Any, ...], pointers: list[int]) -> Known:
        nonlocal shortcut, latest
        known = calls.get((form, numbers)) or cache.add(form, numbers, arguments)
        # A likeness takes longer to make than a launch, so only a call that comes twice running gets one.
        if known is latest and known.shortcut is None:
            known.shortcut = shortcut_for(known, arguments, pointers, set())
        shortcut, latest = known.shortcut or _NO_SHORTCUT, known
        return known

    def shortcut_for(known: Known, arguments: tuple[Any, ...], pointers: list[int], free: set[int]) -> tuple[Any, ...]:
        likeness = likeness_of(arguments, is_integer, free) if gcd(ALIGNMENT, *pointers) == ALIGNMENT else None
        return (known if free else known.runner, known.form[0], *likeness) if likeness else _NO_SHORTCUT

    def forget() -> None:
        nonlocal shortcut, resizer, latest
        cache.clear()
        shortcut, resizer, latest = _NO_SHORTCUT, _NO_SHORTCUT, None

    def implement(*flat: Any) -> None:
        look_up_and_run(tuple(map(_plain, schema.from_dispatcher(flat))))

    registered = register(_LIBRARY, f"{name}{schema}", implement)
    on_change.append(forget)
    return run


def register(
    library: torch.library.Library,
    schema: str,
    implementation: Callable[..., Any],
    fake: Callable[..., Any] | None = None,
) -> Any:
    """Defines a PyTorch op. One that only writes into its arguments needs no `fake`."""
    name = library.define(schema)
    library.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{library.ns}::{name}", fake or (lambda *arguments: None), lib=library)
    return getattr(getattr(torch.ops, library.ns), name).default


def _equal(mine: Sequence[Any], others: Sequence[Any]) -> bool:
    """4.0 equals 4, but only one of them is a window."""
    return [*map(type, mine)] == [*map(type, others)] and mine == others


def _plain(value: Any) -> Any:
    """Strips a tensor subclass that the dispatcher let through."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.as_subclass(Tensor) if isinstance(value, Tensor) and type(value) not in TENSOR_TYPES else value
