"""The process-wide modes. They act when a call is prepared, so a prepared call never asks for them."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, fields, replace


@dataclass(frozen=True)
class Mode:
    """`INFERNEL_<FIELD>=1` turns a field on."""

    check: bool = False
    strict: bool = False
    batch_invariant: bool = False
    log: bool = False


def _from_environment() -> Mode:
    switches = {}
    for field in fields(Mode):
        variable = f"INFERNEL_{field.name.upper()}"
        if (value := os.environ.get(variable) or "0") not in ("0", "1"):
            raise ValueError(f"{variable} must be 0 or 1, got {value!r}")
        switches[field.name] = value == "1"
    return Mode(**switches)


_mode = _from_environment()
on_change: list[Callable[[], None]] = []


def current_mode() -> Mode:
    return _mode


def set_mode(
    *, check: bool | None = None, strict: bool | None = None, batch_invariant: bool | None = None
) -> AbstractContextManager[object]:
    """Turns modes on or off for the whole process: from now on, or until the end of a `with` block.

    Call it while no other thread runs an op. A captured graph keeps the modes of its capture. Each mode starts off,
    unless `INFERNEL_` and its name in capitals is 1 in the environment. docs/guarantees.md has the details.

    Args:
        check: Ops also check their indices and lengths, and raise `ValueError` before they launch.
        strict: A call that would compile a kernel raises `RuntimeError` instead. See `warm_up`.
        batch_invariant: The kernels give a request the same bits in any batch, however its prefill is cut.
    """
    switches = {"check": check, "strict": strict, "batch_invariant": batch_invariant}
    undo = ExitStack()
    undo.callback(_change, _mode)
    _change(replace(_mode, **{name: bool(value) for name, value in switches.items() if value is not None}))
    return undo


def _change(mode: Mode) -> None:
    global _mode
    if mode != _mode:
        _mode = mode
        forget_calls()


def forget_calls() -> None:
    """Every op will check and plan its next call anew. Compiled kernels stay."""
    for forget in on_change:
        forget()
