"""Compiles kernels for GPUs that are not present. It needs a process without `TRITON_INTERPRET`."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from infernel.runtime.backend import Runner, TritonBackend, run_nothing, use_backend
from infernel.runtime.call import Call, tensors_in
from infernel.runtime.gpu import Gpu
from infernel.runtime.launcher import OrdinaryLauncher

TARGETS = {
    gpu.arch: gpu
    for gpu in (
        Gpu("sm_80", 108, 163 * 1024),
        Gpu("sm_89", 128, 99 * 1024),
        Gpu("sm_90", 132, 227 * 1024),
        Gpu("sm_100", 148, 227 * 1024),
        Gpu("sm_120", 170, 99 * 1024),
        Gpu("gfx942", 304, 64 * 1024),
    )
}


@dataclass(frozen=True)
class _StubDriver:
    gpu: Gpu

    def get_current_target(self) -> GPUTarget:
        return (
            GPUTarget("cuda", self.gpu.capability, 32) if self.gpu.capability else GPUTarget("hip", self.gpu.arch, 64)
        )

    def get_current_device(self) -> str:
        # Triton keeps a target and a kernel cache for each device.
        return self.gpu.arch

    def get_current_stream(self, device: str) -> None:
        return None


@dataclass(eq=False)
class _CompileOnly:
    gpu: Gpu
    kernels: list[Any] = field(default_factory=list)

    def prepare(self, call: Call) -> Runner:
        tensors = tensors_in(vars(call).values())
        launcher = OrdinaryLauncher(call.plan(self.gpu), tensors, self.gpu, call.device())
        self.kernels += launcher.compile(tensors)
        return run_nothing


@contextmanager
def pretending(gpu: Gpu) -> Iterator[None]:
    """Inside it, ops on `meta` tensors are compiled for `gpu`."""
    driver = triton.runtime.driver
    before = driver._active
    driver.set_active(_StubDriver(gpu))
    try:
        with use_backend(TritonBackend(gpu)):
            yield
    finally:
        driver.set_active(before)


def compile_for(gpu: Gpu, work: Callable[[], object]) -> list[Any]:
    """The kernels that the ops called by `work` would launch on `gpu`. Their tensors may be on `meta`."""
    with pretending(gpu), use_backend(backend := _CompileOnly(gpu)):
        work()
    return backend.kernels


def resource_usage(kernel: Any) -> dict[str, int]:
    """`REG` (registers a thread), `STACK` (spilled bytes) and the like, for an NVIDIA kernel."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return {name: int(value) for name, value in re.findall(r"(\w+):(\d+)", report)}
