"""`infernel bench`."""

import json
import os
import re
from contextlib import closing
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.table import Table

from infernel.cli.common import Families, choose_families, fail, say, this_machine, with_progress
from infernel.testing.jobs import FAMILIES, list_jobs, run_job
from infernel.testing.results import Row, describe_run
from infernel.testing.timing import measure_ceilings
from infernel.testing.worker import Worker


def bench(
    families: Families = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", help="Also write the results here.", metavar="FILE")
    ] = None,
    case: Annotated[str, typer.Option(help='Only the rows whose "op: case" has this in it.', metavar="REGEX")] = "",
) -> None:
    """Time every op beside PyTorch, the peers that are installed, and the hardware's floor."""
    chosen = choose_families(families, FAMILIES)
    if json_file and (json_file.is_dir() or not os.access(json_file.parent, os.W_OK)):
        fail(f"cannot write {json_file}")
    try:
        pattern = re.compile(case)
    except re.error as error:
        fail(f"--case is not a regular expression: {error}", status=2)
    with this_machine() as device, closing(Worker()) as worker:
        jobs = [job for job in list_jobs(device) if job.family in chosen and pattern.search(job.name)]
        if not jobs:
            fail(f"--case {case!r} matches no row")
        ceilings = measure_ceilings(device)
        torch.cuda.empty_cache()
        fitting = with_progress([job for job in jobs if job.fits], "Timing")
        rows = [run_job(job, device, ceilings, worker if device.type == "cuda" else None) for job in fitting]
        results = describe_run(device, ceilings, rows)
    if json_file:
        json_file.write_text(json.dumps(results, indent=1) + "\n")
    _print([row for row in rows if row.us], f"{results['backend']}, microseconds a call")
    if len(rows) < len(jobs):
        typer.echo(f"{len(jobs) - len(rows)} cases are too large for this device and were not run.")
    if absent := sum(bool(row.absent_peers) for row in rows):
        typer.echo(f"{absent} cases have a peer that is not installed.")
    for row in rows:
        for name, reason in row.failed_peers.items():
            typer.echo(f"{name} failed on {row.op}, {row.case}: {reason}", err=True)
        if row.error:
            say(f"{row.op}, {row.case}: {row.error}")
    if any(row.error for row in rows):
        raise typer.Exit(1)


def _print(rows: list[Row], title: str) -> None:
    caption = "* plain PyTorch or a chain of calls" if any(row.stand_in for row in rows) else None
    table = Table("Op and case", title=title, caption=caption)
    for heading in "Ours", "Floor", "PyTorch", "Fastest peer", "Peer / ours":
        table.add_column(heading, justify="right")
    for row in rows:
        times = ["" if us is None else f"{us:.1f}" for us in (row.us, row.floor_us, row.torch_us)]
        name = f"{row.peer}{'*' * row.stand_in}"
        peer = [f"{name} {row.peer_us:.1f}", f"{row.peer_us / row.us:.2f}"] if row.peer_us else []
        table.add_row(f"{row.op}: {row.case}", *times, *peer)
    Console().print(table)
