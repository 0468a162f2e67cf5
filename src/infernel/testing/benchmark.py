"""Checks one benchmark's output against its peers', and then times it beside them and the PyTorch implementation."""

import statistics
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch

from infernel.runtime.backend import use_backend
from infernel.runtime.mode import forget_calls, set_mode
from infernel.testing import timing
from infernel.testing.entry import DRAWN, HOST, SERVING, Arguments, Benchmark, EagerCalls, Entry, Peer
from infernel.testing.inputs import Inputs
from infernel.testing.results import Row
from infernel.testing.worker import Announce, describe_error

CPU_BYTES, CPU_FLOPS = 2**27, 2**33
# Past these, and on serving shapes, the PyTorch implementation takes much memory and most of a row's time.
TORCH_BYTES, TORCH_FLOPS = 2**29, 2**36


@dataclass(frozen=True)
class Trial:
    """One attempt at a row."""

    device: torch.device
    ceilings: timing.Ceilings | None
    """Without them, outputs are compared and nothing is timed."""
    row: Row
    announce: Announce = lambda stage: None

    @contextmanager
    def attempt(self, peer: str) -> Iterator[None]:
        """Notes in the row why the block failed, if it does."""
        self.announce(peer)
        try:
            yield
        except ModuleNotFoundError as error:
            self.row.absent_peers[peer] = str(error)
        except Exception as error:  # Another release of a peer may lack the op, or take other arguments.
            self.row.failed_peers[peer] = describe_error(error)
        # This raises if the peer has spoilt the CUDA context.
        timing.synchronize(self.device)
        self.announce(None)


def fits_a_cpu(benchmark: Benchmark) -> bool:
    return benchmark.bytes <= CPU_BYTES and benchmark.flops <= CPU_FLOPS and not benchmark.case.startswith(HOST)


def run_benchmark(entry: Entry, benchmark: Benchmark, trial: Trial) -> None:
    """Fills in the trial's row. The peers run only on a GPU."""
    entry = replace(entry, function=benchmark.function or entry.function)
    peers = {**benchmark.peers, **benchmark.stand_ins} if trial.device.type == "cuda" else {}
    with set_mode(batch_invariant=benchmark.batch_invariant or None):
        peers = agreeing_peers(entry, benchmark, peers, trial)
        if trial.ceilings:
            trial.row.floor_us = trial.ceilings.floor_us(benchmark.bytes, benchmark.flops, benchmark.crosses_host_link)
            trial.row.stand_in = bool(peers) and not peers.keys() & benchmark.peers.keys()
            _time(entry, benchmark, peers, trial)


def agreeing_peers(entry: Entry, benchmark: Benchmark, peers: Mapping[str, Peer], trial: Trial) -> dict[str, Peer]:
    """Each side gets its own copy of the same inputs, since many calls work in place."""
    agreement, row = benchmark.agreement, trial.row
    arguments = benchmark.make(Inputs(trial.device, benchmark.dtype))
    ours = agreement.outcome(arguments, entry.function(**arguments), is_ours=True)
    timing.synchronize(trial.device)
    for name in [name for name in peers if name not in row.failed_peers]:
        with trial.attempt(name):
            arguments = benchmark.make(Inputs(trial.device, benchmark.dtype))
            call = peers[name](**arguments)
            theirs = agreement.outcome(arguments, call(), is_ours=False)
            timing.synchronize(trial.device)
            row.differences[name] = agreement.check(ours, theirs)
    return {name: peers[name] for name in row.differences}


def _time(entry: Entry, benchmark: Benchmark, peers: Mapping[str, Peer], trial: Trial) -> None:
    device, row = trial.device, trial.row
    in_graphs = device.type == "cuda" and not benchmark.eager
    copies = timing.copies_for(benchmark.bytes) if in_graphs else 1
    inputs = [benchmark.make(Inputs(device, benchmark.dtype, seed)) for seed in range(copies)]
    ours = [partial(entry.function, **arguments) for arguments in inputs]
    if in_graphs:
        graphs = [timing.Graph(ours)]
        # A failed capture can spoil later ones, so it is left to end the process.
        for name, peer in peers.items():
            trial.announce(name)
            graphs.append(timing.Graph([peer(**arguments) for arguments in inputs]))
        trial.announce(None)
        times = timing.time_graphs(graphs)
    elif benchmark.eager and device.type == "cuda":
        sides = [lambda **arguments: partial(entry.function, **arguments), *peers.values()]
        times = _time_on_host(sides, benchmark.eager, inputs[0], device)
    else:
        times = [timing.time_eagerly(ours[0], device)]
    row.us, row.peers = times[0], dict(zip(peers, times[1:], strict=True))
    is_small = benchmark.bytes <= TORCH_BYTES and benchmark.flops <= TORCH_FLOPS
    if is_small and not benchmark.case.startswith((SERVING, DRAWN, HOST)):
        # The PyTorch implementations may read values on the host, so they cannot be captured.
        with use_backend("torch"):
            row.torch_us = timing.time_eagerly(ours[0], device)


def _time_on_host(sides: list[Peer], eager: EagerCalls, arguments: Arguments, device: torch.device) -> list[float]:
    """Each side's median. Every round forgets all plans first, so that its timed counts are new again."""
    runs = [
        [[side(**eager.cut(arguments, count)) for count in counts] for counts in (eager.earlier, eager.timed)]
        for side in sides
    ]
    rounds = []
    for _ in range(timing.REPLAYS):
        forget_calls()
        rounds.append([[timing.time_on_host(calls, device) for calls in run][-1] for run in runs])
    return [*map(statistics.median, zip(*rounds, strict=True))]
