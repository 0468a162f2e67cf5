"""Paged attention in PyTorch."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from infernel.attention.limits import MAX_ELEMENTS
from infernel.attention.paged.call import BlockSparsity, PagedCall, split_scale
from infernel.cache.layout import by_slot, cache_shape, is_by_head
from infernel.quant.fp8 import decode_fp8
from infernel.runtime.checks import FP8
from infernel.runtime.plan import ceil_div

# Sequences up to this long are padded to one length; longer ones share a group only within a factor of two.
# With a window, queries are also scored this many at a time.
SHORT = 256
# Up to this many decoding sequences, a loop costs a CPU less than padding and masking them.
FEW = 8


class Group(NamedTuple):
    """Sequences that have the same number of queries, and about as many keys."""

    sequences: tuple[int, ...]
    first_rows: tuple[int, ...]
    lengths: tuple[int, ...]
    """Without the skipped keys."""
    skipped: tuple[int, ...]
    """The keys before the first query's window."""
    queries: int


class Scored(NamedTuple):
    """Some queries of a group of alike sequences."""

    rows: Tensor
    """`[sequences * queries]`: their rows in the batch."""
    logits: Tensor
    """`[sequences, kv_heads, queries, heads / kv_heads, keys]`, with `-inf` for the keys that a query cannot see."""
    values: Tensor
    """`[sequences, kv_heads, keys, head_size]`."""
    hidden: Tensor | None
    """Where those `-inf` are, if there can be any."""


def attend(call: PagedCall, precision: torch.dtype) -> None:
    if call.query.shape[0]:
        (_attend_one_by_one if _is_small_decode(call) else _attend_in_groups)(call, precision)


def _is_small_decode(call: PagedCall) -> bool:
    """Whether each of a few sequences on a CPU has one query, which sees all of its keys, and no option applies."""
    starts, masks = (call.query_starts, call.key_starts), (call.window, call.sparsity, call.tree_mask)
    return (
        call.query.is_cpu
        and call.query.shape[0] <= FEW
        and call.block_table is not None
        and call.key_cache.ndim == call.value_cache.ndim == 4
        and call.key_cache.dtype not in FP8
        and all(option is None for option in (*starts, *masks, call.softcap, call.alibi_slopes, call.sinks, call.lse))
    )


def _attend_one_by_one(call: PagedCall, precision: torch.dtype) -> None:
    assert call.block_table is not None
    _, page_size, kv_heads, head_size = call.key_cache.shape
    _, heads, value_size = call.out.shape
    queries = call.query.type(precision) * call.logit_scale
    for sequence, length in enumerate(call.seq_lens.tolist()):
        pages = call.block_table[sequence, : ceil_div(max(length, 0), page_size)]
        keys = call.key_cache.index_select(0, pages).view(-1, kv_heads, head_size)[:length].type(precision)
        values = call.value_cache.index_select(0, pages).view(-1, kv_heads, value_size)[:length].type(precision)
        logits = queries[sequence].view(kv_heads, -1, head_size).bmm(keys.permute(1, 2, 0))
        call.out[sequence] = logits.softmax(-1).bmm(values.transpose(0, 1)).view(heads, value_size)


def _attend_in_groups(call: PagedCall, precision: torch.dtype) -> None:
    for rows, logits, values, hidden in score(call, precision):
        shape = logits.shape
        if call.sinks is not None:
            sinks = call.sinks.to(precision).view(shape[1], 1, -1, 1)
            logits = torch.cat([logits, sinks.expand(*shape[:-1], 1)], -1)
        if call.lse is not None:
            call.lse[rows] = logits.logsumexp(-1).transpose(1, 2).reshape(len(rows), -1).float()
        weights = logits.softmax(-1)
        if call.sinks is not None:
            weights = weights[..., :-1]
        if hidden is not None:
            weights.masked_fill_(hidden, 0)  # The softmax of a query that sees nothing is NaN.
        result = (weights.flatten(2, 3) @ values).view(*shape[:-1], -1).transpose(1, 2)
        call.out[rows] = result.reshape(-1, *call.out.shape[1:]).to(call.out.dtype)


def score(call: PagedCall, precision: torch.dtype) -> Iterator[Scored]:
    device, heads = call.query.device, call.query.shape[1]
    _, page_size, kv_heads, head_size = cache_shape(call.key_cache)
    for sequences, first_rows, lengths, skipped, queries in _groups(call):
        count = min(max(1, *lengths), call.capacity)
        members = slice(None) if len(sequences) == call.seq_lens.shape[0] else list(sequences)
        whole_pages = call.block_table is not None and call.key_starts is None and not any(skipped)
        # On a CPU each operation costs more to start than to run, so plain decode skips the masks that it can.
        is_plain = (
            queries == 1
            and min(lengths) == count
            and whole_pages
            and not (call.window or call.pattern or call.alibi_slopes is not None or call.tree_mask is not None)
        )
        if not is_plain:
            age = torch.tensor(lengths, device=device)[:, None] - torch.arange(1, count + 1, device=device)
            unused = age < 0
        if call.block_table is not None and whole_pages:
            table, slots = call.block_table[members, : ceil_div(count, page_size)], None
            if not is_plain:
                table = table.masked_fill(unused[:, ::page_size], 0)
        else:
            table, slots, unused = _places(call, members, skipped, unused)
        keys = _gather(call.key_cache, call.key_scale, members, table, slots, count, precision)
        values = _gather(call.value_cache, call.value_scale, members, table, slots, count, precision)
        if not is_plain:
            values.masked_fill_(unused.view(len(sequences), 1, count, 1), 0)
        for chunk, seen in _chunks(call, lengths, queries, count):
            rows = torch.tensor([row + index for row in first_rows for index in chunk], device=device)
            query = call.query.index_select(0, rows).to(precision).mul_(call.logit_scale)
            query = query.view(len(sequences), len(chunk), kv_heads, -1, head_size).transpose(1, 2)
            logits = (query.flatten(2, 3) @ keys[:, :, seen].mT).unflatten(2, query.shape[2:4])
            if call.softcap is not None:
                logits.div_(call.softcap).tanh_().mul_(call.softcap)
            if is_plain:
                yield Scored(rows, logits, values, None)
                continue
            lag = torch.arange(chunk.start + 1 - queries, chunk.stop + 1 - queries, device=device)
            distance = age[:, None, None, None, seen] + lag.view(-1, 1, 1)
            if call.alibi_slopes is not None:
                reach = distance.to(precision).abs_()
                logits -= call.alibi_slopes.view(kv_heads, 1, -1, 1) * (reach.sqrt_() if call.sqrt_alibi else reach)
            hidden = _out_of_sight(distance, call.window, call.reach) | unused[:, None, None, None, seen]
            if call.tree_mask is not None:
                hidden = hidden | ~_in_tree(call.tree_mask[rows], queries - 1 - age)
            if call.pattern:
                hidden = hidden | ~_in_pattern(call.pattern, distance, heads, kv_heads)
                values.masked_fill_(hidden.all(3).mT, 0)
            yield Scored(rows, logits.masked_fill_(hidden, -torch.inf), values[:, :, seen], hidden)


def _groups(call: PagedCall) -> Iterator[Group]:
    lengths = call.seq_lens.tolist()
    starts = range(len(lengths) + 1) if call.query_starts is None else call.query_starts.tolist()
    groups = defaultdict(list)
    for sequence, ((first, last), length) in enumerate(zip(pairwise(starts), lengths, strict=True)):
        if last > first:
            skipped = 0 if call.window is None else max(0, length - (last - first) + 1 - call.window)
            length -= skipped
            groups[last - first, max(length, SHORT).bit_length()].append((sequence, first, length, skipped))
    for (queries, bits), members in groups.items():
        step = max(1, (MAX_ELEMENTS >> bits) // (call.query.shape[1] * call.query.shape[2]))
        for first in range(0, len(members), step):
            yield Group._make((*zip(*members[first : first + step], strict=True), queries))


def _chunks(call: PagedCall, lengths: tuple[int, ...], queries: int, count: int) -> Iterator[tuple[range, slice]]:
    """Runs of a group's queries, each with the part of the `count` keys that its windows cover."""
    step = queries if call.window is None else SHORT
    step = max(1, min(step, MAX_ELEMENTS // max(1, len(lengths) * call.query.shape[1] * count)))
    for first in range(0, queries, step):
        chunk = range(first, min(first + step, queries))
        if call.window is None:
            yield chunk, slice(None)
        else:
            start = max(0, min(lengths) - queries + chunk.start + 1 - call.window)
            yield chunk, slice(start, max(start, max(lengths) - queries + chunk.stop + call.reach))


def _out_of_sight(distance: Tensor, window: int | None, lookahead: int) -> Tensor:
    return distance < -lookahead if window is None else (distance < -lookahead) | (distance >= window)


def _in_tree(mask: Tensor, draft: Tensor) -> Tensor:
    """`draft`, `[sequences, keys]`, numbers each key among its sequence's new tokens. Earlier keys are negative."""
    padded = F.pad(F.pad(mask, (0, 1), value=False), (1, 0), value=True).unflatten(0, (len(draft), -1))
    column = draft.clamp(-1, mask.shape[1]) + 1
    return padded.take_along_dim(column[:, None], 2)[:, None, :, None]


def _places(
    call: PagedCall, members: slice | list[int], skipped: tuple[int, ...], unused: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The block and the slot of each key, and `unused` with the keys that lie past the blocks."""
    page_size = cache_shape(call.key_cache).page_size
    place = torch.arange(unused.shape[1], device=unused.device) + torch.tensor(skipped, device=unused.device)[:, None]
    if call.key_starts is not None:
        place = place + call.key_starts[members, None].clamp(min=0)
    unused = unused | (place >= call.capacity)
    page = (place // page_size).masked_fill(unused, 0)
    blocks = page if call.block_table is None else call.block_table[members].gather(1, page).masked_fill(unused, 0)
    return blocks, place % page_size, unused


def _gather(
    cache: Tensor,
    scale: Tensor | float,
    members: slice | list[int],
    table: Tensor,
    slots: Tensor | None,
    count: int,
    precision: torch.dtype,
) -> Tensor:
    """`table` lists whole pages, or with `slots` the block of each key."""
    _, page_size, heads, head_size = cache_shape(cache)
    source = by_slot(cache).view(torch.uint8) if cache.dtype in FP8 else by_slot(cache)
    rows = source.index_select(0, table.flatten()) if slots is None else source[table, slots]
    listed = table.shape[1] * (page_size if slots is None else 1)
    rows = rows.reshape(len(table), listed, heads, head_size).narrow(1, 0, count)
    if cache.dtype in FP8:
        common, by_head = split_scale(scale)
        if isinstance(common, Tensor) and is_by_head(common):
            rows = rows.view(cache.dtype).float() * common.float()[:, None]
        else:
            rows = decode_fp8(rows.view(cache.dtype), common)
        if by_head is not None:
            rows *= by_head[members, None, :, None]
    return rows.transpose(1, 2).to(precision, memory_format=torch.contiguous_format)


def _in_pattern(pattern: BlockSparsity, distance: Tensor, heads: int, kv_heads: int) -> Tensor:
    count = heads if pattern.head_step > 0 else kv_heads
    head = pattern.rank * count + torch.arange(count, device=distance.device).view(kv_heads, 1, -1, 1)
    key = torch.arange(distance.shape[-1], device=distance.device)
    block, own_block = key // pattern.block_size, (key + distance) // pattern.block_size
    return (own_block - block < pattern.local_blocks) | (
        (block + 1 + head * abs(pattern.head_step)) % pattern.stride == 0
    )
