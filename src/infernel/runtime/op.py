"""Defines an op: registers it with PyTorch, and gives eager calls a short way to their kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from infernel.runtime.backend import Runner, backend_for, forced_backend
from infernel.runtime.call import Call
from infernel.runtime.schema import Schema, to_dispatcher

_LIBRARY = torch.library.Library("infernel", "FRAGMENT")
_SCALAR_TYPES = frozenset({type(None), bool, int, float, str})
_TENSOR_TYPES = frozenset({Tensor, torch.nn.Parameter})
# Bounds the memory that ever-changing shapes can take. Forgetting costs a new plan, not a new compilation.
_MAX_RUNNERS = 4096


def define_op(name: str, kind: type[Call]) -> Callable[..., None]:
    """Registers `torch.ops.infernel.<name>`, and returns a function that takes the fields of `kind` by position.

    Checks and plans depend only on a call's fingerprint, so they run the first time one is seen and never again.
    """
    schema = Schema(kind)
    is_split = schema.is_split
    runners: dict[tuple[Any, ...], Runner] = {}

    def prepare(arguments: tuple[Any, ...]) -> Runner:
        call = schema.bind(arguments)
        call.check()
        call.check_memory()
        return backend_for(call.device()).prepare(call)

    def run(*arguments: Any, dispatched: bool = False) -> None:
        if not dispatched and is_compiling():
            return registered(*to_dispatcher(is_split, arguments))
        pointers: list[Any] = []
        key = fingerprint(arguments, pointers)
        if key is None:
            # NumPy numbers become plain ones here, and tensor subclasses such as fakes need the dispatcher.
            return registered(*to_dispatcher(is_split, tuple(vars(schema.bind(arguments)).values())))
        runner = runners.get(key)
        if runner is None:
            if len(runners) >= _MAX_RUNNERS:
                runners.clear()
            runner = runners[key] = prepare(arguments)
        runner(arguments, pointers)

    def implement(*flat: Any) -> None:
        run(*map(_plain, schema.from_dispatcher(flat)), dispatched=True)

    registered = register(_LIBRARY, f"{name}{schema}", implement)
    return run


def fingerprint(arguments: Sequence[Any], pointers: list[int]) -> tuple[Any, ...] | None:
    """Everything about a call but its tensors' contents and addresses, or None if an argument's type is unknown.

    The addresses are appended to `pointers`.
    """
    key: list[Any] = [forced_backend.get()]
    for value in arguments:
        kind = type(value)
        if kind in _TENSOR_TYPES:
            pointer = value.data_ptr()
            pointers.append(pointer)
            key += (value.dtype, value.shape, value.stride(), value.get_device(), pointer & 15)
        elif kind in _SCALAR_TYPES:
            key += (kind, value)
        elif kind is list and (items := fingerprint(value, pointers)):
            key.append(items)
        else:
            return None
    return tuple(key)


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
    return value.as_subclass(Tensor) if isinstance(value, Tensor) and type(value) not in _TENSOR_TYPES else value
