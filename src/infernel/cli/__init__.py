"""The `infernel` command."""

import typer

from infernel.cli.bench import bench
from infernel.cli.check import check
from infernel.cli.generate import generate

app = typer.Typer(
    help="LLM inference kernels in Triton and PyTorch.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in generate, check, bench:
    app.command()(command)


def main() -> None:
    app(prog_name="infernel")
