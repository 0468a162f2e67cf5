"""`infernel bench`."""

import json
import os
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.table import Table

from infernel.cli.common import Families, choose_families, fail, this_machine, with_progress
from infernel.cli.peer_step import ATTENTIONS, peer_step
from infernel.models import random_llama
from infernel.models.quantize import QUANTIZERS
from infernel.runtime.mode import set_mode
from infernel.testing.benchmark import Row, describe_run, fits_a_cpu, run_benchmark
from infernel.testing.catalogue import CATALOGUE
from infernel.testing.timing import Ceilings, Graph, Work, measure_ceilings, time_graphs, time_replays

MODEL_FAMILY = "model"
MODEL_CONTEXT = 1024
MODEL_BATCHES = (1, 32)
MODEL_VARIANTS = ("bf16", "bf16, batch-invariant", "fp8", "int4")


def bench(
    families: Families = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", help="Also write the results here.", metavar="FILE")
    ] = None,
) -> None:
    """Time every op beside PyTorch, the peers that are installed, and the hardware's floor."""
    chosen = choose_families(families, [*(entry.family for entry in CATALOGUE), MODEL_FAMILY])
    if json_file and (json_file.is_dir() or not os.access(json_file.parent, os.W_OK)):
        fail(f"cannot write {json_file}")
    with this_machine() as device:
        jobs, too_large = _jobs(chosen, device)
        ceilings = measure_ceilings(device)
        rows = [job(device, ceilings) for job in with_progress(jobs, "Timing")]
        results = describe_run(device, ceilings, rows)
    _print(rows, f"{results['backend']}, microseconds a call")
    if too_large:
        typer.echo(f"{too_large} cases are too large for this device and were not run.")
    for row in rows:
        for name, reason in row.failed_peers.items():
            typer.echo(f"{name} failed on {row.op}, {row.case}: {reason}", err=True)
    if json_file:
        json_file.write_text(json.dumps(results, indent=1) + "\n")


def _jobs(families: list[str], device: torch.device) -> tuple[list[Callable[[torch.device, Ceilings], Row]], int]:
    """The cases that fit the device, and how many do not."""
    on_gpu = device.type == "cuda"
    cases = [
        (partial(run_benchmark, entry, benchmark), on_gpu or fits_a_cpu(benchmark))
        for entry in CATALOGUE
        if entry.family in families
        for benchmark in entry.benchmarks
    ]
    if MODEL_FAMILY in families:
        memory = torch.cuda.mem_get_info(device)[0] if on_gpu else 0
        for variant, batch in product(MODEL_VARIANTS, MODEL_BATCHES):
            fits = 1.2 * random_llama.step_bytes(batch, MODEL_CONTEXT) < memory
            cases.append((partial(_decode_step, variant, batch), fits))
    return [job for job, fits in cases if fits], sum(not fits for _, fits in cases)


def _decode_step(variant: str, batch: int, device: torch.device, ceilings: Ceilings) -> Row:
    quantize = variant if variant in QUANTIZERS else None
    with set_mode(batch_invariant=variant.endswith("invariant")):
        loop = random_llama.loop_at(random_llama.random_decoder(device, quantize), batch, MODEL_CONTEXT)
        loop.step()
    floor = ceilings.floor_us(random_llama.step_bytes(batch, MODEL_CONTEXT, quantize), 2 * batch * random_llama.WEIGHTS)
    case = f"Llama 3.1 8B shape, random weights, {variant}, {batch} x {MODEL_CONTEXT}"
    row = Row(MODEL_FAMILY, "decode step", case, time_replays([loop.step])[0], floor)
    del loop  # The peers' step has weights of its own.
    if variant == "bf16":
        row.peers = row.try_peers(
            {name: partial(_time_peer_step, kind, batch, device) for name, kind in ATTENTIONS.items()}
        )
    return row


def _time_peer_step(attention: Callable[..., Work], batch: int, device: torch.device) -> float:
    return time_graphs([Graph([peer_step(attention, batch, MODEL_CONTEXT, device)], least=1)])[0]


def _print(rows: list[Row], title: str) -> None:
    table = Table("Op and case", title=title)
    for heading in "Ours", "Floor", "PyTorch", "Fastest peer", "Peer / ours":
        table.add_column(heading, justify="right")
    for row in rows:
        times = ["" if us is None else f"{us:.1f}" for us in (row.us, row.floor_us, row.torch_us)]
        peer = [f"{row.peer} {row.peer_us:.1f}", f"{row.peer_us / row.us:.2f}"] if row.peer_us else []
        table.add_row(f"{row.op}: {row.case}", *times, *peer)
    Console().print(table)
