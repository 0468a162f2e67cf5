"""The tuned numbers of routing, sorting and moving rows."""

from dataclasses import dataclass

from infernel.runtime.variants import Table


@dataclass(frozen=True, kw_only=True)
class RouteConfig:
    scores_per_warp: int
    """One warp takes a row up to this wide, so that its reductions need no barrier."""
    max_rows: int
    small_batch_per_sm: int
    """Up to this many tokens an SM, each has a program of its own."""


@dataclass(frozen=True, kw_only=True)
class SortConfig:
    num_warps: int
    rank_tile: int
    """Pairs that are ranked together, each against all the others: one a thread."""
    count_tile: int
    """Pairs that are counted together."""
    max_spans: int
    sum_tile: int
    """Every program adds up the histograms of all spans, this many numbers at a time."""
    pad_experts: int
    """A padding program takes this many experts."""
    pad_slots: int
    """It writes this many slots of each at a time."""


@dataclass(frozen=True, kw_only=True)
class RowsConfig:
    tile_bytes: int
    num_warps: int


@dataclass(frozen=True, kw_only=True)
class NarrowConfig:
    max_columns: int
    """The widest row that stays in registers."""
    columns_per_warp: int


ROUTE = Table(sm_90=RouteConfig(scores_per_warp=512, max_rows=4, small_batch_per_sm=8))
COUNTING_SORT = Table(
    sm_90=SortConfig(
        num_warps=4, rank_tile=128, count_tile=512, max_spans=128, sum_tile=8192, pad_experts=16, pad_slots=64
    )
)
# Up to this many pairs, it is quicker for every program to count them all than to launch a kernel that does.
ONE_LAUNCH_PAIRS = Table(sm_90=1024)
# 16 bytes to a thread where a program has several loads or stores, and twice that where it has one of each.
MOVE_ROWS = Table(sm_90=RowsConfig(tile_bytes=2048, num_warps=4))
GATHER_ROWS = Table(sm_90=RowsConfig(tile_bytes=4096, num_warps=4))
NARROW = Table(sm_90=NarrowConfig(max_columns=16384, columns_per_warp=512))
