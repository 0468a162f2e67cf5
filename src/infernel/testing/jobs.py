"""The rows of `infernel bench`, and running each so that its failure costs no other."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from infernel.testing import model_step
from infernel.testing.benchmark import Trial, fits_a_cpu, run_benchmark
from infernel.testing.catalogue import CATALOGUE, find_entry
from infernel.testing.results import Row
from infernel.testing.timing import Ceilings
from infernel.testing.worker import Announce, Crash, Worker, describe_error

MODEL_FAMILY = "model"
FAMILIES = [*dict.fromkeys(entry.family for entry in CATALOGUE), MODEL_FAMILY]


@dataclass(frozen=True)
class Job:
    family: str
    op: str
    case: str
    fits: bool
    run: Callable[[Trial], None]
    """It must survive pickling."""

    @property
    def name(self) -> str:
        return f"{self.op}: {self.case}"


def list_jobs(device: torch.device) -> list[Job]:
    memory = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
    jobs = [
        Job(entry.family, entry.name, item.case, memory > 0 or fits_a_cpu(item), partial(_run_op, entry.name, index))
        for entry in CATALOGUE
        for index, item in enumerate(entry.benchmarks)
    ]
    for case, (variant, batch) in model_step.CASES.items():
        fits = 1.2 * model_step.step_bytes(batch) < memory
        jobs.append(Job(MODEL_FAMILY, "decode step", case, fits, partial(model_step.run_step, variant, batch)))
    return jobs


def run_job(job: Job, device: torch.device, ceilings: Ceilings | None, worker: Worker | None) -> Row:
    """In `worker`, or else in this process. After a peer has crashed the worker, the row is run again without it."""
    row = Row(job.family, job.op, job.case)
    task = partial(_run, job, device, ceilings, row)
    while True:
        try:
            return worker.run(task) if worker else task(lambda stage: None)
        except Exception as error:
            reason = str(error) if isinstance(error, Crash) else describe_error(error)
            if not isinstance(error, Crash) or error.stage in (None, *row.failed_peers):
                return Row(job.family, job.op, job.case, error=reason)
            row.failed_peers[str(error.stage)] = reason


def _run(job: Job, device: torch.device, ceilings: Ceilings | None, row: Row, announce: Announce) -> Row:
    job.run(Trial(device, ceilings, row, announce))
    torch.cuda.empty_cache()
    # A CPU's inputs are not rotated past its caches, so its floors are only a guide.
    if ceilings and device.type == "cuda":
        row.hold_to_floor()
    return row


def _run_op(op: str, index: int, trial: Trial) -> None:
    entry = find_entry(op)
    run_benchmark(entry, entry.benchmarks[index], trial)
