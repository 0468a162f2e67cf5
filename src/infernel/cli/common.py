"""What the commands share."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, NoReturn, TypeVar

import torch
import typer
from rich.console import Console
from rich.progress import track

from infernel import use_backend

T = TypeVar("T")
Families = Annotated[list[str] | None, typer.Argument(help="Op families. All by default.", metavar="[FAMILY]...")]


def say(message: str) -> None:
    typer.echo(f"infernel: {' '.join(message.splitlines())}", err=True)


def fail(message: str, status: int = 1) -> NoReturn:
    say(message)
    raise typer.Exit(status)


def choose_families(chosen: list[str] | None, known: Iterable[str]) -> list[str]:
    names = list(dict.fromkeys(known))
    for family in chosen or []:
        if family not in names:
            fail(f"there is no family {family!r}; choose from {', '.join(names)}")
    return chosen or names


def with_progress(items: Sequence[T], description: str) -> Iterable[T]:
    console = Console(stderr=True)
    # The bar is redrawn between items only: a thread that drew it would disturb timings and graph capture.
    return track(
        items, description, auto_refresh=False, console=console, transient=True, disable=not console.is_terminal
    )


@contextmanager
def this_machine() -> Iterator[torch.device]:
    """The device to run on. With `TRITON_INTERPRET=1` that is the CPU, with the kernels interpreted."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        yield torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return
    from infernel.testing.interpreter import repair_interpreter

    repair_interpreter()
    with use_backend("triton"):
        yield torch.device("cpu")
