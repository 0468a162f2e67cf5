"""Runs a template through Triton's own launch, which any GPU and the interpreter take."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

from infernel.runtime.call import Runner, tensors_in
from infernel.runtime.compiling import Missing, build, find_kernel, load_kernel
from infernel.runtime.mode import current_mode
from infernel.runtime.template import BufferSlot, DescriptorSlot, NumberSlot, Step, Template, map_leaves

Numbers = tuple[Any, ...]


def make_context_current() -> None:
    """A new thread has no CUDA context. A launch sets it, but the driver encodes TMA descriptors before that."""
    torch._C._cuda_setDevice(torch._C._cuda_getDevice())


class Launcher:
    def __init__(self, template: Template, device: torch.device) -> None:
        self.template, self.device = template, device

    def runner(self, numbers: Numbers) -> Runner:
        return partial(self._run, numbers)

    def adapt(self, inputs: Sequence[int]) -> Runner | None:
        numbers = self.template.numbers_for(inputs)
        return None if numbers is None else self.runner(numbers)

    def allocate_scratch(self, numbers: Numbers) -> list[Tensor]:
        scratch = [torch.empty(numbers[size], dtype=dtype, device=self.device) for size, dtype in self.template.scratch]
        for part, (whole, offset) in self.template.parts.items():
            scratch[part] = scratch[whole][offset // scratch[whole].itemsize :]
        return scratch

    def bind(self, numbers: Numbers, tensors: Sequence[Tensor]) -> list[Step]:
        """The steps with their slots filled."""
        buffers = [*tensors, *self.allocate_scratch(numbers)]

        def fill(slot: Any) -> Any:
            if isinstance(slot, NumberSlot):
                return numbers[slot.index]
            if isinstance(slot, DescriptorSlot):
                return slot.describe(fill(slot.buffer), [*map(fill, slot.shape)], [*map(fill, slot.strides)])
            if isinstance(slot, BufferSlot):
                buffer = buffers[slot.index]
                return buffer if slot.dtype is None else triton.reinterpret(buffer, slot.dtype)
            return slot

        return [map_leaves(fill, step) for step in self.template.steps]

    def find(self, tensors: Sequence[Tensor]) -> list[Any | Missing]:
        with self._on_device():
            steps = self.bind(self.template.numbers, tensors)
            return [find_kernel(step.kernel, step.arguments, step.options) for step in steps]

    def compile(self, tensors: Sequence[Tensor]) -> list[Any]:
        found = self.find(tensors)
        if current_mode().strict and (missing := [item.name for item in found if isinstance(item, Missing)]):
            names = " and ".join(dict.fromkeys(missing))
            raise RuntimeError(f"strict mode: this call would compile {names}; make one like it in infernel.warm_up")
        return [build(item) if isinstance(item, Missing) else item for item in found]

    def load(self, tensors: Sequence[Tensor]) -> list[Any]:
        """The kernels, compiled and ready to launch."""
        kernels = self.compile(tensors)
        for kernel in kernels:
            load_kernel(kernel, self.device)
        return kernels

    def _run(self, numbers: Numbers, arguments: tuple[Any, ...], *pointers: int) -> None:
        with self._on_device():
            if self.template.has_descriptors:
                make_context_current()
            for step in self.bind(numbers, tensors_in(arguments)):
                step.kernel.run(*step.arguments, grid=step.grid, warmup=False, **step.options)

    def _on_device(self) -> Any:
        return torch.cuda.device(self.device if self.device.type == "cuda" else -1)
