"""The configs that the attention kernels share, and the merges' tuned numbers."""

from dataclasses import dataclass

from infernel.runtime.variants import Table

# The smallest side that `tl.dot` takes.
MIN_DOT = 16


@dataclass(frozen=True, kw_only=True)
class SplitKvConfig:
    """For any kernel that takes its work from the tile scheduler."""

    block_n: int
    """Keys to a step of the main loop."""
    num_stages: int
    min_split: int
    """No split is made shorter than this many keys."""
    max_splits: int = 128
    max_sequences: int = 256
    """A power of two. Every program reads all of its launch's lengths, so larger batches take several launches."""


@dataclass(frozen=True, kw_only=True)
class PortableConfig(SplitKvConfig):
    block_m: int
    """(Token, query head) pairs to a program."""
    num_warps: int
    programs_per_sm: int = 1
    """Splitting aims at this many programs, all resident at once."""
    max_registers: int | None = None

    @property
    def options(self) -> dict[str, int]:
        return {"maxnreg": self.max_registers} if self.max_registers else {}


@dataclass(frozen=True, kw_only=True)
class HopperConfig(SplitKvConfig):
    """The first consumer warpgroup has what these leave of an SM's registers."""

    consumer_registers: int
    """For each thread of the second consumer."""
    producer_registers: int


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


SPLIT_MERGE = Table(
    sm_90=SplitMergeConfig(columns=128, rows_at_once=8, splits_at_once=4, line_tile=1024, min_line=32, max_line=64)
)


@dataclass(frozen=True, kw_only=True)
class MergeConfig:
    """For `merge_attention`."""

    tile: int
    """Elements to a program."""
    num_warps: int


MERGE = Table(sm_90=MergeConfig(tile=1024, num_warps=4))
