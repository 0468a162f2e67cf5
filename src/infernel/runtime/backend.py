"""Chooses what runs a call: its Triton kernels or its PyTorch implementation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch

from infernel.runtime.call import OPS, Call, Runner, tensors_in
from infernel.runtime.mode import current_mode
from infernel.runtime.settings import are_plain, plain_settings
from infernel.runtime.target import INTERPRETER, Feature, Override, Target, describe_gpu

Adapter = Callable[[Sequence[int]], Runner | None]


class Prepared(NamedTuple):
    run: Runner
    """For the call, and every one with its fingerprint."""
    adapt: Adapter | None = None
    """Takes the numbers of a fingerprint that differs in nothing else. It gives None unless it serves that call too."""


NOT_RUN = Prepared(lambda *_: None)


class Backend(Protocol):
    def prepare(self, call: Call) -> Prepared:
        """The call has been checked. Nothing may keep its tensors."""


@dataclass(frozen=True)
class TorchBackend:
    precision: torch.dtype = torch.float32

    def prepare(self, call: Call) -> Prepared:
        kind, device_type = type(call), call.device().type

        def run(arguments: tuple[Any, ...], *pointers: int) -> None:
            if are_plain(device_type):
                return kind(*arguments).reference(self.precision)
            with plain_settings(device_type):
                kind(*arguments).reference(self.precision)

        return Prepared(run)


@dataclass(frozen=True)
class TritonBackend:
    target: Target | None = None
    """Plan as if for this GPU, to reach the paths that others take. `meta` tensors are only compiled for."""
    overrides: tuple[Override, ...] = ()

    def prepare(self, call: Call) -> Prepared:
        import triton

        from infernel.runtime.direct_launcher import TRITON_RELEASES, DirectLauncher
        from infernel.runtime.launcher import Launcher
        from infernel.runtime.template import Template

        target, tensors = self.target_for(device := call.device()), tensors_in(vars(call).values())
        launcher = Launcher(template := Template(call, target), device)
        if not triton.knobs.runtime.interpret:
            # Triton's AMD backend also specialises on the size of a tensor's storage, which no guard covers.
            if device.type == "cuda" and target.vendor == "nvidia" and triton.__version__.startswith(TRITON_RELEASES):
                launcher = DirectLauncher(template, device, tensors)
            else:
                launcher.load(tensors)
        return NOT_RUN if device.type == "meta" else Prepared(launcher.runner(template.numbers), launcher.adapt)

    def target_for(self, device: torch.device) -> Target:
        import triton

        from infernel.runtime.ptx_edits import can_edit_ptx

        if triton.knobs.runtime.interpret:
            target = self.target or INTERPRETER
        elif device.type == "cuda" or (device.type == "meta" and self.target):
            target = self.target or describe_gpu(device)
        else:
            raise RuntimeError(f"the Triton kernels need GPU tensors or TRITON_INTERPRET=1, got tensors on {device}")
        if not can_edit_ptx():
            target = replace(target, features=target.features & ~Feature.EDITABLE_PTX)
        is_invariant = target.batch_invariant or current_mode().batch_invariant
        return replace(target, batch_invariant=is_invariant, overrides=target.overrides + self.overrides)


class DryRun:
    """The base of backends that look at calls and run none, in place of the one that was in force."""

    def __init__(self) -> None:
        self.usual: Backend | None = chosen_backend()

    def prepare(self, call: Call) -> Prepared:
        return NOT_RUN


BACKENDS: dict[str, Backend] = {
    "triton": TritonBackend(),
    "torch": TorchBackend(),
    "float64": TorchBackend(torch.float64),
}

forced_backend: ContextVar[Backend | None] = ContextVar("forced_backend", default=None)


def chosen_backend() -> Backend | None:
    """What `use_backend` has put in force, apart from dry runs."""
    forced = forced_backend.get()
    return forced.usual if isinstance(forced, DryRun) else forced


def backend_for(device: torch.device) -> Backend:
    """What runs ops on this device now, or would but for a dry run."""
    return chosen_backend() or BACKENDS["triton" if device.type == "cuda" else "torch"]


def kernel_target(device: torch.device) -> Target | None:
    """What ops on this device are planned for. None if they take the PyTorch path."""
    backend = backend_for(device)
    return backend.target_for(device) if isinstance(backend, TritonBackend) else None


def is_dry_run() -> bool:
    """For work that no backend runs, and that must be left out like the rest."""
    return isinstance(forced_backend.get(), DryRun)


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


def _forced_kernels() -> TritonBackend:
    forced = forced_backend.get()
    return forced if isinstance(forced, TritonBackend) else TritonBackend()


def planning_for(target: Target) -> TritonBackend:
    """The kernels, planned as for that GPU, with the overrides in force."""
    return replace(_forced_kernels(), target=target)


def overriding(op: str, variant: str | None = None, /, **config: Any) -> TritonBackend:
    """The kernels, with a variant of one op forced, or fields of its config, also where it is a step of another.

    It adds to the overrides in force. A call that the variant cannot serve raises `ValueError`.
    """
    if op not in OPS:
        raise ValueError(f"op must be one of {', '.join(sorted(OPS))}, got {op!r}")
    base = _forced_kernels()
    return replace(base, overrides=(*base.overrides, Override(op, variant, tuple(config.items()))))


def override(op: str, variant: str | None = None, /, **config: Any) -> AbstractContextManager[None]:
    """Runs the `with` block on that backend: for tests and sweeps."""
    return use_backend(overriding(op, variant, **config))
