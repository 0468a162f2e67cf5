"""The registered PyTorch ops of a replaced library, with their original schemas."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from infernel.runtime.op import register

F = TypeVar("F", bound=Callable[..., Any])


class RawOps:
    """They live under a namespace of our own, so that the real library can be loaded beside them."""

    def __init__(self, namespace: str) -> None:
        self._libraries = [torch.library.Library(namespace, "DEF")]
        self._definitions: list[tuple[str, Callable[..., Any], Callable[..., Any] | None]] = []
        self.ops = getattr(torch.ops, namespace)

    def define(self, schema: str, fake: Callable[..., Any] | None = None) -> Callable[[F], F]:
        """Makes a function the op's implementation. An op that returns something needs a `fake`."""

        def decorate(function: F) -> F:
            self._definitions.append((schema, function, fake))
            for library in self._libraries:
                register(library, schema, function, fake)
            return function

        return decorate

    def publish(self, namespace: str) -> None:
        """Also registers them under the original's namespace."""
        self._libraries.append(torch.library.Library(namespace, "FRAGMENT"))
        for definition in self._definitions:
            register(self._libraries[-1], *definition)
