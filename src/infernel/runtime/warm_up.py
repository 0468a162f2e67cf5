"""Compiles kernels ahead of their first launch, many at a time."""

import gc
import os
import sys
from collections.abc import Callable, Hashable
from concurrent.futures import Executor, Future, ThreadPoolExecutor

from infernel.runtime.backend import NOT_RUN, DryRun, Prepared, kernel_target, use_backend
from infernel.runtime.call import Call, tensors_in

# Triton's front end holds the GIL, so more threads would mostly wait for it.
MAX_THREADS = 16
# There a collection inside `ast.parse` can let another thread parse, which raises SystemError: CPython gh-106905.
HAS_FRAGILE_PARSER = (3, 11) <= sys.version_info < (3, 11, 8)


def warm_up(work: Callable[[], object]) -> int:
    """Calls `work`, and compiles and loads in parallel the kernels of the ops that it calls. Those ops do not run.

    Their results hold garbage, while PyTorch's own ops run as usual. A terminal shows a progress bar. Returns the
    number of kernels that were not in memory, which is 0 on a CPU. docs/guarantees.md says which calls to make.

    Args:
        work: Makes calls like those to come, with the same dtypes, strides and options, in the same modes.
    """
    if not callable(work):
        raise TypeError(f"work must be a function, got {type(work).__name__}")
    from rich.console import Console
    from rich.progress import track

    pool, console = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)), Console(stderr=True)
    if collects_by_hand := HAS_FRAGILE_PARSER and gc.isenabled():
        gc.disable()
    try:
        with use_backend(rehearsal := _Rehearsal(pool)):
            work()
        pending = rehearsal.pending.values()
        for future in track(pending, "Compiling", console=console, transient=True, disable=not console.is_terminal):
            future.result()
            if collects_by_hand:
                gc.collect(1)
    finally:
        pool.shutdown(cancel_futures=True)
        if collects_by_hand:
            gc.enable()
    return len(pending)


class _Rehearsal(DryRun):
    def __init__(self, pool: Executor) -> None:
        super().__init__()
        self.pool = pool
        self.pending: dict[Hashable, Future[None]] = {}

    def prepare(self, call: Call) -> Prepared:
        if not (target := kernel_target(device := call.device())):
            return NOT_RUN
        from infernel.runtime.compiling import Missing, build, load_kernel
        from infernel.runtime.launcher import Launcher
        from infernel.runtime.template import Template

        template = Template(call, target)
        for found in Launcher(template, device).find(tensors_in(vars(call).values())):
            if isinstance(found, Missing) and found.key not in self.pending:
                # Triton 3.6 runs a C compiler as it loads a kernel, so that is shared out too.
                self.pending[found.key] = self.pool.submit(lambda item: load_kernel(build(item), device), found)
        # A call that passes the template's guards needs the same kernels, and so no plan.
        return Prepared(NOT_RUN.run, lambda numbers: None if template.numbers_for(numbers) is None else NOT_RUN.run)
