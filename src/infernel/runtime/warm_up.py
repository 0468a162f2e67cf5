"""Compiles kernels ahead of their first launch, many at a time."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any

import torch

from infernel.runtime.backend import Runner, TritonBackend, forced_backend, run_nothing, use_backend
from infernel.runtime.call import Call, tensors_in

# Triton's front end holds the GIL, so more threads would mostly wait for it.
MAX_THREADS = 16


def warm_up(work: Callable[[], object]) -> int:
    """Calls `work`, and compiles and loads in parallel the kernels of the ops that it calls. Those ops do not run.

    Their results hold garbage, while PyTorch's own ops run as usual. A terminal shows a progress bar. Returns the
    number of kernels that were not in memory, which is 0 on a CPU. docs/guarantees.md says which calls to make.

    Args:
        work: Makes calls like those to come, with the same dtypes, strides and options, in the same modes.
    """
    if not callable(work):
        raise TypeError(f"work must be a function, got {type(work).__name__}")
    rehearsal = _Rehearsal()
    if not find_spec("triton"):
        with use_backend(rehearsal):
            work()
        return 0
    from rich.console import Console
    from rich.progress import track

    from infernel.runtime.compiling import compile_with, load_kernel

    pool, console = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)), Console(stderr=True)
    try:
        with use_backend(rehearsal):
            compile_with(pool, work)
        pending = rehearsal.pending.items()
        shown = track(pending, "Compiling", console=console, transient=True, disable=not console.is_terminal)
        # Triton 3.6 runs a C compiler as it loads a kernel, so that is shared out too.
        for loading in [pool.submit(load_kernel, future.result(), device) for future, device in shown]:
            loading.result()
    finally:
        pool.shutdown(cancel_futures=True)
    return len(pending)


def is_warming_up() -> bool:
    """For work that no backend runs, and that must be left out like the rest."""
    return isinstance(forced_backend.get(), _Rehearsal)


class _Rehearsal(TritonBackend):
    """A `TritonBackend`, so that a `Communicator` chooses its kernels. Unlike one, it equals only itself."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self) -> None:
        self.usual = forced_backend.get()
        self.pending: dict[Any, torch.device] = {}

    def prepare(self, call: Call) -> Runner:
        device = call.device()
        backend = self.usual or (TritonBackend() if device.type == "cuda" else None)
        if not isinstance(backend, TritonBackend):
            return run_nothing
        import triton

        from infernel.runtime.launcher import OrdinaryLauncher

        gpu, tensors = backend.gpu_for(device), tensors_in(vars(call).values())
        kernels = OrdinaryLauncher(call.plan(gpu), tensors, gpu, device).run(tensors, compile_only=True)
        self.pending |= {kernel: device for kernel in kernels if isinstance(kernel, triton.FutureKernel)}
        return run_nothing
