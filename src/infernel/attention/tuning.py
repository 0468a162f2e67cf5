"""The configs that the attention kernels share, and the merges' tuned numbers."""

from dataclasses import dataclass

from infernel.runtime.variants import Table

# The smallest side that `tl.dot` takes.
MIN_DOT = 16


@dataclass(frozen=True, kw_only=True)
class ListConfig:
    """For the work list. Costs are in steps of a wide tile's main loop."""

    narrow_rows: int
    """A tile of up to this many (token, head) pairs has a cheaper step, which memory limits."""
    narrow_step: float = 0.6
    tile_cost: float = 1.0
    """Of a work tile's start and end."""
    row_cost: float = 0.015
    """Of each row that a split leaves in scratch."""
    merge_cost: float = 1.5
    min_split: float = 1.0
    max_splits: int = 128
    """A power of two."""
    mixed_share: float = 0.1
    """With more than this share of the work in each kind of tile, a batch is mixed."""
    mixed_waves: float = 3.0
    """Then no tile takes more than this part of a program's time,"""
    mixed_length: float = 30.0
    """unless that time is shorter than this."""
    coarse_share: float = 1.0
    coarse_extra: float = 4.0
    """Beside a longer narrow tile, wide ones are split no finer than that part of a program's time, plus this."""
    section_waves: int = 2
    """The tiles for each program in a section of heads."""
    burst: int = 32
    """The most wide tiles that start together over the same keys."""
    burst_share: float = 1 / 32
    """Of a program's time, by which their lengths may differ in a batch that is not mixed."""
    parts_per_program: int = 16
    tiles_of_scratch: int = 4
    """For each program."""
    max_sequences: int = 512
    """A power of two. Larger batches take several lists."""


@dataclass(frozen=True, kw_only=True)
class StreamConfig:
    """When and how a decode takes stream-K. Costs are in steps of the main loop."""

    more_per_sm: int = 0
    """Programs that are resident beyond `programs_per_sm`."""
    share: float = 0.97
    """Of the resident ones. The grid's surplus programs pass through the other places in the meantime."""
    min_steps: int = 4
    """With shorter tiles on average, only one that would outlast all the others calls for it."""
    cost: int = 2
    margin: int = 8
    """It must save that cost, and one part in so many."""
    prefetches_own: bool = False
    """Lay the line out before PDL's wait too, so that each program prefetches its own first step. That takes longer
    than sharing out the sequences' first steps, but stream-K reads many of those only after L2 has lost them."""


@dataclass(frozen=True, kw_only=True)
class PortableConfig:
    block_m: int
    """(Token, query head) pairs to a program."""
    block_n: int
    """Keys to a step of the main loop."""
    num_warps: int
    num_stages: int
    programs_per_sm: int = 1
    """Splitting aims at this many programs, all resident at once."""
    stream: StreamConfig = StreamConfig()
    max_registers: int | None = None
    min_split: int = 128
    """Where programs find their own tiles, no split is made shorter than this many keys."""
    max_splits: int = 128
    max_sequences: int = 256
    """A power of two. Each such program reads all of its launch's lengths, so larger batches take several launches."""

    @property
    def options(self) -> dict[str, int]:
        return {"maxnreg": self.max_registers} if self.max_registers else {}


@dataclass(frozen=True, kw_only=True)
class HopperConfig:
    """The first consumer warpgroup has what the others leave of an SM's registers."""

    block_n: int
    num_stages: int
    consumer_registers: int
    """For each thread."""
    producer_registers: int
    schedule: ListConfig


@dataclass(frozen=True, kw_only=True)
class SplitMergeConfig:
    """A program of the split-KV merge loads some rows of a few splits at once, or a line of one row of them all."""

    columns: int
    """To a program."""
    rows_at_once: int
    splits_at_once: int
    line_tile: int
    """The elements in the lines of all splits."""
    min_line: int
    max_line: int
    programs_per_sm: int
    """For a work list's splits."""


SPLIT_MERGE = Table(
    sm_90=SplitMergeConfig(
        columns=128, rows_at_once=8, splits_at_once=4, line_tile=1024, min_line=32, max_line=64, programs_per_sm=4
    )
)


@dataclass(frozen=True, kw_only=True)
class MergeConfig:
    """For `merge_attention`."""

    tile: int
    """Elements to a program."""
    num_warps: int


MERGE = Table(sm_90=MergeConfig(tile=1024, num_warps=4))
