"""The lists of keys that sparse attention takes, and making them from vertical and slash lines."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from infernel.runtime.bounds import Bound, Bounds
from infernel.runtime.call import Call
from infernel.runtime.checks import INDICES, check_tensor, require, require_integer, require_tensor
from infernel.runtime.op import define_op
from infernel.runtime.plan import ceil_div

# Queries to a row of the lists, and keys to a block. It is part of the format.
BLOCK_SIZE = 64
MAX_POSITION = 2**31 - 1


class SparseIndex(NamedTuple):
    """The keys that each row of 64 queries sees: whole blocks of 64, and single columns. All are int32 or int64.

    Fields:
        block_counts: `[sequences, heads, rows]`.
        block_starts: `[sequences, heads, rows, max_blocks]`: each block's first key, which need not be a multiple
            of 64.
        column_counts: `[sequences, heads, rows]`.
        columns: `[sequences, heads, rows, max_columns]`.
    """

    block_counts: Tensor
    block_starts: Tensor
    column_counts: Tensor
    columns: Tensor


def vertical_slash_index(
    verticals: Tensor,
    slashes: Tensor,
    query_lens: Tensor,
    seq_lens: Tensor,
    max_queries: int,
    *,
    causal: bool = True,
    vertical_counts: Tensor | None = None,
    slash_counts: Tensor | None = None,
    out: SparseIndex | None = None,
) -> SparseIndex:
    """Covers MInference's vertical and slash lines with blocks and columns, and lists no key twice.

    A vertical is a key that every query sees. Slash `s` pairs query `i` with key `i + base - s`, where `base` is
    `seq_len - query_len` if causal and `seq_len` if not. docs/attention.md gives the exact rule.

    Args:
        verticals: `[sequences, heads, max_verticals]`, distinct and ascending. It and the other index tensors are
            int32 or int64.
        slashes: `[sequences, heads, max_slashes]`, descending and not negative.
        query_lens: `[sequences]`.
        seq_lens: `[sequences]`: the number of keys.
        max_queries: The lists have `ceil(max_queries / 64)` rows.
        causal: See above.
        vertical_counts: `[heads]`: how many of its verticals each head uses. All, by default.
        slash_counts: Likewise.
        out: With room for `max_slashes` blocks and `max_verticals` columns. Entries past the counts, and rows past
            a sequence's queries, are not written. If absent, it starts as int32 zeros.
    """
    if out is None:
        out = allocate_index(verticals, slashes, max_queries, BLOCK_SIZE)
    require_index("out", out)
    lines = verticals, slashes, query_lens, seq_lens
    run_index(*lines, max_queries, causal, vertical_counts, slash_counts, BLOCK_SIZE, *out)
    return out


def require_index(name: str, index: object) -> None:
    if not isinstance(index, tuple | list) or len(index) != 4:
        raise TypeError(f"{name} must be SparseIndex, which is four tensors, got {type(index).__name__}")


def allocate_index(verticals: Tensor, slashes: Tensor, max_queries: int, block_size: int) -> SparseIndex:
    require_tensor("verticals", verticals)
    require_tensor("slashes", slashes)
    require_integer("max_queries", max_queries)
    require_integer("block_size", block_size)
    shape = *verticals.shape[:2], _row_count(max_queries, block_size)
    tails = (), slashes.shape[2:], (), verticals.shape[2:]
    return SparseIndex(*[verticals.new_zeros((*shape, *tail), dtype=torch.int32) for tail in tails])


def _row_count(max_queries: int, block_size: int) -> int:
    require(block_size > 0, "block_size", "be positive", block_size)
    require(max_queries >= 0, "max_queries", "be 0 or more", max_queries)
    return ceil_div(max_queries, block_size)


def check_index(index: SparseIndex, shape: list[int | str], blocks: int | str, columns: int | str) -> None:
    check_tensor("block_counts", index.block_counts, INDICES, shape)
    rows = index.block_counts.shape
    check_tensor("block_starts", index.block_starts, INDICES, [*rows, blocks])
    check_tensor("column_counts", index.column_counts, INDICES, rows)
    check_tensor("columns", index.columns, INDICES, [*rows, columns])


@dataclass
class VerticalSlashIndex(Call):
    verticals: Tensor
    slashes: Tensor
    query_lens: Tensor
    seq_lens: Tensor
    max_queries: int
    causal: bool
    vertical_counts: Tensor | None
    slash_counts: Tensor | None
    block_size: int
    block_counts: Tensor
    block_starts: Tensor
    column_counts: Tensor
    columns: Tensor

    variants = ("infernel.attention.sparse.index_kernel:PORTABLE",)
    writes = ("block_counts", "block_starts", "column_counts", "columns")

    @property
    def index(self) -> SparseIndex:
        return SparseIndex(self.block_counts, self.block_starts, self.column_counts, self.columns)

    def is_empty(self) -> bool:
        return not self.block_counts.numel()

    def check(self) -> None:
        check_tensor("verticals", self.verticals, INDICES, ["sequences", "heads", "max_verticals"])
        sequences, heads, max_verticals = self.verticals.shape
        check_tensor("slashes", self.slashes, INDICES, [sequences, heads, "max_slashes"])
        check_tensor("query_lens", self.query_lens, INDICES, [sequences])
        check_tensor("seq_lens", self.seq_lens, INDICES, [sequences])
        check_tensor("vertical_counts", self.vertical_counts, INDICES, [heads])
        check_tensor("slash_counts", self.slash_counts, INDICES, [heads])
        shape: list[int | str] = [sequences, heads, _row_count(self.max_queries, self.block_size)]
        check_index(self.index, shape, self.slashes.shape[2], max_verticals)

    def bounds(self) -> Bounds:
        yield Bound("query_lens", self.query_lens, 0, self.max_queries, "max_queries")
        yield Bound("seq_lens", self.seq_lens, 0, MAX_POSITION, "a length")
        yield Bound("vertical_counts", self.vertical_counts, 0, self.verticals.shape[2], "the list's room")
        yield Bound("slash_counts", self.slash_counts, 0, self.slashes.shape[2], "the list's room")
        after = F.pad(self.verticals.long() + 1, (1, 0), value=-MAX_POSITION)[..., :-1]
        used = _is_listed(self.verticals, self.vertical_counts)
        yield Bound("verticals", self.verticals, after, None, "they are distinct and ascend", used)
        before = F.pad(self.slashes, (1, 0), value=MAX_POSITION)[..., :-1]
        yield Bound("slashes", self.slashes, 0, before, "they descend", _is_listed(self.slashes, self.slash_counts))

    def reference(self, precision: torch.dtype) -> None:
        size, lengths = self.block_size, self.seq_lens.long().view(-1, 1, 1)
        first_query = torch.arange(self.block_counts.shape[2], device=lengths.device) * size
        is_row = (first_query < self.query_lens.view(-1, 1, 1)).expand_as(self.block_counts)
        edge = lengths - bool(self.causal) * self.query_lens.view(-1, 1, 1) + first_query + size
        starts, is_block = self._blocks(edge.expand_as(is_row))
        _pack(starts, is_block & (starts < lengths[..., None]), is_row, self.block_starts, self.block_counts)

        # Repeating each block until the next keeps the list sorted, and the padding covers no key.
        starts = F.pad(starts.masked_fill(~is_block, -(2**40)), (1, 0), value=-(2**40)).cummax(-1).values
        verticals = self.verticals.long()[:, :, None].expand_as(self.columns).contiguous()
        before = starts.gather(-1, (torch.searchsorted(starts, verticals, right=True) - 1).clamp(min=0))
        keep = _is_listed(self.verticals, self.vertical_counts)[:, :, None] & (verticals >= before + size)
        keep &= (verticals >= 0) & (verticals < lengths[..., None])
        if self.causal:
            keep &= verticals < torch.where(is_block.any(-1), starts[..., -1] + size, edge)[..., None]
        _pack(verticals, keep, is_row, self.columns, self.column_counts)

    def _blocks(self, edge: Tensor) -> tuple[Tensor, Tensor]:
        """For each row and slash, the start of the latest block, and whether that slash added it."""
        size, listed = self.block_size, _is_listed(self.slashes, self.slash_counts)
        is_last = listed & ~F.pad(listed, (0, 1))[..., 1:]
        starts, is_block = (edge.new_zeros(self.block_starts.shape, dtype=dtype) for dtype in (torch.int64, torch.bool))
        latest, has_block = torch.zeros_like(edge), torch.zeros_like(edge, dtype=torch.bool)
        for index in range(self.slashes.shape[2]):
            slash, last_chance = self.slashes[..., index, None], is_last[..., index, None] & ~has_block
            is_live = listed[..., index, None] & ((slash < edge) | (last_chance & (slash == edge)))
            end = (edge - slash).clamp(min=size)
            jumps = is_live & (~has_block | (end > latest + 2 * size))
            follows = is_live & ~jumps & (end > latest + size)
            fills = last_chance & ~is_live & bool(self.causal)
            latest = torch.where(jumps, end - size, torch.where(fills, edge, latest + follows * size))
            starts[..., index], is_block[..., index] = latest, jumps | follows | fills
            has_block |= is_live
        return starts, is_block


def _is_listed(lines: Tensor, counts: Tensor | None) -> Tensor:
    index = torch.arange(lines.shape[2], device=lines.device)
    return (index < (lines.shape[2] if counts is None else counts[:, None])).expand_as(lines)


def _pack(values: Tensor, keep: Tensor, is_row: Tensor, lists: Tensor, counts: Tensor) -> None:
    keep = keep & is_row[..., None]
    kept = keep.sum(-1)
    lists[torch.arange(lists.shape[-1], device=lists.device) < kept[..., None]] = values[keep].to(lists.dtype)
    counts[is_row] = kept[is_row].to(counts.dtype)


run_index = define_op("vertical_slash_index", VerticalSlashIndex)
