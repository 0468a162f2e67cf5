"""The base class of ops."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from infernel.runtime.bounds import Bounds
from infernel.runtime.gpu import Gpu
from infernel.runtime.plan import Plan


def tensors_in(arguments: Iterable[Any]) -> list[Tensor]:
    items = (item for value in arguments for item in (value if isinstance(value, list) else [value]))
    return [item for item in items if isinstance(item, Tensor)]


@dataclass
class Call(ABC):
    """One call of an op. The fields are its arguments; it returns nothing and writes into some of them."""

    writes: ClassVar[tuple[str, ...]]
    may_be_on_host: ClassVar[tuple[str, ...]] = ()
    """Tensors that may be in pinned host memory while the others are on a GPU."""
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

    @abstractmethod
    def plan(self, gpu: Gpu) -> Plan:
        """The op in Triton. It imports the kernel's module itself, since the CPU path must work without Triton."""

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
            repeats = any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            if name in self.writes and repeats and tensor.numel():
                raise ValueError(
                    f"{name} must not be an expanded view, as it is written; got strides {tensor.stride()}"
                )
