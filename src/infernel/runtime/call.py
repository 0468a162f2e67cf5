"""The base class of ops."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from infernel.runtime.bounds import Bounds
from infernel.runtime.overlap import overlaps_itself

Runner = Callable[..., None]
"""Takes a tuple of a call's arguments, and then the address of each tensor among them."""
OPS: dict[str, type["Call"]] = {}


def tensors_in(arguments: Iterable[Any]) -> list[Tensor]:
    items = (item for value in arguments for item in (value if isinstance(value, list) else [value]))
    return [item for item in items if isinstance(item, Tensor)]


@dataclass
class Call(ABC):
    """One call of an op. The fields are its arguments; it returns nothing and writes into some of them."""

    op: ClassVar[str]
    """The name that `define_op` gave it."""
    variants: ClassVar[tuple[str, ...]]
    """Each `Variant` as `module:name`, best first and the portable one last. They are loaded only to run kernels."""
    writes: ClassVar[tuple[str, ...]]
    may_be_on_host: ClassVar[tuple[str, ...]] = ()
    """Tensors that may be in pinned host memory while the others are on a GPU."""
    may_be_windows: ClassVar[tuple[str, ...]] = ()
    """Written tensors whose rows may overlap, since indices choose the few that are used."""
    unbounded: ClassVar[tuple[str, ...]] = ()
    """int32 and int64 inputs that `bounds` leaves out, since any value is right: packed codes, seeds and the like."""

    @abstractmethod
    def check(self) -> None:
        """Raises for a bad shape, dtype or scalar. It runs once for all calls that look alike, so reads no data."""

    def bounds(self) -> Bounds:
        """The ranges of the call's indices and lengths. Checked mode asks on every call, after `check` has passed."""
        return iter(())

    @abstractmethod
    def reference(self, precision: torch.dtype) -> None:
        """The op in PyTorch, with its arithmetic in `precision`.

        Ops of a decode step convert with `Tensor.type`, since `Tensor.to` is slow to parse its arguments.
        """

    def is_empty(self) -> bool:
        """Whether there is nothing to do, so that no variant need be asked."""
        return False

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, tensor) for name, value in vars(self).items() for tensor in tensors_in([value]))

    def device(self) -> torch.device:
        """Where the call runs: the device of its first tensor that cannot be on the host."""
        return next(tensor.device for name, tensor in self.tensors() if name not in self.may_be_on_host)

    def check_memory(self) -> None:
        device = self.device()
        for name, tensor in self.tensors():
            if tensor.device != device and not (name in self.may_be_on_host and tensor.device.type == "cpu"):
                raise ValueError(f"{name} must be on {device} with the other tensors, got {tensor.device}")
            if name in self.writes and overlaps_itself(tensor, self._is_windows(name, tensor)):
                found = f"shape {list(tensor.shape)} with strides {list(tensor.stride())}"
                raise ValueError(
                    f"{name} must not be an expanded view or overlap itself, as it is written; got {found}"
                )

    def _is_windows(self, name: str, tensor: Tensor) -> bool:
        return name in self.may_be_windows and tensor.stride(0) > 0
