"""The results file of `infernel bench`. Its format only ever gains keys."""

import datetime
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from typing import Any

import torch

import infernel
from infernel.runtime.backend import describe_backend
from infernel.testing.timing import Ceilings

PEER_PACKAGES = "vllm", "sglang-kernel", "flashinfer-python"


@dataclass
class Row:
    family: str
    op: str
    case: str
    us: float = 0.0
    floor_us: float = 0.0
    torch_us: float | None = None
    peers: dict[str, float] = field(default_factory=dict)
    stand_in: bool = False
    """All that were timed are plain PyTorch or chains of calls, so the row stays out of the means."""
    differences: dict[str, float] = field(default_factory=dict)
    """How far each peer's output was from ours."""
    failed_peers: dict[str, str] = field(default_factory=dict)
    absent_peers: dict[str, str] = field(default_factory=dict)
    error: str | None = None
    """Why the row has no time, or one that cannot be true."""

    @property
    def peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def peer_us(self) -> float | None:
        return min(self.peers.values(), default=None)

    def hold_to_floor(self) -> None:
        us, side = min((us, side) for side, us in {"infernel": self.us, **self.peers}.items())
        if us < self.floor_us:
            self.error = f"{side} took {us:.1f} us, under the floor of {self.floor_us:.1f}: one of the two is wrong"

    def as_json(self) -> dict[str, Any]:
        times = {name: getattr(self, name) for name in ("us", "floor_us", "torch_us", "peer_us")}
        notes = {
            "stand_in": self.stand_in,
            "differences": {name: float(f"{value:.3g}") for name, value in self.differences.items()},
            "failed_peers": self.failed_peers,
            "absent_peers": self.absent_peers,
            "peer_versions": (self.peers or self.failed_peers) and _versions(*PEER_PACKAGES),
            "error": self.error,
        }
        return {
            **{name: getattr(self, name) for name in ("family", "op", "case", "peer")},
            **{name: None if us is None else round(us, 3) for name, us in times.items()},
            "peers": {name: round(us, 3) for name, us in self.peers.items()},
            **{name: note for name, note in notes.items() if note},
        }


@cache
def _versions(*packages: str) -> dict[str, str]:
    found = {package: next(iter(metadata.distributions(name=package)), None) for package in packages}
    return {package: distribution.version for package, distribution in found.items() if distribution}


def describe_machine(device: torch.device) -> dict[str, Any]:
    """What every results file starts with."""
    versions = {"infernel": infernel.__version__, "python": platform.python_version(), "cuda": torch.version.cuda}
    return {
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "backend": describe_backend(device),
        "date": datetime.date.today().isoformat(),
        "versions": versions | _versions("torch", "triton", *PEER_PACKAGES),
    }


def describe_run(device: torch.device, ceilings: Ceilings, rows: Sequence[Row]) -> dict[str, Any]:
    return describe_machine(device) | {
        "bandwidth_gb_per_s": round(ceilings.bytes_per_us / 1e3, 1),
        "peak_tflop_per_s": round(ceilings.flops_per_us / 1e6, 2),
        "host_link_gb_per_s": round(ceilings.host_bytes_per_us / 1e3, 1),
        "rows": [row.as_json() for row in rows if row.us],
        "failed_rows": [
            {"family": row.family, "op": row.op, "case": row.case, "error": row.error} for row in rows if not row.us
        ],
    }


def merge_runs(runs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The first run, with the rows of the later ones added or put in the place of its own."""
    machines = {(run["gpu"], run["backend"]) for run in runs}
    if len(machines) > 1:
        raise ValueError(f"the runs are from different machines: {' and '.join(sorted(name for _, name in machines))}")
    rows = {(row["op"], row["case"]): row for run in runs for row in [*run["rows"], *run.get("failed_rows", [])]}
    return {
        **runs[0],
        "rows": [row for row in rows.values() if "us" in row],
        "failed_rows": [row for row in rows.values() if "us" not in row],
    }
