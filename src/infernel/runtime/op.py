"""Defines an op: registers it with PyTorch, and gives eager calls a short way to their kernels."""

import operator
from collections.abc import Callable
from functools import partial
from math import gcd
from typing import Any

import torch
from torch import Tensor

from infernel.runtime.backend import Runner, backend_for, forced_backend, run_nothing
from infernel.runtime.bounds import check_bounds
from infernel.runtime.call import Call
from infernel.runtime.fingerprint import ALIGNMENT, TENSOR_TYPES, Likeness, fingerprint, likeness_of
from infernel.runtime.mode import current_mode, on_change
from infernel.runtime.schema import Schema, to_dispatcher
from infernel.runtime.tracing import is_traced

_LIBRARY = torch.library.Library("infernel", "FRAGMENT")
# Bounds the memory that ever-changing shapes can take. Forgetting costs a new plan, not a new compilation.
_MAX_PREPARED = 4096

_apply = getattr(operator, "call", lambda function, value: function(value))
_address = Tensor.data_ptr
_forced_backend = forced_backend.get

# A call's runner, its forced backend, and the fields of its `Likeness`. A plain tuple is the quickest to unpack.
_Prepared = tuple[Any, ...]
# Stands for the backend and the likeness of a call that must be looked up every time. No backend is this object.
_UNRECOGNISED = (object(), *(None for _ in Likeness._fields))
_NO_CALL: _Prepared = (None, *_UNRECOGNISED)


def define_op(name: str, kind: type[Call]) -> Callable[..., None]:
    """Registers `torch.ops.infernel.<name>`, and returns a function that takes the fields of `kind` by position.

    Checks and plans depend only on a call's fingerprint, so they run the first time one is seen and never again.
    """
    schema = Schema(kind)
    is_split = schema.is_split
    prepared: dict[Any, _Prepared] = {}
    latest = _NO_CALL

    def run(*arguments: Any) -> None:
        if is_traced():
            return registered(*to_dispatcher(is_split, arguments))
        # A model repeats one call layer after layer, and recognising it is quicker than looking it up.
        runner, backend, tensors_of, all_alike, each_alike, others_of, others, types = latest
        repeats = (
            backend is _forced_backend() and [*map(type, mine := others_of(arguments))] == types and mine == others
        )
        if repeats and (all_alike(*(tensors := tensors_of(arguments))) or all(map(_apply, each_alike, tensors))):
            pointers = [*map(_address, tensors)]
            if gcd(ALIGNMENT, *pointers) == ALIGNMENT:
                return runner(arguments, pointers)
        look_up_and_run(arguments)

    def look_up_and_run(arguments: tuple[Any, ...]) -> None:
        nonlocal latest
        pointers: list[int] = []
        key = forced_backend.get(), fingerprint(arguments, pointers)
        if key[1] is None:
            # NumPy numbers become plain ones here, and tensor subclasses such as fakes need the dispatcher.
            return registered(*to_dispatcher(is_split, tuple(vars(schema.bind(arguments)).values())))
        found = prepared.get(key)
        if found is None:
            if len(prepared) >= _MAX_PREPARED:
                prepared.clear()
            found = prepared[key] = prepare(arguments, pointers)
        latest = found
        found[0](arguments, pointers)

    def prepare(arguments: tuple[Any, ...], pointers: list[int]) -> _Prepared:
        call = schema.bind(arguments)
        call.check()
        call.check_memory()
        runner = backend_for(call.device()).prepare(call)
        if current_mode().check and runner is not run_nothing:
            runner = partial(check_and_run, runner)
        likeness = likeness_of(arguments) if gcd(ALIGNMENT, *pointers) == ALIGNMENT else None
        return (runner, forced_backend.get(), *likeness) if likeness else (runner, *_UNRECOGNISED)

    def check_and_run(runner: Runner, arguments: tuple[Any, ...], pointers: list[Any]) -> None:
        check_values(name, schema.bind(arguments))
        runner(arguments, pointers)

    def forget() -> None:
        nonlocal latest
        prepared.clear()
        latest = _NO_CALL

    def implement(*flat: Any) -> None:
        look_up_and_run(tuple(map(_plain, schema.from_dispatcher(flat))))

    registered = register(_LIBRARY, f"{name}{schema}", implement)
    on_change.append(forget)
    return run


def check_values(name: str, call: Call) -> None:
    """Checked mode's part of a call. No value can be read while a graph is captured."""
    device = call.device()
    if not (device.type == "meta" or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())):
        check_bounds(name, call.bounds())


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


def _plain(value: Any) -> Any:
    """Strips a tensor subclass that the dispatcher let through."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.as_subclass(Tensor) if isinstance(value, Tensor) and type(value) not in TENSOR_TYPES else value
