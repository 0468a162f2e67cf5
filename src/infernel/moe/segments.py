"""What the ops on sorted rows share. An expert's *segment* is its run of consecutive rows."""

from collections.abc import Iterator

from torch import Tensor

from infernel.runtime.bounds import Bound, Bounds, ascending
from infernel.runtime.checks import INDICES, check_tensor, require
from infernel.runtime.plan import clamp


def check_segments(offsets: Tensor, counts: Tensor | None, expert_count: int, row_count: int) -> None:
    """`counts` gives each segment's length. Without it, a segment ends where the next one starts."""
    require(row_count < 2**30, "x", "have fewer than 2^30 rows", row_count)
    check_tensor("counts", counts, INDICES, [expert_count])
    if counts is None:
        check_tensor("offsets", offsets, INDICES, [expert_count + 1])
    else:
        check_starts("offsets", offsets, expert_count)


def check_starts(name: str, starts: Tensor | None, expert_count: int) -> None:
    """Offsets whose closing entry is not read, and may be missing."""
    if starts is not None:
        check_tensor(name, starts, INDICES, ["experts"])
        fits = len(starts) - expert_count in (0, 1)
        require(fits, name, f"have {expert_count} or {expert_count + 1} elements", len(starts))


def segment_bounds(offsets: Tensor, counts: Tensor | None, row_count: int) -> Bounds:
    if counts is None:
        yield from ascending("offsets", offsets, row_count, "x")
    else:
        starts = offsets[: len(counts)].long()
        yield Bound("offsets", starts, 0, row_count, "a row of x")
        yield Bound("counts", counts, 0, row_count - starts, "x has no more rows")


def segments(offsets: Tensor, counts: Tensor | None, row_count: int) -> Iterator[tuple[int, slice]]:
    """The experts that have rows, and those rows, cut to the ones that exist."""
    ends = offsets[1:] if counts is None else offsets[: len(counts)].long() + counts
    for expert, bounds in enumerate(zip(offsets.tolist(), ends.tolist(), strict=False)):
        start, end = (clamp(bound, 0, row_count) for bound in bounds)
        if start < end:
            yield expert, slice(start, end)
