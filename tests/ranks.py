"""Runs checks in real processes, which meet through a file and gloo on the loopback interface."""

import faulthandler
import gc
import json
import multiprocessing
import os
import sys
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


@dataclass
class Rank:
    """What a check is given. The group is its own, so one that fails midway leaves the next in step."""

    rank: int
    size: int
    group: dist.ProcessGroup
    folder: Path

    def gather(self, value):
        values = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        return values


def _name(check, size):
    return f"{getattr(check, 'func', check).__name__} on {size}"


def _serve(rank, count, checks, folder, seconds):
    os.environ.update(LOOPBACK, CUDA_DEVICE_MAX_CONNECTIONS="32")
    torch.set_num_threads(1)
    with (folder / f"{rank}.jsonl").open("w") as log, (folder / f"{rank}.stack").open("w") as stack:
        faulthandler.enable(stack)
        faulthandler.dump_traceback_later(seconds - 2, file=stack)
        store = dist.FileStore(str(folder / "store"), count)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timedelta(seconds=seconds))
        gc.freeze()
        for check, size in checks:
            # Otherwise a check's graphs could be destroyed while the next one captures its own.
            gc.collect()
            dist.barrier()
            group = dist.new_group(list(range(size)), timeout=timedelta(seconds=seconds / 4))
            start, error = time.monotonic(), None
            try:
                if rank < size:
                    check(Rank(rank, size, group, folder))
            except (Exception, pytest.fail.Exception):
                error = traceback.format_exc(limit=-4)
            print(json.dumps([error, time.monotonic() - start]), file=log, flush=True)
        dist.barrier()
        dist.destroy_process_group()


def run_checks(checks, folder, seconds):
    """Runs each `(check, size)` on the first `size` processes, and fails with all that went wrong in any of them."""
    count = max(size for _, size in checks)
    # Forking from a server that has imported PyTorch, and has no GPU context, saves each process that import.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "pytest"])
    processes = [
        context.Process(target=_serve, args=(rank, count, checks, folder, seconds), daemon=True)
        for rank in range(count)
    ]
    for process in processes:
        process.start()
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    problems = {}
    for rank, process in enumerate(processes):
        ending = f"was still running after {seconds} s" if process.is_alive() else f"exited with {process.exitcode}"
        process.kill()
        log = folder / f"{rank}.jsonl"
        results = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
        for check, (error, took) in zip(checks, results, strict=False):
            if rank == 0:
                print(f"{_name(*check)}: {'failed' if error else 'passed'} in {took:.1f} s")
            if error:
                problems.setdefault(f"{_name(*check)} failed:\n{error}", []).append(rank)
        if len(results) < len(checks):
            stack = (folder / f"{rank}.stack").read_text()[:1200] if log.exists() else ""
            problems.setdefault(f"{ending}, in {_name(*checks[len(results)])}\n{stack}", []).append(rank)
    if problems:
        pytest.fail("\n".join(f"ranks {ranks}: {problem}" for problem, ranks in problems.items()), pytrace=False)
