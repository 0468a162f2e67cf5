"""Runs a plan: through Triton's own launch, or straight through the compiled kernel's launcher."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass
from functools import lru_cache
from operator import itemgetter
from typing import Any

import torch
import triton
from torch import Tensor

from infernel.runtime.backend import run_nothing
from infernel.runtime.call import tensors_in
from infernel.runtime.compiling import Missing, build, find_kernel, load_kernel
from infernel.runtime.constants import as_constant, check_nesting
from infernel.runtime.gpu import Gpu
from infernel.runtime.mode import current_mode
from infernel.runtime.plan import Described, Launch, Plan, Reinterpreted, Scratch

# The releases whose private launcher signature has been tested. Others take the ordinary launch.
DIRECT_LAUNCH_RELEASES = ("3.6.", "3.9.")

Picker = Callable[[list[Any]], tuple[Any, ...]]


@dataclass(frozen=True)
class _Slot:
    """Stands for a buffer: an index into the call's tensors followed by its scratch."""

    index: int
    dtype: torch.dtype | None = None
    describe: Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class _Address:
    """As much of a tensor as a descriptor reads."""

    address: int
    dtype: torch.dtype | None

    def data_ptr(self) -> int:
        return self.address


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, tuple):
        return function(value)
    items = [_map_leaves(function, item) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


def _holds_slot(value: Any) -> bool:
    return any(map(_holds_slot, value)) if isinstance(value, tuple) else isinstance(value, _Slot)


def _make_context_current() -> None:
    """A new thread has no CUDA context. A launch sets it, but the driver encodes descriptors before that."""
    torch.cuda.set_device(torch.cuda.current_device())


class OrdinaryLauncher:
    """A plan without its tensors, to be run on any that look alike by `kernel[grid](...)`."""

    def __init__(self, plan: Plan, tensors: Sequence[Tensor], gpu: Gpu, device: torch.device) -> None:
        self.device = device
        self.scratch: list[Scratch] = []
        self.needs_context = False
        indices = {id(tensor): index for index, tensor in enumerate(tensors)}

        def to_slot(value: Any) -> Any:
            if isinstance(value, Reinterpreted):
                return _Slot(to_slot(value.tensor).index, value.dtype)
            if isinstance(value, Described):
                self.needs_context = True
                return _Slot(to_slot(value.buffer).index, value.buffer.dtype, value.describe)
            if isinstance(value, Scratch) and id(value) not in indices:
                indices[id(value)] = len(indices)
                self.scratch.append(value)
            if isinstance(value, Tensor) and id(value) not in indices:
                raise RuntimeError("a plan may pass only the call's own tensors to a kernel, and no views of them")
            if isinstance(value, Tensor | Scratch):
                return _Slot(indices[id(value)])
            return as_constant(value) if is_dataclass(value) else value

        self.launches = [
            (launch.kernel, launch.grid, _map_leaves(to_slot, _arguments(launch, gpu)), _options(launch, gpu))
            for launch in plan
            if all(launch.grid)
        ]

    def allocate_scratch(self) -> list[Tensor]:
        return [torch.empty(scratch.numel, dtype=scratch.dtype, device=self.device) for scratch in self.scratch]

    def _bound(self, tensors: Sequence[Tensor]) -> list[tuple[Any, ...]]:
        """The launches, with buffers in their slots."""
        buffers = [*tensors, *self.allocate_scratch()]

        def to_buffer(value: Any) -> Any:
            if not isinstance(value, _Slot):
                return value
            buffer = buffers[value.index]
            if value.describe:
                return value.describe(buffer)
            return buffer if value.dtype is None else triton.reinterpret(buffer, value.dtype)

        return [
            (kernel, grid, _map_leaves(to_buffer, arguments), options)
            for kernel, grid, arguments, options in self.launches
        ]

    def _on_device(self) -> Any:
        return torch.cuda.device(self.device if self.device.type == "cuda" else -1)

    def run(self, tensors: Sequence[Tensor]) -> None:
        with self._on_device():
            if self.needs_context:
                _make_context_current()
            for kernel, grid, arguments, options in self._bound(tensors):
                kernel.run(*arguments, grid=grid, warmup=False, **options)

    def find(self, tensors: Sequence[Tensor]) -> list[Any | Missing]:
        with self._on_device():
            return [find_kernel(kernel, arguments, options) for kernel, _, arguments, options in self._bound(tensors)]

    def compile(self, tensors: Sequence[Tensor]) -> list[Any]:
        found = self.find(tensors)
        if current_mode().strict and (missing := [item.name for item in found if isinstance(item, Missing)]):
            names = " and ".join(dict.fromkeys(missing))
            raise RuntimeError(
                f"strict mode: this call would compile {names}; make one like it inside infernel.warm_up"
            )
        return [build(item) if isinstance(item, Missing) else item for item in found]

    def load(self, tensors: Sequence[Tensor]) -> list[Any]:
        """The kernels, compiled and ready to launch."""
        kernels = self.compile(tensors)
        for kernel in kernels:
            load_kernel(kernel, self.device)
        return kernels

    def __call__(self, arguments: tuple[Any, ...], pointers: list[Any]) -> None:
        self.run(tensors_in(arguments))


class DirectLauncher(OrdinaryLauncher):
    """Skips Triton's binding and specialisation of arguments, which cost more host time than the launch.

    That is safe because a launcher is only reused for calls with one fingerprint, which fixes all
    that Triton specialises on for NVIDIA GPUs: dtypes, pointer alignment and the value of every other argument.
    """

    def __init__(self, plan: Plan, tensors: Sequence[Tensor], gpu: Gpu, device: torch.device) -> None:
        super().__init__(plan, tensors, gpu, device)
        self.index = device.index
        self.may_be_elsewhere = torch.cuda.device_count() > 1
        self.current_stream = triton.runtime.driver.active.get_current_stream
        stream = _Slot(len(tensors) + len(self.scratch))
        gather = ArgumentGather(stream.index + 1)
        self.kernels = self.load(tensors)
        self.steps = []
        for kernel, (_, grid, arguments, _) in zip(self.kernels, self.launches, strict=True):
            start, template = _entry_point(kernel, (*grid, 1, 1)[:3], stream, arguments)
            self.steps.append((start, gather.picker(template)))
        self.tail, self.nested = gather.tail, gather.nested

    def __call__(self, arguments: tuple[Any, ...], pointers: list[Any]) -> None:
        if self.may_be_elsewhere and torch._C._cuda_getDevice() != self.index:
            with torch.cuda.device(self.index):
                return self(arguments, pointers)
        if self.needs_context:
            _make_context_current()
        if self.scratch:
            scratch = self.allocate_scratch()
            pointers += [buffer.data_ptr() for buffer in scratch]
        for start, values in _filled_steps(self, self.current_stream(self.index), *pointers):
            start(*values)


# A model's steps pass the same addresses again and again: its weights stay, and the allocator reuses its blocks.
@lru_cache(maxsize=4096)
def _filled_steps(launcher: DirectLauncher, stream: int, *pointers: int) -> list[tuple[Any, tuple[Any, ...]]]:
    """Each launch's function with its arguments, which are numbers and constants and so keep no tensor alive."""
    values = [*pointers, stream, *launcher.tail]
    for place, pick in launcher.nested:
        values[place] = pick(values)
    return [(start, pick(values)) for start, pick in launcher.steps]


def _entry_point(kernel: Any, grid: tuple[int, ...], stream: _Slot, arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    """The function that launches a compiled kernel, and all of its arguments."""
    launcher = kernel.run
    where, metadata = (*grid, stream, kernel.function), (kernel.packed_metadata, None, None, None)
    if launcher.global_scratch_size or launcher.profile_scratch_size:
        return launcher, (*where, *metadata, *arguments)
    # Past this point the launcher's Python half would only allocate that scratch.
    modes, no_scratch = (launcher.launch_cooperative_grid, launcher.launch_pdl), (None, None)
    if triton.__version__.startswith("3.6."):
        return launcher.launch, (*where, *modes, *no_scratch, *metadata, *arguments)
    types = launcher.arg_annotations, launcher.kernel_signature
    return launcher.launch, (*where, *modes, *metadata, *no_scratch, *types, arguments)


class ArgumentGather:
    """Builds argument tuples with `itemgetter`, so that no Python loop runs per argument.

    It picks from one flat list: the buffers' addresses, the stream, then `tail`. That holds the constants, and a
    place for each descriptor or inner tuple with an address, which `nested` says how to fill, innermost first.
    """

    def __init__(self, buffer_count: int) -> None:
        self.buffer_count = buffer_count
        self.tail: list[Any] = []
        self.nested: list[tuple[int, Picker]] = []

    def picker(self, template: tuple[Any, ...]) -> Picker:
        places = [self._place(item) for item in template]
        return itemgetter(*places) if len(places) > 1 else lambda values: (values[places[0]],)

    def _place(self, value: Any) -> int:
        if isinstance(value, _Slot) and not value.describe:
            return value.index
        place = self.buffer_count + len(self.tail)
        self.tail.append(value)
        if isinstance(value, _Slot) and (describe := value.describe):
            self.nested.append((place, lambda values: describe(_Address(values[value.index], value.dtype))))
        elif _holds_slot(value):
            self.nested.append((place, self.picker(value)))
        return place


def _arguments(launch: Launch, gpu: Gpu) -> tuple[Any, ...]:
    named = {"OVERLAP": gpu.overlaps_launches, **launch.arguments}
    for name, value in named.items():
        check_nesting(name, value)
    return tuple(named[name] for name in launch.kernel.arg_names)


def _options(launch: Launch, gpu: Gpu) -> dict[str, Any]:
    options = {"num_warps": launch.num_warps, "num_stages": launch.num_stages, "enable_fp_fusion": True}
    if gpu.overlaps_launches and "OVERLAP" in launch.kernel.arg_names:
        options["launch_pdl"] = True
    # The compiler may fuse a multiply and an add in one copy of a loop and not in another.
    return options | launch.options | ({"enable_fp_fusion": False} if current_mode().batch_invariant else {})


def make_launcher(plan: Plan, tensors: Sequence[Tensor], gpu: Gpu, device: torch.device) -> Callable[..., None]:
    if triton.knobs.runtime.interpret:
        return OrdinaryLauncher(plan, tensors, gpu, device)
    # Triton's AMD backend also specialises on the size of a tensor's storage, which the fingerprint leaves out.
    if device.type == "cuda" and gpu.capability and triton.__version__.startswith(DIRECT_LAUNCH_RELEASES):
        # A bound method is quicker to call than the object.
        return DirectLauncher(plan, tensors, gpu, device).__call__
    launcher = OrdinaryLauncher(plan, tensors, gpu, device)
    launcher.load(tensors)
    return run_nothing if device.type == "meta" else launcher
