"""Runs a template straight through the compiled kernels' launchers, on NVIDIA GPUs."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from types import MethodType, SimpleNamespace
from typing import Any

import torch
import triton
from torch import Tensor

from infernel.runtime.allocate import allocator_in
from infernel.runtime.call import Runner
from infernel.runtime.launcher import Launcher, Numbers, make_context_current
from infernel.runtime.source import Source, tuple_of
from infernel.runtime.template import BufferSlot, DescriptorSlot, NumberSlot, Step, Template

# The releases whose private launcher signature has been tested. Others take the ordinary launch.
TRITON_RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")
MAX_DESCRIPTORS = 4096
CACHE_LINE = 128


class DirectLauncher(Launcher):
    """Skips Triton's binding and specialisation of arguments, which cost more host time than the launch.

    That is safe because a fingerprint fixes dtypes and alignment, and the template's guards all else that is compiled.
    """

    def __init__(self, template: Template, device: torch.device, tensors: Sequence[Tensor]) -> None:
        super().__init__(template, device)
        self.kernels = self.load(tensors)
        writer = _Writer(template, device, len(tensors))
        steps = self.bind(template.numbers, tensors) if template.has_descriptors else template.steps
        for kernel, step, bound in zip(self.kernels, template.steps, steps, strict=True):
            writer.add_launch(kernel, step, bound)
        self.launch = writer.function()

    def runner(self, numbers: Numbers) -> Runner:
        # A bound method is quicker to make and to call than a `partial`.
        return MethodType(self.launch, numbers)


class _Writer(Source):
    """Of a function that allocates a template's scratch and launches its kernels, given the numbers and addresses."""

    def __init__(self, template: Template, device: torch.device, tensor_count: int) -> None:
        self.pointers = [f"p{index}" for index in range(tensor_count)]
        super().__init__("launch", "numbers", "arguments", *self.pointers)
        index = self.name_of(device.index)
        if torch.cuda.device_count() > 1:
            self.add(
                f"if {self.name_of(torch._C._cuda_getDevice)}() != {index}:",
                f"    with {self.name_of(torch.cuda.device)}({index}): return launch{tuple_of(self.parameters)}",
            )
        self.numbers = self.unpack("numbers", "n", len(template.numbers))
        if template.scratch:
            self._add_scratch(template, device)
        self.add(f"stream = {self.name_of(triton.runtime.driver.active.get_current_stream)}({index})")

    def _add_scratch(self, template: Template, device: torch.device) -> None:
        """It is one allocation, since each costs as much host time as half a launch. Buffers start on cache lines."""
        self.add("end0 = 0")
        for place, (size, dtype) in enumerate(template.scratch):
            lines = f"-(-{self.numbers[size]} * {dtype.itemsize} // {CACHE_LINE})"
            self.add(f"end{place + 1} = end{place} + {lines} * {CACHE_LINE}")
        self.add(
            f"scratch = {allocator_in(self, device)}((end{place + 1},), (1,), {self.name_of(torch.uint8)})",
            "base = scratch.data_ptr()",
        )
        for place in range(len(template.scratch)):
            whole, offset = template.parts.get(place, (place, 0))
            self.add(f"s{place} = base + end{whole}" + (f" + {self.name_of(offset)}" if offset else ""))
            self.pointers.append(f"s{place}")

    def add_launch(self, kernel: Any, step: Step, bound: Step) -> None:
        """`bound` has descriptors that Triton has validated. Later ones differ in address, shape and strides."""
        launcher, text = kernel.run, self._text
        where = [*map(text, (*step.grid, 1, 1)[:3]), "stream", text(kernel.function)]
        metadata = [self.name_of(kernel.packed_metadata), "None", "None", "None"]
        has_descriptors = any(isinstance(slot, DescriptorSlot) for slot in step.arguments)
        if launcher.global_scratch_size or launcher.profile_scratch_size or getattr(launcher, "gsan_enabled", False):
            self.add(*[f"{self.name_of(make_context_current)}()"] * has_descriptors)
            self._add_call(launcher, *where, *metadata, *self._arguments(step, bound))
            return
        # Past this point the launcher's Python half would only allocate that scratch, and encode the descriptors.
        start = inspect.getclosurevars(launcher.launch).nonlocals["launcher"] if has_descriptors else launcher.launch
        arguments = self._arguments(step, bound, kernel.metadata.tensordesc_meta if has_descriptors else None)
        modes, no_scratch = map(text, (launcher.launch_cooperative_grid, launcher.launch_pdl)), ("None", "None")
        if triton.__version__.startswith("3.6."):
            self._add_call(start, *where, *modes, *no_scratch, *metadata, *arguments)
        else:
            types = map(self.name_of, (launcher.arg_annotations, launcher.kernel_signature))
            self._add_call(start, *where, *modes, *metadata, *no_scratch, *types, tuple_of(arguments))

    def _add_call(self, function: Callable[..., None], *arguments: str) -> None:
        self.add(f"{self.name_of(function)}({', '.join(arguments)})")

    def _arguments(self, step: Step, bound: Step, encodings: Sequence[Any] | None = None) -> list[str]:
        """`encodings` has the compiled kernel's for each descriptor. With it they come as the C launcher takes them."""
        rest, texts = iter(encodings or ()), []
        for slot, example in zip(step.arguments, bound.arguments, strict=True):
            if not isinstance(slot, DescriptorSlot):
                texts.append(self._text(slot))
                continue
            maker = _DescriptorMaker(example, None if encodings is None else next(rest))
            parts = ", ".join(map(self._text, (slot.buffer, slot.shape, slot.strides)))
            if encodings is None:
                texts.append(f"{self.name_of(maker.describe)}({parts})")
            else:
                texts.append(f"*{self.name_of(_encoded)}({self.name_of(maker)}, {parts})")
        return texts

    def _text(self, slot: Any) -> str:
        if isinstance(slot, BufferSlot):
            return self.pointers[slot.index]
        if isinstance(slot, NumberSlot):
            return self.numbers[slot.index]
        return tuple_of(map(self._text, slot)) if _holds_slot(slot) else self.name_of(slot)


class _DescriptorMaker:
    def __init__(self, example: Any, encoding: Any) -> None:
        self.fields = {name: value for name, value in vars(example).items() if name not in ("base", "shape", "strides")}
        self.encoding = encoding

    def describe(self, address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        """A plain copy, which skips the validation."""
        return SimpleNamespace(
            base=SimpleNamespace(data_ptr=address.__int__), shape=shape, strides=strides, **self.fields
        )


# A model's steps pass the same addresses again and again: its weights stay, and the allocator reuses its blocks.
@lru_cache(MAX_DESCRIPTORS)
def _encoded(maker: _DescriptorMaker, address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> list[Any]:
    """A TMA descriptor as several of a launch's arguments. They keep no tensor alive."""
    make_context_current()
    return _encoder()(maker.describe(address, shape, strides), maker.encoding)


@cache
def _encoder() -> Callable[[Any, Any], list[Any]]:
    from triton.backends.nvidia.driver import make_tensordesc_arg

    if triton.__version__.startswith(("3.6.", "3.7.")):
        return make_tensordesc_arg
    return lambda descriptor, encoding: make_tensordesc_arg(descriptor, encoding, None)


def _holds_slot(value: Any) -> bool:
    return any(map(_holds_slot, value)) if isinstance(value, tuple) else isinstance(value, BufferSlot | NumberSlot)
