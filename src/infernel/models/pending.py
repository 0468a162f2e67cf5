"""Projections that wait for the op after them, so that the two can be fused."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

Transform = Callable[[Tensor], Tensor]


class Pending(NamedTuple):
    """A GEMM that has not run."""

    arguments: dict[str, Any]
    """As the fused ops name them."""
    run: Callable[[], Tensor]


Result = Tensor | Pending


class Fusable(ABC):
    @abstractmethod
    def start(self, x: Tensor) -> Result: ...

    def __call__(self, x: Tensor) -> Tensor:
        return finished(self.start(x))


def started(projection: Transform, x: Tensor) -> Result:
    return projection.start(x) if isinstance(projection, Fusable) else projection(x)


def finished(result: Result) -> Tensor:
    return result.run() if isinstance(result, Pending) else result
