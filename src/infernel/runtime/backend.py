"""Chooses what runs a call: its Triton kernels or its PyTorch implementation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from infernel.runtime.call import Call, tensors_in
from infernel.runtime.gpu import INTERPRETER, Gpu, describe_gpu
from infernel.runtime.settings import are_plain, plain_settings

Runner = Callable[[tuple[Any, ...], list[Any]], None]
"""Takes a call's arguments, and the addresses of the tensors among them."""


def run_nothing(arguments: tuple[Any, ...], pointers: list[Any]) -> None:
    """The runner of a call that is only compiled."""


class Backend(Protocol):
    def prepare(self, call: Call) -> Runner:
        """What runs this checked call and every one that looks like it. It must keep none of the tensors."""


@dataclass(frozen=True)
class TorchBackend:
    precision: torch.dtype = torch.float32

    def prepare(self, call: Call) -> Runner:
        kind, device_type = type(call), call.device().type

        def run(arguments: tuple[Any, ...], pointers: list[Any]) -> None:
            if are_plain(device_type):
                return kind(*arguments).reference(self.precision)
            with plain_settings(device_type):
                kind(*arguments).reference(self.precision)

        return run


@dataclass(frozen=True)
class TritonBackend:
    gpu: Gpu | None = None
    """Plan as if for this GPU, to reach the paths that others take. `meta` tensors are only compiled for."""

    def prepare(self, call: Call) -> Runner:
        from infernel.runtime.launcher import make_launcher

        gpu = self.gpu_for(device := call.device())
        return make_launcher(call.plan(gpu), tensors_in(vars(call).values()), gpu, device)

    def gpu_for(self, device: torch.device) -> Gpu:
        import triton

        if triton.knobs.runtime.interpret:
            return self.gpu or INTERPRETER
        if device.type != "cuda" and not (device.type == "meta" and self.gpu):
            raise RuntimeError(f"the Triton kernels need GPU tensors or TRITON_INTERPRET=1, got tensors on {device}")
        return self.gpu or describe_gpu(device)


BACKENDS: dict[str, Backend] = {
    "triton": TritonBackend(),
    "torch": TorchBackend(),
    "float64": TorchBackend(torch.float64),
}

forced_backend: ContextVar[Backend | None] = ContextVar("forced_backend", default=None)


def backend_for(device: torch.device) -> Backend:
    return forced_backend.get() or BACKENDS["triton" if device.type == "cuda" else "torch"]


def describe_backend(device: torch.device) -> str:
    """In words, what runs ops on this device now."""
    place = torch.cuda.get_device_name(device) if device.type == "cuda" else f"the {device.type.upper()}"
    if not isinstance(backend_for(device), TritonBackend):
        return f"PyTorch on {place}"
    import triton

    return f"Triton {triton.__version__}{' interpreted' if triton.knobs.runtime.interpret else ''} on {place}"


@contextmanager
def use_backend(backend: str | Backend) -> Iterator[None]:
    """Runs the ops called inside the `with` block, on this thread, on one backend whatever their device.

    Without it GPU tensors go to `"triton"` and all others to `"torch"`.

    Args:
        backend: `"triton"` for the kernels (CPU tensors need `TRITON_INTERPRET=1`), `"torch"` for the PyTorch
            implementations, or `"float64"` for those with their arithmetic in double precision.
    """
    if isinstance(backend, str) and backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, got {backend!r}")
    token = forced_backend.set(BACKENDS[backend] if isinstance(backend, str) else backend)
    try:
        yield
    finally:
        forced_backend.reset(token)
