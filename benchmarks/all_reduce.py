"""Times the all-reduce in bf16, from 8 KiB to 8 MiB, inside CUDA graphs.

python benchmarks/all_reduce.py results.json                       # 2, 4 and 8 ranks as streams of one GPU
torchrun --nproc-per-node 8 benchmarks/all_reduce.py results.json  # a GPU for each rank, against NCCL
"""

import json
import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from infernel import rms_norm
from infernel.comm.communicator import Communicator
from infernel.comm.peers import CommunicationError, Peers
from infernel.comm.tuning import ALL_REDUCE
from infernel.models.parallel import torchrun_ranks
from infernel.runtime.target import describe_gpu
from infernel.testing.results import describe_machine
from infernel.testing.stream_ranks import StreamRanks
from infernel.testing.timing import time_on_device, time_replays

SIZES = [2**power for power in range(13, 24)]
WIDTH, DTYPE = 4096, torch.bfloat16
# Enough that a replay outlasts the host's launching of every rank's graph.
CALLS_PER_GRAPH = 100
STREAM_TIMEOUT = 1.0

Row = dict[str, Any]


def messages(ranks: int, size: int) -> Tensor:
    """Every rank's input. Small integers, so that any order of adding gives the same sum."""
    generator = torch.Generator("cuda").manual_seed(size)
    return torch.randint(-15, 16, (ranks, size // WIDTH // 2, WIDTH), generator=generator, device="cuda").to(DTYPE)


def describe(ranks: int, size: int) -> Row:
    config = ALL_REDUCE[describe_gpu(torch.device("cuda"))][ranks]
    two_shot = config.two_shot_bytes is not None and size >= config.two_shot_bytes
    return {"ranks": ranks, "bytes": size, "algorithm": "two-shot" if two_shot else "one-shot"}


def time_streams(group: StreamRanks, size: int) -> Row:
    ranks = len(group.peers)
    x = messages(ranks, size)
    out, residual, weight = torch.empty_like(x), torch.zeros_like(x), torch.ones(WIDTH, dtype=DTYPE, device="cuda")
    sources = [peers.register([item.data_ptr() for item in x]) for peers in group.peers]

    def staged(peers: Peers, staging: Tensor) -> None:
        peers.launch(staging, x[peers.rank], out[peers.rank])

    def registered(peers: Peers, staging: Tensor) -> None:
        peers.launch(sources[peers.rank], x[peers.rank], out[peers.rank], stages=False)

    def with_norm(peers: Peers, staging: Tensor) -> None:
        peers.launch(staging, x[peers.rank], out[peers.rank], True, weight, residual[peers.rank], 1e-6)

    # A program with a norm can fill an SM, and on one GPU all ranks' programs must be resident together.
    fits = ranks * x.shape[1] <= describe_gpu(x.device).sm_count
    row = describe(ranks, size)
    for step in [staged, registered, with_norm] if fits else [staged, registered]:
        if step is with_norm:
            group.warm(step)
        out.fill_(torch.nan)
        replay = group.capture(lambda *rank, step=step: [step(*rank) for _ in range(CALLS_PER_GRAPH)])
        with torch.cuda.stream(group.streams[0]):
            row[f"{step.__name__}_us"] = round(time_replays([replay])[0] / CALLS_PER_GRAPH, 2)
        group.finish()
        if step is not with_norm:
            torch.testing.assert_close(out, x.sum(0).expand_as(out), rtol=0, atol=0)
    return row


def on_streams() -> Iterator[Row]:
    for ranks in 2, 4, 8:
        group = StreamRanks(ranks, max(SIZES), STREAM_TIMEOUT)
        for size in SIZES:
            try:
                yield time_streams(group, size)
            except CommunicationError as error:  # The ranks did not all fit on this GPU at once.
                yield describe(ranks, size) | {"error": str(error)}
                group = StreamRanks(ranks, max(SIZES), STREAM_TIMEOUT)


def time_gpus(communicator: Communicator, size: int) -> Row:
    inputs = messages(communicator.world_size, size)
    x, weight = inputs[communicator.rank], torch.ones(WIDTH, dtype=DTYPE, device="cuda")
    out, residual, zeros = (torch.zeros_like(x) for _ in range(3))
    torch.testing.assert_close(communicator.all_reduce(x), inputs.sum(0), rtol=0, atol=0)

    def nccl_with_norm() -> None:
        dist.all_reduce(zeros)
        rms_norm(zeros, weight, residual=residual, out=out)

    calls = {
        "staged_us": partial(communicator.all_reduce, x, out=out),
        "with_norm_us": partial(communicator.all_reduce_rms_norm, x, weight, residual=residual, out=out),
        "nccl_us": partial(dist.all_reduce, zeros),
        "nccl_with_norm_us": nccl_with_norm,
    }
    times = torch.tensor([time_on_device([call] * CALLS_PER_GRAPH, x.device) for call in calls.values()], device="cuda")
    communicator.check()
    dist.all_reduce(times, dist.ReduceOp.MAX)
    slowest = {name: round(us, 2) for name, us in zip(calls, times.tolist(), strict=True)}
    return describe(communicator.world_size, size) | slowest


def main(path: Path) -> None:
    with torchrun_ranks(torch.device("cuda")) as communicator:
        if communicator and not (dist.get_backend() == "nccl" and communicator.max_bytes):
            sys.exit("under torchrun this needs one node with a GPU for each rank, and peer access between them")
        is_first = not (communicator and communicator.rank)
        rows = []
        for row in (time_gpus(communicator, size) for size in SIZES) if communicator else on_streams():
            rows.append(row)
            if is_first:
                print(row, flush=True)
    ranks_are = "GPUs" if communicator else "streams of one GPU"
    results = describe_machine(torch.device("cuda")) | {"ranks_are": ranks_are, "rows": rows}
    if is_first:
        path.write_text(json.dumps(results, indent=1) + "\n")
    if any("error" in row for row in rows):
        sys.exit("some sizes could not be timed")


if __name__ == "__main__":
    # Gives each stream a hardware queue of its own. CUDA reads it when it starts.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    if len(sys.argv) != 2 or not torch.cuda.is_available():
        sys.exit(f"{__doc__}\nIt needs a GPU.")
    main(Path(sys.argv[1]))
