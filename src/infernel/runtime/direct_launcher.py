"""Runs a template straight through the compiled kernels' launchers, on NVIDIA GPUs."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch import Tensor

from infernel.runtime.call import Runner
from infernel.runtime.launcher import Launcher, Numbers, make_context_current
from infernel.runtime.symbols import Picker, picker
from infernel.runtime.template import BufferSlot, DescriptorSlot, NumberSlot, Template

# The releases whose private launcher signature has been tested. Others take the ordinary launch.
TRITON_RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")

Filled = list[tuple[Callable[..., None], tuple[Any, ...]]]
"""Each launch's function with its arguments, which are numbers and constants and so keep no tensor alive."""

# A model's steps pass the same addresses again and again: its weights stay, and the allocator reuses its blocks.
_FILLED: dict[tuple[Any, ...], Filled] = {}
MAX_FILLED = 4096


def padded_bytes(numel: int, dtype: torch.dtype) -> int:
    """Whole cache lines, so that every buffer starts on one."""
    return -(-numel * dtype.itemsize // 128) * 128


class DirectLauncher(Launcher):
    """Skips Triton's binding and specialisation of arguments, which cost more host time than the launch.

    That is safe because a fingerprint fixes dtypes and alignment, and the template's guards all else that is compiled.
    """

    def __init__(self, template: Template, device: torch.device, tensors: Sequence[Tensor]) -> None:
        super().__init__(template, device)
        self.index, self.may_be_elsewhere = device.index, torch.cuda.device_count() > 1
        self.current_stream = triton.runtime.driver.active.get_current_stream
        self.kernels = self.load(tensors)
        stream = BufferSlot(len(tensors) + len(template.scratch))
        self.gather = _Gather(stream.index + 1, len(template.numbers))
        self.launches = []
        for kernel, step, bound in zip(self.kernels, template.steps, self.bind(template.numbers, tensors), strict=True):
            self.gather.learn_descriptors(step.arguments, bound.arguments)
            start, arguments = _entry_point(kernel, (*step.grid, 1, 1)[:3], stream, step.arguments)
            pick = self.gather.picker(arguments)
            has_descriptors = any(isinstance(slot, DescriptorSlot) for slot in step.arguments)
            is_bare = has_descriptors and start is not kernel.run
            self.launches.append(_encoding_ahead(kernel, start, pick) if is_bare else (start, pick))

    def runner(self, numbers: Numbers) -> Runner:
        return _Run(self, numbers).launch

    def fill(self, numbers: Numbers, pointers: list[int], stream: int) -> Filled:
        if self.template.has_descriptors:
            make_context_current()
        values = [*pointers, stream, *numbers, *self.gather.tail]
        for place, pick in self.gather.nested:
            values[place] = pick(values)
        return [(start, pick(values)) for start, pick in self.launches]


class _Run:
    """A launcher with one call's numbers."""

    __slots__ = ("is_new", "launcher", "numbers", "offsets")

    def __init__(self, launcher: DirectLauncher, numbers: Numbers) -> None:
        self.launcher, self.numbers, self.is_new = launcher, numbers, True
        # All scratch is one allocation, since each costs as much host time as half a launch.
        sizes = [padded_bytes(numbers[size], dtype) for size, dtype in launcher.template.scratch]
        self.offsets = sizes and [0, *accumulate(sizes)]
        for part, (whole, offset) in launcher.template.parts.items():
            self.offsets[part] = self.offsets[whole] + offset

    def launch(self, arguments: object, pointers: list[Any]) -> None:
        launcher = self.launcher
        if launcher.may_be_elsewhere and torch._C._cuda_getDevice() != launcher.index:
            with torch.cuda.device(launcher.index):
                return self.launch(arguments, pointers)
        if self.offsets:
            scratch = torch.empty(self.offsets[-1], dtype=torch.uint8, device=launcher.device)
            pointers += map(scratch.data_ptr().__add__, self.offsets[:-1])
        key = (self, stream := launcher.current_stream(launcher.index), *pointers)
        if (filled := _FILLED.get(key)) is None:
            filled = launcher.fill(self.numbers, pointers, stream)
            if len(_FILLED) >= MAX_FILLED:
                _FILLED.clear()
            # Many counts come only once, and what is kept for them brings the garbage collector's full pass nearer.
            if not self.is_new:
                _FILLED[key] = filled
            self.is_new = False
        for start, values in filled:
            start(*values)


def _entry_point(kernel: Any, grid: tuple[Any, ...], stream: Any, arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    """The function that launches a compiled kernel, and all of its arguments."""
    launcher = kernel.run
    where, metadata = (*grid, stream, kernel.function), (kernel.packed_metadata, None, None, None)
    if launcher.global_scratch_size or launcher.profile_scratch_size or getattr(launcher, "gsan_enabled", False):
        return launcher, (*where, *metadata, *arguments)
    # Past this point the launcher's Python half would only allocate that scratch.
    modes, no_scratch = (launcher.launch_cooperative_grid, launcher.launch_pdl), (None, None)
    if triton.__version__.startswith("3.6."):
        return launcher.launch, (*where, *modes, *no_scratch, *metadata, *arguments)
    types = launcher.arg_annotations, launcher.kernel_signature
    return launcher.launch, (*where, *modes, *metadata, *no_scratch, *types, arguments)


def _encoding_ahead(kernel: Any, start: Any, pick: Picker) -> tuple[Any, Picker]:
    """Triton wraps a launcher to encode TMA descriptors on every launch. With this, a filled launch keeps them."""
    from triton.backends.nvidia.driver import wrap_handle_tensordesc

    encode = wrap_handle_tensordesc(lambda *encoded: encoded, kernel.src.signature, kernel.metadata.tensordesc_meta)
    return inspect.getclosurevars(start).nonlocals["launcher"], lambda values: encode(*pick(values))


class _Gather:
    """Builds argument tuples with `itemgetter`, so that no Python loop runs for each argument.

    It picks from one flat list: the addresses, the numbers, then `tail`. That holds the constants, and a place for
    each descriptor or inner tuple with a slot, which `nested` says how to fill, innermost first.
    """

    def __init__(self, address_count: int, number_count: int) -> None:
        self.first_number, self.first_constant = address_count, address_count + number_count
        self.tail: list[Any] = []
        self.nested: list[tuple[int, Callable[[list[Any]], Any]]] = []
        self.descriptors: dict[int, dict[str, Any]] = {}

    def learn_descriptors(self, slots: tuple[Any, ...], bound: tuple[Any, ...]) -> None:
        """Triton has validated these. Later ones are plain copies with another address, shape and strides."""
        for slot, descriptor in zip(slots, bound, strict=True):
            if isinstance(slot, DescriptorSlot):
                varying = "base", "shape", "strides"
                self.descriptors[id(slot)] = {k: v for k, v in vars(descriptor).items() if k not in varying}

    def picker(self, slots: tuple[Any, ...]) -> Picker:
        return picker([self._place(slot) for slot in slots])

    def _place(self, slot: Any) -> int:
        if isinstance(slot, BufferSlot):
            return slot.index
        if isinstance(slot, NumberSlot):
            return self.first_number + slot.index
        place = self.first_constant + len(self.tail)
        self.tail.append(slot)
        if isinstance(slot, DescriptorSlot):
            parts = slot.buffer.index, self.picker(slot.shape), self.picker(slot.strides), self.descriptors[id(slot)]
            self.nested.append((place, partial(_descriptor, *parts)))
        elif _holds_slot(slot):
            self.nested.append((place, self.picker(slot)))
        return place


def _descriptor(index: int, shape: Picker, strides: Picker, rest: dict[str, Any], values: list[Any]) -> Any:
    base = SimpleNamespace(data_ptr=values[index].__int__)
    return SimpleNamespace(base=base, shape=[*shape(values)], strides=[*strides(values)], **rest)


def _holds_slot(value: Any) -> bool:
    return any(map(_holds_slot, value)) if isinstance(value, tuple) else isinstance(value, BufferSlot | NumberSlot)
