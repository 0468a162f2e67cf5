"""Compiles kernels for GPUs that are not present. It needs a process without `TRITON_INTERPRET`."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from infernel.runtime.backend import NOT_RUN, DryRun, Prepared, kernel_target, planning_for, use_backend
from infernel.runtime.call import Call, tensors_in
from infernel.runtime.launcher import Launcher
from infernel.runtime.target import Target, target_for
from infernel.runtime.template import Template

TARGETS = {
    target.arch: target
    for target in (
        target_for("sm_80", 108, 163 * 1024),
        target_for("sm_89", 128, 99 * 1024),
        target_for("sm_90", 132, 227 * 1024),
        target_for("sm_100", 148, 227 * 1024),
        target_for("sm_120", 170, 99 * 1024),
        target_for("gfx942", 304, 64 * 1024),
    )
}


@dataclass(frozen=True)
class _StubDriver:
    target: Target

    def get_current_target(self) -> GPUTarget:
        if self.target.vendor == "amd":
            return GPUTarget("hip", self.target.arch, self.target.warp_size)
        return GPUTarget("cuda", int(self.target.arch.removeprefix("sm_")), self.target.warp_size)

    def get_current_device(self) -> str:
        # Triton keeps a target and a kernel cache for each device.
        return self.target.arch

    def get_current_stream(self, device: str) -> None:
        return None


class _CompileOnly(DryRun):
    def __init__(self) -> None:
        super().__init__()
        self.kernels: list[Any] = []

    def prepare(self, call: Call) -> Prepared:
        target = kernel_target(call.device())
        assert target
        self.kernels += Launcher(Template(call, target), call.device()).compile(tensors_in(vars(call).values()))
        return NOT_RUN


@contextmanager
def pretending(target: Target) -> Iterator[None]:
    """Inside it, ops on `meta` tensors are compiled for `target`, with the overrides in force."""
    driver = triton.runtime.driver
    before = driver._active
    driver.set_active(_StubDriver(target))
    try:
        with use_backend(planning_for(target)):
            yield
    finally:
        driver.set_active(before)


def compile_for(target: Target, work: Callable[[], object]) -> list[Any]:
    """The kernels that the ops called by `work` would launch on `target`. Their tensors may be on `meta`."""
    with pretending(target), use_backend(backend := _CompileOnly()):
        work()
    return backend.kernels


def resource_usage(kernel: Any) -> dict[str, int]:
    """`REG` (registers a thread), `STACK` (spilled bytes) and the like, for an NVIDIA kernel."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return {name: int(value) for name, value in re.findall(r"(\w+):(\d+)", report)}
