"""Takes compiling out of Triton's hands, so that it can be refused or shared out among threads."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from threading import Lock
from typing import Any, NoReturn

import torch
import triton
from triton.runtime._async_compile import active_mode

from infernel.runtime.log import log

_loading: dict[str, Any] = {}


@dataclass(frozen=True)
class Missing:
    """A kernel that is not in memory. Triton's cache hears of it only once it has compiled."""

    name: str
    key: Hashable
    """Two GPUs of one kind have a key each, since a kernel is loaded onto just one."""
    compile: Callable[[], Any]
    store: Callable[[Any], None]


class _Miss(Exception):
    """Its class stands in for Triton's `AsyncCompileMode`, which is handed every kernel that the cache lacks."""

    @classmethod
    def submit(cls, key: str, compile: Callable[[], Any], store: Callable[[Any], None], *_: Any) -> NoReturn:
        raise cls(key, compile, store)


def find_kernel(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any | Missing:
    """What Triton would launch for these arguments on the current device."""
    token = active_mode.set(_Miss)
    try:
        return function.run(*arguments, grid=(1,), warmup=True, **options)
    except _Miss as miss:
        key, compile, store = miss.args
        return Missing(function.__name__, (triton.runtime.driver.active.get_current_device(), key), compile, store)
    finally:
        active_mode.reset(token)


def build(missing: Missing) -> Any:
    start = time.perf_counter()
    kernel = missing.compile()
    log(f"compiled {missing.name}, or read it from Triton's cache on disk, in {time.perf_counter() - start:.2f} s")
    missing.store(kernel)
    return kernel


def load_kernel(kernel: Any, device: torch.device) -> None:
    """Puts it onto its GPU. Half way through that, another thread would take it for loaded and launch no function."""
    if device.type == "cuda":
        with _loading.setdefault(kernel.hash, Lock()), torch.cuda.device(device):
            _ = kernel.run
            if kernel.function is None:  # An earlier load failed, as when memory is short, and Triton tries only once.
                kernel._init_handles()
