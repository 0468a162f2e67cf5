"""Defines an op: registers it with PyTorch, and gives eager calls a short way to their kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch

from infernel.runtime.call import OPS, Call
from infernel.runtime.call_cache import CallCache
from infernel.runtime.fingerprint import TENSOR_TYPES, fingerprint
from infernel.runtime.mode import on_change
from infernel.runtime.schema import Schema, to_dispatcher
from infernel.runtime.shortcut import MISSED, Result
from infernel.runtime.tracing import is_traced

_LIBRARY = torch.library.Library("infernel", "FRAGMENT")

CACHES: dict[str, CallCache] = {}


def define_op(name: str, kind: type[Call], out_like: str | None = None) -> Callable[..., Any]:
    """Registers `torch.ops.infernel.<name>`, and returns a function that takes all fields of `kind` by position.

    With `out_like` that function returns `out`, which it allocates like that field if it is None. A shortcut knows the
    layout already, so this is quicker than `torch.empty_like`.
    """
    kind.op, OPS[name] = name, kind
    schema = Schema(kind)
    result = Result(*map([*schema.types].index, ("out", out_like))) if out_like else None
    cache = CACHES[name] = CallCache(schema, result)
    is_split, is_integer = schema.is_split, schema.is_integer

    def run(*arguments: Any) -> Any:
        # The rest of `is_traced` is left to the shortcut.
        if not (is_dynamo_compiling() or _python_dispatch._is_in_torch_dispatch_mode):
            if (out := cache.shortcut(arguments)) is not MISSED:
                return out
        allocates = False
        if result is not None and arguments[result.place] is None:
            like, allocates = arguments[result.like], True
            out = torch.empty_like(like) if isinstance(like, Tensor) else like  # The op then refuses it by name.
            arguments = (*arguments[: result.place], out, *arguments[result.place + 1 :])
        if is_traced():
            registered(*to_dispatcher(is_split, arguments))
        else:
            look_up_and_run(arguments, allocates)
        return None if result is None else arguments[result.place]

    def look_up_and_run(arguments: tuple[Any, ...], allocates: bool = False) -> None:
        numbers: list[int] = []
        pointers: list[int] = []
        if (form := fingerprint(arguments, is_integer, numbers, pointers)) is None:
            # NumPy numbers become plain ones here, and tensor subclasses such as fakes need the dispatcher.
            return registered(*to_dispatcher(is_split, tuple(vars(schema.bind(arguments)).values())))
        cache.look_up(form, allocates, tuple(numbers), arguments)(arguments, *pointers)

    def implement(*flat: Any) -> None:
        arguments = tuple(map(_plain, schema.from_dispatcher(flat)))
        # The dispatcher lets None pass for a tensor, and a shortcut would allocate it.
        if (result and arguments[result.place] is None) or cache.shortcut(arguments) is MISSED:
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
