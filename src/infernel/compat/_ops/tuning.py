"""The tuned numbers of the ops that only compat needs."""

from dataclasses import dataclass

from infernel.runtime.variants import Table


@dataclass(frozen=True, kw_only=True)
class PackBitsConfig:
    block_bytes: int
    max_programs_per_segment: int


PACK_BITS = Table(sm_90=PackBitsConfig(block_bytes=256, max_programs_per_segment=1024))


@dataclass(frozen=True, kw_only=True)
class CosSinConfig:
    tile_elements: int
    max_rows: int
    scan_tile: int
    """The lengths that are summed at a time, to find a token's prompt."""
    num_warps: int


COS_SIN = Table(sm_90=CosSinConfig(tile_elements=1024, max_rows=32, scan_tile=32, num_warps=4))


@dataclass(frozen=True, kw_only=True)
class MergeConfig:
    """Of partitioned attention's second kernel."""

    partitions: int
    """Loaded at once."""
    num_warps: int


MERGE = Table(sm_90=MergeConfig(partitions=16, num_warps=2))
