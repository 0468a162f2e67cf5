"""Times other variants and configs on the catalogue's benchmarks, to fit a row of a `tuning.py` to a GPU.

python benchmarks/sweep.py my_sweeps.py results.json

The first file lists `SWEEPS`, such as
`[Sweep("rms_norm", "8192 x", [{"elements_per_warp": 256}, {"elements_per_warp": 1024}])]`.
"""

import json
import os
import re
import runpy
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from infernel.runtime.backend import override
from infernel.runtime.mode import set_mode
from infernel.runtime.target import Target, describe_gpu
from infernel.testing.catalogue import find_entry
from infernel.testing.cross_compile import compile_for
from infernel.testing.entry import Benchmark, Entry
from infernel.testing.inputs import Inputs
from infernel.testing.timing import copies_for, time_on_device

Setting = dict[str, Any]


@dataclass(frozen=True)
class Sweep:
    op: str
    cases: str
    """A regular expression, searched for in the benchmarks' cases."""
    settings: Sequence[Setting]
    """Each has fields of the config, and perhaps a `variant`. The op's own choice is timed first."""
    step: str | None = None
    """The op that the settings are for, if it is a step of `op`."""

    def benchmarks(self) -> list[tuple[Entry, Benchmark]]:
        entry = find_entry(self.op)
        return [(entry, item) for item in entry.benchmarks if re.search(self.cases, item.case) and not item.eager]

    def applied(self, setting: Setting) -> AbstractContextManager[None]:
        config = dict(setting)
        return override(self.step or self.op, config.pop("variant", None), **config)


def compile_setting(sweep: Sweep, setting: Setting, gpu: Target) -> None:
    """Into Triton's disk cache. It needs no GPU."""
    for entry, benchmark in sweep.benchmarks():
        with sweep.applied(setting), set_mode(batch_invariant=benchmark.batch_invariant):
            compile_for(
                gpu, partial(benchmark.function or entry.function, **benchmark.make(Inputs("meta", benchmark.dtype)))
            )


def time_sweep(sweep: Sweep, device: torch.device) -> dict[str, list[float | str]]:
    """For each case, the microseconds of each setting, or why it failed."""
    times: dict[str, list[float | str]] = {}
    for entry, benchmark in sweep.benchmarks():
        inputs = [benchmark.make(Inputs(device, benchmark.dtype, seed)) for seed in range(copies_for(benchmark.bytes))]
        calls = [partial(benchmark.function or entry.function, **item) for item in inputs]
        row = times[f"{entry.name}: {benchmark.case}"] = []
        for setting in [{}, *sweep.settings]:
            try:
                with sweep.applied(setting), set_mode(batch_invariant=benchmark.batch_invariant):
                    row.append(round(time_on_device(calls, device), 2))
            except Exception as error:  # Such as too much shared memory.
                row.append(repr(error)[:200])
    return times


def _load(path: str) -> list[Sweep]:
    return runpy.run_path(path, {"Sweep": Sweep})["SWEEPS"]


def _compile_share(path: str, gpu: Target, shares: int, share: int) -> None:
    jobs = [(sweep, setting) for sweep in _load(path) for setting in [{}, *sweep.settings]]
    for sweep, setting in jobs[share::shares]:
        try:
            compile_setting(sweep, setting, gpu)
        except Exception as error:
            print(f"{sweep.op}, {setting}: {error!r:.200}", file=sys.stderr)


def main(path: str, results: Path) -> None:
    device, cores = torch.device("cuda"), os.cpu_count() or 1
    with get_context("spawn").Pool(cores) as pool:
        pool.map(partial(_compile_share, path, describe_gpu(device), cores), range(cores))
    rows = []
    for sweep in _load(path):
        rows.append({"settings": list(map(str, [{}, *sweep.settings])), "us": time_sweep(sweep, device)})
        print(json.dumps(rows[-1]), flush=True)
    results.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 3 or not torch.cuda.is_available():
        sys.exit(f"{__doc__}\nIt needs a GPU.")
    main(sys.argv[1], Path(sys.argv[2]))
