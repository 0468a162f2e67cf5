"""Defines an op: registers it with PyTorch, and gives eager calls a short way to their kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from infernel.runtime.backend import forced_backend
from infernel.runtime.call import OPS, Call
from infernel.runtime.call_cache import CallCache
from infernel.runtime.fingerprint import TENSOR_TYPES, fingerprint
from infernel.runtime.mode import on_change
from infernel.runtime.schema import Schema, to_dispatcher
from infernel.runtime.tracing import is_traced

_LIBRARY = torch.library.Library("infernel", "FRAGMENT")

CACHES: dict[str, CallCache] = {}


def define_op(name: str, kind: type[Call]) -> Callable[..., None]:
    """Registers `torch.ops.infernel.<name>`, and returns a function that takes all fields of `kind` by position."""
    kind.op, OPS[name] = name, kind
    schema = Schema(kind)
    cache = CACHES[name] = CallCache(schema)
    is_split, is_integer = schema.is_split, schema.is_integer

    def run(*arguments: Any) -> None:
        if is_traced():
            return registered(*to_dispatcher(is_split, arguments))
        if not cache.shortcut(arguments):
            look_up_and_run(arguments)

    def look_up_and_run(arguments: tuple[Any, ...]) -> None:
        numbers: list[int] = []
        pointers: list[int] = []
        if (form := fingerprint(arguments, is_integer, numbers, pointers)) is None:
            # NumPy numbers become plain ones here, and tensor subclasses such as fakes need the dispatcher.
            return registered(*to_dispatcher(is_split, tuple(vars(schema.bind(arguments)).values())))
        key: Any = forced_backend.get(), form
        cache.look_up(key, tuple(numbers), arguments)(arguments, pointers)

    def implement(*flat: Any) -> None:
        if not cache.shortcut(arguments := tuple(map(_plain, schema.from_dispatcher(flat)))):
            look_up_and_run(arguments)

    registered = register(_LIBRARY, f"{name}{schema}", implement)
    on_change.append(cache.clear)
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


def _plain(value: Any) -> Any:
    """Strips a tensor subclass that the dispatcher let through."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.as_subclass(Tensor) if isinstance(value, Tensor) and type(value) not in TENSOR_TYPES else value
