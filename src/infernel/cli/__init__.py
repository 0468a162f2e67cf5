"""The `infernel` command."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import typer
from typer.core import TyperGroup

from infernel import CommunicationError
from infernel.cli.bench import bench
from infernel.cli.check import check
from infernel.cli.common import fail
from infernel.cli.generate import generate
from infernel.models import ModelError


@contextmanager
def _errors_as_one_line() -> Iterator[None]:
    """For what a user can cause or cure. A bug keeps its traceback."""
    try:
        yield
    except KeyboardInterrupt:
        fail("interrupted", status=130)
    except BrokenPipeError:  # The reader has had enough, and Typer ends quietly.
        raise
    except (ModelError, CommunicationError, OSError) as error:
        fail(str(error))
    except torch.OutOfMemoryError as error:
        fail(". ".join(str(error).split(". ")[:3]))
    except Exception as error:
        # Typer does not export the class of its usage errors, whose home differs between its releases.
        if not hasattr(error, "format_message"):
            raise
        fail(f"{error.format_message()} (see --help)", status=2)


class _Commands(TyperGroup):
    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        with _errors_as_one_line():
            return super().parse_args(context, arguments or ["--help"])

    def invoke(self, context: Any) -> Any:
        with _errors_as_one_line():
            return super().invoke(context)


app = typer.Typer(
    cls=_Commands,
    help="LLM inference kernels in Triton and PyTorch.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in generate, check, bench:
    app.command()(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model may write characters that the terminal's encoding lacks.
    app(prog_name="infernel")
