"""What checked mode asks of slots, block tables and the lengths that go with them."""

import torch
from torch import Tensor

from infernel.runtime.bounds import Bound, Bounds, ascending


def slot_bounds(slots: Tensor | None, cache_slots: int) -> Bounds:
    yield Bound("slots", slots, None, cache_slots - 1, "a slot of the cache, or negative for padding")


def table_bounds(
    block_table: Tensor | None, start: Tensor, end: Tensor, blocks: int, page_size: int, *, may_pad: bool = False
) -> Bounds:
    """The entries that hold each sequence's positions from `start` up to `end`. The others may hold anything."""
    if block_table is not None:
        first = torch.arange(block_table.shape[1], device=block_table.device) * page_size
        used = (first + page_size > start[:, None]) & (first < end[:, None]) & (start < end)[:, None]
        yield Bound("block_table", block_table, None if may_pad else 0, blocks - 1, "a block of the cache", used)


def attended_bounds(
    seq_lens: Tensor,
    query_starts: Tensor | None,
    tokens: int,
    block_table: Tensor | None,
    blocks: int,
    page_size: int,
    key_starts: Tensor | None = None,
    window: int | None = None,
) -> Bounds:
    """Of attention over a paged cache. Nothing is read for a sequence that has no query."""
    yield from ascending("query_starts", query_starts, tokens, "query")
    lengths = seq_lens.long()
    queries = torch.ones_like(lengths) if query_starts is None else query_starts.diff()
    origin = torch.zeros_like(lengths) if key_starts is None else key_starts.long()
    room = (blocks if block_table is None else block_table.shape[1]) * page_size
    reason = f"the {'cache' if block_table is None else 'block table'} has room for no more"
    yield Bound("key_starts", key_starts, 0, room, reason, queries > 0)
    yield Bound("seq_lens", seq_lens, 0, room - origin, reason, queries > 0)
    unseen = 0 if window is None else (lengths - queries + 1 - min(window, room)).clamp(min=0)
    yield from table_bounds(block_table, origin + unseen, origin + lengths * (queries > 0), blocks, page_size)
