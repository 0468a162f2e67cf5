"""Timing calls, and the hardware limits they are held against."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch

Work = Callable[[], object]

REPLAYS = 11
CALLS_PER_GRAPH = 16
# Inputs are rotated until they add up to this, which is several times any GPU's L2 cache.
ROTATION_BYTES = 200_000_000
MAX_COPIES = 32
SLOW_SECONDS = 0.05


def copies_for(size: int) -> int:
    return min(MAX_COPIES, ROTATION_BYTES // size + 1)


def time_on_device(calls: Sequence[Work], device: torch.device) -> float:
    """Median microseconds a call, taking them in turn: inside a CUDA graph on a GPU, eagerly on a CPU."""
    if device.type != "cuda":
        return time_eagerly(lambda: [call() for call in calls], device) / len(calls)
    return time_in_graph(list(calls) * max(1, CALLS_PER_GRAPH // len(calls)))


def time_in_graph(calls: Sequence[Work]) -> float:
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return time_replays(graph.replay) / len(calls)


def time_replays(replay: Work) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    # The first replay keeps the GPU busy while the rest are queued, so that the host's launch time stays out.
    replay()
    events[0].record()
    for event in events[1:]:
        replay()
        event.record()
    events[-1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(events)) * 1e3


def time_eagerly(call: Work, device: torch.device) -> float:
    """Median wall-clock microseconds from the call to its results, over three calls or one slow one after the first."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 4 and times[-1] < SLOW_SECONDS):
        start = time.perf_counter()
        call()
        _synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1e6


def time_on_host(call: Work, device: torch.device, count: int = 500) -> float:
    """Median microseconds for which a call holds the host. `count` calls fit the launch queue, so none waits."""
    times = []
    for _ in range(REPLAYS + 1):
        _synchronize(device)
        start = time.perf_counter()
        for _ in range(count):
            call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1e6 / count


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@dataclass(frozen=True)
class Ceilings:
    bytes_per_us: float
    flops_per_us: float

    def floor_us(self, size: int, flops: int) -> float:
        return max(size / self.bytes_per_us, flops / self.flops_per_us)


def measure_ceilings(device: torch.device) -> Ceilings:
    """The better of a large read and a large copy, and a large bf16 matrix product (fp32 on a CPU)."""
    on_gpu = device.type == "cuda"
    x = torch.randn(2**29 if on_gpu else 2**26, device=device)
    first, second = x.chunk(2)
    best = min(time_on_device([work], device) for work in (x.sum, partial(torch.neg, first, out=second)))
    side = 8192 if on_gpu else 1024
    a, b = torch.randn(2, side, side, device=device, dtype=torch.bfloat16 if on_gpu else torch.float32)
    return Ceilings(x.nbytes / best, 2 * side**3 / time_on_device([partial(torch.mm, a, b.T)], device))
