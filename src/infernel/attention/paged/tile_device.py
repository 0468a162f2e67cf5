"""The core of the paged attention kernels: one tile of queries over one range of keys."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from infernel.attention.paged.op import MAX_KEYS, PagedAttention, split_scale
from infernel.attention.paged.sparsity_device import Pattern, position_of_visible
from infernel.attention.paged.tiling import MIN_DOT, Tiling, choose_tiling
from infernel.cache.layout import cache_shape
from infernel.device.fp8 import from_fp8
from infernel.device.paged_cache import Cache, cache_of, cache_pointers, cache_scale, load_chunked
from infernel.device.softmax import LOG2_E, LOWEST, absorb_keys, capped, empty_state
from infernel.device.strided import Heads, Vector, head_pointers, heads_of, load_at, vector_of
from infernel.runtime.plan import next_power_of_2
from infernel.runtime.target import Target


@dataclass(frozen=True)
class Spec:
    """What is compiled into a kernel."""

    groups: int
    """Sets of query heads that see the same keys, and so share a tile: one for each KV head, unless sparse."""
    group_size: int
    groups_per_kv_head: int
    rows: int
    keys: int
    key_columns: int
    value_columns: int
    value_size: int
    table_stride: int | None
    """None if there is no block table."""
    lookahead: int
    softcap: float | None
    negative_scale: bool = False
    peel_edges: bool = False
    edge_stages: int = 1
    window: int | None = None
    alibi: bool = False
    sqrt_alibi: bool = False
    pattern: Pattern | None = None
    shifted: bool = False
    """Whether a sequence's keys may start anywhere in its blocks."""


def specify(call: PagedAttention, target: Target) -> tuple[dict[str, Any], Spec, Tiling]:
    """The arguments that both attention kernels take, and what is compiled into them."""
    heads = call.query.shape[1]
    keys, values = cache_shape(call.key_cache), cache_shape(call.value_cache)
    groups, pattern = keys.heads, None
    if sparsity := call.pattern:
        groups, step = heads if sparsity.head_step > 0 else keys.heads, abs(sparsity.head_step)
        pattern = Pattern(*sparsity[:3], first_shift=1 + sparsity.rank * groups * step, head_step=step)
    tiling = choose_tiling(call, heads // groups, target)
    inputs = {
        "query": heads_of(call.query),
        "key_cache": cache_of(
            call.key_cache, split_scale(call.key_scale)[0], target, is_packed=call.block_table is None
        ),
        "value_cache": cache_of(
            call.value_cache, split_scale(call.value_scale)[0], target, is_packed=call.block_table is None
        ),
        "alibi_slopes": vector_of(call.alibi_slopes),
        "sinks": vector_of(call.sinks),
        "scale": call.logit_scale,
        "block_table": call.block_table,
        "table_row_stride": 0 if call.block_table is None else call.block_table.stride(0),
        "capacity": min(call.capacity, MAX_KEYS),
    }
    spec = Spec(
        groups=groups,
        group_size=heads // groups,
        groups_per_kv_head=groups // keys.heads,
        rows=tiling.rows,
        keys=tiling.keys,
        key_columns=max(next_power_of_2(keys.head_size), MIN_DOT),
        value_columns=max(next_power_of_2(values.head_size), MIN_DOT),
        value_size=values.head_size,
        # Peeling keeps the tree's mask out of the main loop.
        peel_edges=tiling.peel_edges or call.tree_mask is not None,
        edge_stages=tiling.edge_stages,
        table_stride=None if call.block_table is None else call.block_table.stride(1),
        lookahead=call.reach,
        shifted=call.key_starts is not None,
        window=call.window,
        softcap=call.softcap,
        negative_scale=call.logit_scale < 0,
        alibi=call.alibi_slopes is not None,
        sqrt_alibi=call.sqrt_alibi,
        pattern=pattern,
    )
    return inputs, spec, tiling


@triton.jit
def fp16_factors(largest: tl.tensor) -> tl.tuple:
    """The power of two that brings a row's largest element near 2^13, inside fp16's range, and its inverse."""
    exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 64)
    return ((267 - exponent) << 23).to(tl.float32, bitcast=True), ((exponent - 13) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _load_query(
    queries: Heads, key_cache: Cache, kv_head: tl.tensor, scale: tl.tensor, rows: tl.tuple, S: tl.constexpr
) -> tl.tuple:
    """The queries, and for each the positive gain that turns its dot products into base-2 logits."""
    K: tl.constexpr = key_cache.geometry
    token, head, _, is_row = rows
    column = tl.arange(0, S.key_columns)
    query = tl.load(head_pointers(queries, token, head, column), is_row[:, None] & (column < K.head_size)[None, :], 0.0)
    scale = tl.full((), scale, tl.float32) * LOG2_E
    if K.fp8 is not None:
        scale *= cache_scale(key_cache, kv_head)
    # A query that needs no arithmetic goes from memory to the tensor cores without taking up registers.
    if K.fp8 is not None or S.negative_scale:
        query = tl.where(scale < 0, -query, query)
    gain = tl.zeros((S.rows,), tl.float32) + tl.abs(scale)
    if K.fp8 is not None and query.dtype == tl.bfloat16:
        # fp8 widens to fp16 in one instruction but to bf16 in several, so the query becomes fp16 instead.
        wide = query.to(tl.float32)
        factor, inverse = fp16_factors(tl.max(tl.abs(wide), 1))
        query = (wide * factor[:, None]).to(tl.float16)
        gain *= inverse
    return query, tl.maximum(gain, 1e-37)


@triton.jit
def _load_rows(cache: Cache, where: tl.tuple, used: tl.tensor, COLUMNS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Zeros for unused keys: their slots may hold NaN, which a weight of zero would not cancel."""
    G: tl.constexpr = cache.geometry
    block, slot, head = where
    if G.in_aligned_chunks:
        rows = load_chunked(cache, block, slot, head, used, COLUMNS)
    else:
        column = tl.arange(0, COLUMNS)
        mask = used[:, None] & (column < G.head_size)[None, :]
        rows = tl.load(cache_pointers(cache, block, slot, head, column), mask, 0)
    return rows if G.fp8 is None else from_fp8(rows, G.fp8).to(DTYPE)


@triton.jit
def keys_of_step(keys: tl.tuple, step: tl.tensor, PAGE_SIZE: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """Each key's index in the loop's numbering, its position, its page and its slot."""
    _, origin, _, _, _, blocks = keys
    offset = tl.arange(0, S.keys)
    index = step * S.keys + offset
    if S.shifted:
        return index, index, (origin + index) // PAGE_SIZE, (origin + index) % PAGE_SIZE
    elif S.pattern is None and S.keys % PAGE_SIZE == 0:
        # Written so that the slots are the same at every step, and their addresses leave the loop.
        return index, index, step * (S.keys // PAGE_SIZE) + offset // PAGE_SIZE, offset % PAGE_SIZE
    else:
        position = index if S.pattern is None else position_of_visible(index, blocks, S.pattern)
        return index, position, position // PAGE_SIZE, position % PAGE_SIZE


@triton.jit
def load_block_ids(keys: tl.tuple, step: tl.tensor, PAGE_SIZE: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    pages, _origin, _head, start, end, _blocks = keys
    index, _, page, _ = keys_of_step(keys, step, PAGE_SIZE, S)
    if S.pattern is None and not S.shifted:
        # A mask that is constant over a page lets a thread load each id once.
        needed = page < tl.cdiv(end, PAGE_SIZE)
        if S.window is not None:
            needed &= page >= start // PAGE_SIZE
    else:
        needed = (index >= start) & (index < end)
    return page if S.table_stride is None else tl.load(pages + page.to(tl.int64) * S.table_stride, needed, 0)


@triton.jit
def _in_tree(tree: tl.tuple, step: tl.tensor, end: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """`tree` is each row's pointer into the mask, the columns it may read, their stride, and the first new key.

    The mask is packed into words a column at a time: loaded as a tile, it would drag the softmax into its layout.
    """
    pointers, columns, stride, first_new = tree
    offset = tl.arange(0, S.keys)[None, :]
    words = tl.zeros((S.rows, S.keys), tl.int32)
    for first in range(
        step * S.keys + tl.maximum(first_new - step * S.keys, 0) // 32 * 32, tl.minimum(end, (step + 1) * S.keys), 32
    ):
        word, last = tl.zeros((S.rows,), tl.int32), tl.minimum(first + 32, end)
        for key in tl.range(tl.maximum(first, first_new), last, num_stages=1, loop_unroll_factor=4):
            draft = key - first_new
            hidden = tl.load(pointers + draft * stride, draft < columns, 0) == 0
            word |= hidden.to(tl.int32) << (key - first)
        words = tl.where(step * S.keys + offset >= first, word[:, None], words)
    return (words >> (offset % 32)) & 1 == 0


@triton.jit
def _sweep(
    state: tl.tuple,
    key_cache: Cache,
    value_cache: Cache,
    queries: tl.tuple,
    keys: tl.tuple,
    tree: tl.tuple,
    first_step: tl.tensor,
    last_step: tl.tensor,
    RAGGED: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """Absorbs the steps from `first_step` up to `last_step`. Unless RAGGED, every row sees every key of them."""
    query, gain, slope, position = queries
    _, _, kv_head, start, end, _ = keys
    PAGE_SIZE: tl.constexpr = key_cache.geometry.page_size
    # Fetched a step ahead by hand: left to the pipeliner, these would take half of its stages and shared memory.
    next_ids = load_block_ids(keys, first_step, PAGE_SIZE, S)
    for step in tl.range(first_step, last_step, num_stages=S.edge_stages if RAGGED and S.peel_edges else None):
        index, key, _page, slot = keys_of_step(keys, step, PAGE_SIZE, S)
        used = (index >= start) & (index < end) if RAGGED else tl.full((S.keys,), True, tl.int1)
        where = next_ids, slot, kv_head
        next_ids = load_block_ids(keys, step + 1, PAGE_SIZE, S)
        key_rows = _load_rows(key_cache, where, used, S.key_columns, query.dtype)
        value_rows = _load_rows(value_cache, where, used, S.value_columns, query.dtype)
        scores = tl.dot(query, tl.trans(key_rows), input_precision="ieee")
        unit = gain
        if S.softcap is not None or S.alibi:
            scores *= gain[:, None]
            unit = tl.full((S.rows,), 1.0, tl.float32)
        if S.softcap is not None:
            scores = capped(scores, S.softcap)
        if S.alibi:
            distance = tl.abs(position[:, None] - key[None, :]).to(tl.float32)
            scores -= slope[:, None] * (tl.sqrt(distance) if S.sqrt_alibi else distance)
        if RAGGED:
            offset = tl.arange(0, S.keys)[None, :]
            seen = offset <= (tl.minimum(position + S.lookahead, end - 1) - step * S.keys)[:, None]
            if S.window is not None:
                seen &= offset >= (position + 1 - S.window - step * S.keys)[:, None]
            if S.pattern is not None:
                seen &= used[None, :]
            if len(tree) > 0:
                seen &= _in_tree(tree, step, end, S)
            scores = tl.where(seen, scores, float("-inf"))
        state = absorb_keys(state, scores, unit, value_rows)
    return state


@triton.jit
def attend(
    query: Heads,
    key_cache: Cache,
    value_cache: Cache,
    alibi_slopes: Vector,
    sinks: Vector,
    scale: tl.tensor,
    pages: tl.tensor,
    origin: tl.tensor,
    group: tl.tensor,
    rows: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    shared_start: tl.tensor,
    shared_end: tl.tensor,
    blocks: tl.tuple,
    tree: tl.tuple,
    with_sinks: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """The softmax state of `rows`, a tuple of vectors `(token, head, position, is_row)`, over keys `start` to `end`.

    `pages` points to the sequence's row of the block table, and `origin` slots precede its keys. Keys from
    `shared_start` to `shared_end`, a part of that range, are seen by every row. With a sparse pattern, all four
    count the visible keys of `blocks`. `tree` is empty, or as `_in_tree` takes it.
    """
    _, head, position, is_row = rows
    kv_head = group // S.groups_per_kv_head
    tile, gain = _load_query(query, key_cache, kv_head, scale, rows, S)
    slope = gain
    if alibi_slopes is not None:
        slope = load_at(alibi_slopes, head, is_row).to(tl.float32) * LOG2_E
    state = empty_state(S.rows, S.value_columns)
    if sinks is not None:
        sink = tl.where(with_sinks, load_at(sinks, head, is_row).to(tl.float32) * LOG2_E, float("-inf"))
        state = tl.maximum(sink, LOWEST), (sink > LOWEST).to(tl.float32), state[2]
    queries = tile, gain, slope, position
    keys = pages, origin, kv_head, start, end, blocks
    first_step = start // S.keys
    last_step = tl.where(end > start, tl.cdiv(end, S.keys), first_step)
    if S.peel_edges:
        if S.window is not None or S.pattern is not None:
            first_whole = tl.minimum(tl.cdiv(shared_start, S.keys), last_step)
            state = _sweep(state, key_cache, value_cache, queries, keys, tree, first_step, first_whole, True, S)
            first_step = first_whole
        last_whole = tl.maximum(shared_end // S.keys, first_step)
        state = _sweep(state, key_cache, value_cache, queries, keys, tree, first_step, last_whole, False, S)
        first_step = last_whole
    peak, total, mixed = _sweep(state, key_cache, value_cache, queries, keys, tree, first_step, last_step, True, S)
    if value_cache.geometry.fp8 is not None:
        mixed *= cache_scale(value_cache, kv_head)
    return peak, total, mixed
