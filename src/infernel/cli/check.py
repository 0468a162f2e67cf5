"""`infernel check`."""

from collections import defaultdict

import typer
from rich.console import Console
from rich.table import Table

from infernel.cli.common import Families, choose_families, this_machine, with_progress
from infernel.runtime.backend import backend_for, describe_backend
from infernel.testing.catalogue import CATALOGUE
from infernel.testing.compare import check_sample


def check(families: Families = None) -> None:
    """Run every op on this machine against its float64 reference."""
    chosen = choose_families(families, (entry.family for entry in CATALOGUE))
    entries = [entry for entry in CATALOGUE if entry.family in chosen]
    cases = [(entry, sample, dtype) for entry in entries for sample in entry.samples for dtype in sample.dtypes]
    errors, failures = defaultdict(list), []
    with this_machine() as device:
        title = describe_backend(device)
        for entry, sample, dtype in with_progress(cases, "Checking"):
            try:
                error, where = check_sample(entry, sample, dtype, device, backend_for(device))
                problem = f"{where} is off by {error:.3g} times its tolerance"
            except Exception as crash:  # One op that does not compile here must not hide how the others do.
                error, problem = float("inf"), repr(crash)
            errors[entry.name].append(error)
            if error > 1:
                failures.append(f"{entry.name}, {sample.name}, {dtype}: {problem}")
    table = Table("Family", "Op", "Passed", "Error / tolerance", "Result", title=title)
    for entry in entries:
        found = errors[entry.name]
        passed = sum(error <= 1 for error in found)
        verdict = "[green]ok" if passed == len(found) else "[red]FAILED"
        table.add_row(entry.family, entry.name, f"{passed} of {len(found)}", f"{max(found):.2f}", verdict)
    Console().print(table)
    for failure in failures:
        typer.echo(failure, err=True)
    raise typer.Exit(1 if failures else 0)
