"""Rope's tuned numbers."""

from dataclasses import dataclass

from infernel.runtime.variants import Table


@dataclass(frozen=True, kw_only=True)
class RopeConfig:
    tile_elements: int
    num_warps: int
    scan_tile: int
    """The positions that the search for a long context reads at a time."""
    scan_warps: int


ROPE = Table(sm_90=RopeConfig(tile_elements=2048, num_warps=4, scan_tile=8192, scan_warps=16))
