"""A tensor as a check or a plan sees it: its layout, in sizes that may be symbols, and none of its data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from infernel.runtime.symbols import Tape

ALIGNMENT = 16


@dataclass(frozen=True, eq=False)
class Scratch:
    """An uninitialised buffer, allocated anew for each call and shared by that call's launches."""

    numel: int
    dtype: torch.dtype = torch.float32


class Shape(tuple[int, ...]):
    """`torch.Size` would fix its symbols."""

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return Shape(item) if isinstance(index, slice) else item

    def numel(self) -> int:
        return math.prod(self[1:], start=self[0]) if self else 1


@dataclass(frozen=True, eq=False, repr=False)
class View:
    """It passes for a `Tensor`. Methods that are not written out here work too, but fix every size and stride."""

    buffer: Tensor | Scratch
    dtype: torch.dtype
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0
    """In bytes from the buffer's own address."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return Tensor

    @property
    def device(self) -> torch.device:
        return torch.device("meta") if isinstance(self.buffer, Scratch) else self.buffer.device

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def element_size(self) -> int:
        return self.dtype.itemsize

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def numel(self) -> int:
        return self.shape.numel()

    def stride(self, dimension: int | None = None) -> Any:
        return self.strides if dimension is None else self.strides[dimension]

    def data_ptr(self) -> int:
        """Only its alignment, which is all that alike calls share."""
        return (self.offset + (0 if isinstance(self.buffer, Scratch) else self.buffer.data_ptr())) % ALIGNMENT

    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.strides, _dense_strides(self.shape), strict=True)
        return not self.numel() or all(stride == dense or size == 1 for size, stride, dense in steps)

    def permute(self, *order: Any) -> "View":
        order = tuple(order[0]) if isinstance(order[0], Sequence) else order
        return self._with([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def squeeze(self) -> "View":
        kept = [axis for axis, size in enumerate(self.shape) if size != 1]
        return self._with([self.shape[axis] for axis in kept], [self.strides[axis] for axis in kept])

    def unsqueeze(self, dimension: int) -> "View":
        at = dimension % (self.ndim + 1)
        stride = self.shape[at] * self.strides[at] if at < self.ndim else 1
        return self._with([*self.shape[:at], 1, *self.shape[at:]], [*self.strides[:at], stride, *self.strides[at:]])

    def flatten(self, first: int = 0, last: int = -1) -> "View":
        if not (self.ndim and self.is_contiguous()):
            return self._fixed_call("flatten", first, last)
        first, end = first % self.ndim, last % self.ndim + 1
        shape = [*self.shape[:first], self.shape[first:end].numel(), *self.shape[end:]]
        return self._with(shape, _dense_strides(shape))

    def narrow(self, dimension: int, start: int, length: int) -> "View":
        shape = [length if axis == dimension else size for axis, size in enumerate(self.shape)]
        return self._with(
            shape, self.strides, offset=self.offset + int(start * self.strides[dimension]) * self.itemsize
        )

    def __len__(self) -> int:
        """Python makes it a plain number, so write `shape[0]` for a token count."""
        return int(self.shape[0])

    def __getitem__(self, index: Any) -> "View":
        return self._fixed_call("__getitem__", index)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if callable(getattr(Tensor, name)):
            return lambda *arguments, **options: self._fixed_call(name, *arguments, **options)
        tensor = self._fixed()
        return self._result(tensor, getattr(tensor, name))

    def _with(self, shape: Sequence[int], strides: Sequence[int], **changes: Any) -> "View":
        fields: dict[str, Any] = {"buffer": self.buffer, "dtype": self.dtype, "offset": self.offset} | changes
        return View(shape=Shape(shape), strides=tuple(strides), **fields)

    def _fixed(self) -> Tensor:
        return torch.empty_strided([*map(int, self.shape)], [*map(int, self.strides)], dtype=self.dtype, device="meta")

    def _fixed_call(self, name: str, *arguments: Any, **options: Any) -> Any:
        tensor = self._fixed()
        return self._result(tensor, getattr(tensor, name)(*arguments, **options))

    def _result(self, tensor: Tensor, result: Any) -> Any:
        if not isinstance(result, Tensor) or result.untyped_storage() is not tensor.untyped_storage():
            return result
        offset = self.offset + result.storage_offset() * result.itemsize
        return self._with(result.shape, result.stride(), dtype=result.dtype, offset=offset)


def _dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(Shape(shape[axis + 1 :]).numel() for axis in range(len(shape)))


Allocate = Callable[[Sequence[int], torch.dtype], Tensor]
"""Gives a fused op its intermediates: `scratch_tensor` in a plan, and real tensors in PyTorch."""


def scratch_tensor(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An intermediate of a fused op, to pass between its steps."""
    shape = Shape(shape)
    return cast(Tensor, View(Scratch(shape.numel(), dtype), dtype, shape, _dense_strides(shape)))


def with_symbols(call: Any, tape: Tape) -> Any:
    """The call with every size, stride and integer as an input of `tape`, in the order of a fingerprint's numbers."""

    def view(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(view, value)]
        if isinstance(value, Tensor):
            return View(value, value.dtype, Shape(map(tape.input, value.shape)), (*map(tape.input, value.stride()),))
        return value

    fields = vars(call).items()
    return replace(call, **{name: tape.input(value) if type(value) is int else view(value) for name, value in fields})
