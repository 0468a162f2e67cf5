"""Times one benchmark beside the PyTorch implementation and the peers."""

import datetime
import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from typing import Any, TypeVar

import torch

import infernel
from infernel.runtime.backend import describe_backend, use_backend
from infernel.testing import timing
from infernel.testing.entry import Benchmark, Entry, Peer
from infernel.testing.inputs import Inputs

CPU_BYTES, CPU_FLOPS = 2**27, 2**33

Result = TypeVar("Result")


@dataclass
class Row:
    family: str
    op: str
    case: str
    us: float
    floor_us: float
    torch_us: float | None = None
    peers: dict[str, float] = field(default_factory=dict)
    failed_peers: dict[str, str] = field(default_factory=dict)

    @property
    def peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def peer_us(self) -> float | None:
        return min(self.peers.values(), default=None)

    def try_peers(self, attempts: Mapping[str, Callable[[], Result]]) -> dict[str, Result]:
        """The results of those that work. One that is not installed is left out."""
        results = {}
        for name, attempt in attempts.items():
            try:
                results[name] = attempt()
            except ImportError:
                continue
            except Exception as error:  # Another release of a peer may lack the op, or take other arguments.
                self.failed_peers[name] = repr(error)
        return results

    def as_json(self) -> dict[str, Any]:
        times = {name: getattr(self, name) for name in ("us", "floor_us", "torch_us", "peer_us")}
        return {
            **{name: getattr(self, name) for name in ("family", "op", "case", "peer")},
            **{name: None if us is None else round(us, 3) for name, us in times.items()},
            "peers": {name: round(us, 3) for name, us in self.peers.items()},
        }


def fits_a_cpu(benchmark: Benchmark) -> bool:
    return benchmark.bytes <= CPU_BYTES and benchmark.flops <= CPU_FLOPS


def run_benchmark(entry: Entry, benchmark: Benchmark, device: torch.device, ceilings: timing.Ceilings) -> Row:
    copies = timing.copies_for(benchmark.bytes) if device.type == "cuda" and not benchmark.host_time else 1
    inputs = [benchmark.make(Inputs(device, benchmark.dtype, seed)) for seed in range(copies)]
    ours = [partial(entry.function, **arguments) for arguments in inputs]
    row = Row(entry.family, entry.name, benchmark.case, 0.0, ceilings.floor_us(benchmark.bytes, benchmark.flops))

    def host_time(peer: Peer) -> float:
        return timing.time_on_host(peer(**inputs[0]), device)

    def capture(peer: Peer) -> timing.Graph:
        return timing.Graph([peer(**arguments) for arguments in inputs])

    peers = benchmark.peers if device.type == "cuda" else {}
    if benchmark.host_time:
        row.us = timing.time_on_host(ours[0], device)
        row.peers = row.try_peers({name: partial(host_time, peer) for name, peer in peers.items()})
    elif peers:
        graphs = row.try_peers({name: partial(capture, peer) for name, peer in peers.items()})
        row.us, *times = timing.time_graphs([timing.Graph(ours), *graphs.values()])
        row.peers = dict(zip(graphs, times, strict=True))
    else:
        row.us = timing.time_on_device(ours, device)
    # The PyTorch implementations may read values on the host, so they cannot be captured.
    with use_backend("torch"):
        row.torch_us = timing.time_eagerly(ours[0], device)
    return row


def describe_machine(device: torch.device) -> dict[str, Any]:
    """What every results file starts with."""
    versions = {"infernel": infernel.__version__, "python": platform.python_version(), "cuda": torch.version.cuda}
    for package in "torch", "triton", "vllm", "sglang-kernel", "flashinfer-python":
        for distribution in metadata.distributions(name=package):
            versions.setdefault(package, distribution.version)
    return {
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "backend": describe_backend(device),
        "date": datetime.date.today().isoformat(),
        "versions": versions,
    }


def describe_run(device: torch.device, ceilings: timing.Ceilings, rows: list[Row]) -> dict[str, Any]:
    """The results file of `infernel bench`."""
    return describe_machine(device) | {
        "bandwidth_gb_per_s": round(ceilings.bytes_per_us / 1e3, 1),
        "peak_tflop_per_s": round(ceilings.flops_per_us / 1e6, 2),
        "rows": [row.as_json() for row in rows],
    }
