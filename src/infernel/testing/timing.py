"""Timing calls, and the hardware limits they are held against."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, pairwise

import torch

Work = Callable[[], object]

REPLAYS = 11
UNTIMED_REPLAYS = 4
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
    return time_graphs([Graph(calls)])[0]


class Graph:
    """Calls captured in a CUDA graph, repeated to make at least `least`. It keeps their tensors alive."""

    def __init__(self, calls: Sequence[Work], least: int = CALLS_PER_GRAPH) -> None:
        self.calls = list(calls) * max(1, least // len(calls))
        for call in calls:
            call()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            for call in self.calls:
                call()


def time_graphs(graphs: Sequence[Graph]) -> list[float]:
    """Median microseconds for a call of each."""
    times = time_replays([item.graph.replay for item in graphs])
    return [us / len(item.calls) for us, item in zip(times, graphs, strict=True)]


def time_replays(replays: Sequence[Work]) -> list[float]:
    """Median microseconds of each. They alternate, since a busy GPU slows down and would favour whichever ran first."""
    # These keep the GPU busy while the rest are queued, so that the host's launch time stays out.
    for replay in [*replays] * UNTIMED_REPLAYS:
        replay()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS * len(replays) + 1)]
    events[0].record()
    for event, replay in zip(events[1:], cycle(replays)):
        replay()
        event.record()
    events[-1].synchronize()
    times = [start.elapsed_time(end) * 1e3 for start, end in pairwise(events)]
    return [statistics.median(times[side :: len(replays)]) for side in range(len(replays))]


def time_eagerly(call: Work, device: torch.device) -> float:
    """Median wall-clock microseconds from the call to its results, over three calls or one slow one after the first."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 4 and times[-1] < SLOW_SECONDS):
        start = time.perf_counter()
        call()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1e6


def time_on_host(calls: Sequence[Work], device: torch.device) -> float:
    """Mean microseconds for which each holds the host. They must fit the launch queue, so that none waits."""
    synchronize(device)
    start = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - start) * 1e6 / len(calls)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@dataclass(frozen=True)
class Ceilings:
    bytes_per_us: float
    flops_per_us: float
    host_bytes_per_us: float

    def floor_us(self, size: int, flops: int, crosses_host_link: bool = False) -> float:
        bandwidth = self.host_bytes_per_us if crosses_host_link else self.bytes_per_us
        return max(size / bandwidth, flops / self.flops_per_us)


def measure_ceilings(device: torch.device) -> Ceilings:
    """The better of a large read and a large copy, a large bf16 GEMM (fp32 on a CPU), and the host link's best way."""
    on_gpu = device.type == "cuda"
    x = torch.randn(2**29 if on_gpu else 2**26, device=device)
    first, second = x.chunk(2)
    bandwidth = x.nbytes / _best_time(device, x.sum, partial(torch.neg, first, out=second))
    # On random values a GPU meets its power limit, and a GEMM on simpler ones, such as 4-bit weights, would be faster.
    side = 8192 if on_gpu else 1024
    a, b = torch.zeros(2, side, side, device=device, dtype=torch.bfloat16 if on_gpu else torch.float32)
    peak = 2 * side**3 / _best_time(device, partial(torch.mm, a, b.T))
    if not on_gpu:
        return Ceilings(bandwidth, peak, bandwidth)
    near, far = x[: 2**24], torch.zeros(2**24, pin_memory=True)
    both_ways = partial(near.copy_, far, non_blocking=True), partial(far.copy_, near, non_blocking=True)
    return Ceilings(bandwidth, peak, far.nbytes / _best_time(device, *both_ways))


def _best_time(device: torch.device, *calls: Work) -> float:
    return min(time_on_device([call], device) for call in calls)
