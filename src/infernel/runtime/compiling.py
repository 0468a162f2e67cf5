"""Steers Triton's compiler: onto other threads, or to refuse."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextvars import copy_context
from dataclasses import dataclass
from threading import Lock
from typing import Any, NoReturn, TypeVar

import torch
import triton

T = TypeVar("T")

_loading: dict[str, Any] = {}


def compile_with(executor: Executor, work: Callable[[], T]) -> T:
    """Triton hands `executor` each kernel that `work` asks for and that is not in memory, and gives `work` a future."""

    def run() -> T:
        # Leaving the mode would wait for every future, even after Ctrl-C, so it ends with this context instead.
        triton.AsyncCompileMode(executor).__enter__()
        return work()

    return copy_context().run(run)


@dataclass
class Refusal(Executor):
    kernels: Sequence[str]

    def submit(self, *_: Any, **__: Any) -> NoReturn:
        names = " or ".join(dict.fromkeys(self.kernels))
        raise RuntimeError(f"strict mode: this call would compile {names}; make one like it inside infernel.warm_up")


def load_kernel(kernel: Any, device: torch.device) -> None:
    """Puts it onto its GPU. Half way through that, another thread would take it for loaded and launch no function."""
    if device.type == "cuda":
        with _loading.setdefault(kernel.hash, Lock()), torch.cuda.device(device):
            _ = kernel.run
