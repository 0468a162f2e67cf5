"""Times each benchmark that an earlier release also has, with both releases in one process and on the same inputs.

mkdir -p /tmp/release && git archive 456875d src/infernel | tar -x -C /tmp/release
python benchmarks/beside_release.py /tmp/release/src/infernel results.json [--case REGEX]

A ratio above 1 means that today's code is slower. A row's noise is the range of its ratio over the rounds, each of
which captures both sides anew.
"""

import argparse
import json
import re
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from infernel.models.quantize import QUANTIZERS
from infernel.testing import model_step, timing
from infernel.testing.catalogue import CATALOGUE
from infernel.testing.entry import Benchmark
from infernel.testing.inputs import Inputs
from infernel.testing.results import describe_machine

ALIAS, ROUNDS = "infernel_released", 3
# A call with more takes so long that a graph's own launch is lost in it.
LONG_BYTES, LONG_FLOPS = 2e8, 5e10
DEVICE = torch.device("cuda")
Rounds = list[list[float]]
"""Today's microseconds and the release's, in each round."""


def install_copy(package: Path, folder: Path) -> None:
    """Under another name, since one process cannot register the ops twice."""
    for source in package.rglob("*.py"):
        (target := folder / ALIAS / source.relative_to(package)).parent.mkdir(parents=True, exist_ok=True)
        target.write_text(source.read_text().replace("infernel", ALIAS))
    sys.path.append(str(folder))


def time_op(functions: list[Callable[..., Any]], benchmark: Benchmark) -> Rounds:
    if eager := benchmark.eager:
        arguments = benchmark.make(Inputs(DEVICE, benchmark.dtype))
        runs = [[partial(side, **eager.cut(arguments, count)) for count in eager.timed] for side in functions]
        times = [[timing.time_on_host(run, DEVICE) for run in runs] for _ in range(ROUNDS * timing.REPLAYS)]
        return [[*map(statistics.median, zip(*times[start::ROUNDS], strict=True))] for start in range(ROUNDS)]
    seeds = range(timing.copies_for(benchmark.bytes))
    inputs = [benchmark.make(Inputs(DEVICE, benchmark.dtype, seed)) for seed in seeds]
    sides = [[partial(side, **arguments) for arguments in inputs] for side in functions]
    least = 2 if benchmark.bytes > LONG_BYTES or benchmark.flops > LONG_FLOPS else timing.CALLS_PER_GRAPH
    return [timing.time_graphs([timing.Graph(side, least) for side in sides]) for _ in range(ROUNDS)]


def time_step(variant: str, batch: int) -> Rounds:
    """Each side has weights of its own."""
    steps = []
    for package in "infernel", ALIAS:
        llama = import_module(f"{package}.models.random_llama")
        with import_module(package).set_mode(batch_invariant=variant.endswith("invariant")):
            decoder = llama.random_decoder(DEVICE, variant if variant in QUANTIZERS else None)
            steps.append(llama.loop_at(decoder, batch, model_step.CONTEXT).step)
            steps[-1]()
    return [timing.time_replays(steps) for _ in range(ROUNDS)]


def shared_cases() -> Iterator[tuple[str, str, Callable[[], Rounds]]]:
    """Of the host's rows, the repeated calls."""
    released = {entry.name: entry for entry in import_module(f"{ALIAS}.testing.catalogue").CATALOGUE}
    for entry in (entry for entry in CATALOGUE if entry.name in released):
        cases = {"host: repeated call", *(item.case for item in released[entry.name].benchmarks)}
        for item in (item for item in entry.benchmarks if item.case in cases):
            yield entry.name, item.case, partial(time_op, [entry.function, released[entry.name].function], item)
    for case, (variant, batch) in model_step.CASES.items():
        yield "decode step", case, partial(time_step, variant, batch)


def row_of(op: str, case: str, rounds: Rounds) -> dict[str, Any]:
    us, released_us = (round(statistics.median(side), 3) for side in zip(*rounds, strict=True))
    ratios = sorted(round(today / released, 4) for today, released in rounds)
    return {"op": op, "case": case, "us": us, "released_us": released_us, "ratios": ratios}


def main(arguments: argparse.Namespace) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        install_copy(arguments.package, Path(folder))
        for op, case, measure in shared_cases():
            if re.search(arguments.case, f"{op}: {case}"):
                rows.append(row_of(op, case, measure()))
                print(*rows[-1].values(), sep="  ", flush=True)
                torch.cuda.empty_cache()
    lines = ",\n".join(map(json.dumps, rows))
    arguments.results.write_text(f'{{"machine": {json.dumps(describe_machine(DEVICE))}, "rows": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("package", type=Path, help="the release's src/infernel")
    parser.add_argument("results", type=Path)
    parser.add_argument("--case", default="", metavar="REGEX", help='only the rows whose "op: case" has this in it')
    given = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU.")
    main(given)
