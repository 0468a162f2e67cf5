"""The tuned numbers of sparse attention and its index."""

from dataclasses import dataclass

from infernel.runtime.variants import Table


@dataclass(frozen=True, kw_only=True)
class SparseConfig:
    block_n: int
    """Keys to a step of the main loop: a power of two up to the index's 64."""
    num_warps: int
    num_stages: int


SIXTEEN_BITS = Table(sm_90=SparseConfig(block_n=64, num_warps=4, num_stages=3))
FP32 = Table(sm_90=SparseConfig(block_n=16, num_warps=8, num_stages=2))


@dataclass(frozen=True, kw_only=True)
class IndexConfig:
    rows: int
    """To a program that covers slashes: one for each thread of its warp."""
    slash_group: int
    """Slashes that are loaded together, ahead of the steps that depend on each other."""
    vertical_tile: int
    vertical_warps: int


INDEX = Table(sm_90=IndexConfig(rows=32, slash_group=16, vertical_tile=512, vertical_warps=4))
