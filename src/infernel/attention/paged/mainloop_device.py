"""FlashAttention's main loop over a paged cache: one tile of queries over one range of keys."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from infernel.attention.limits import MAX_KEYS
from infernel.attention.paged.call import PagedCall, split_scale
from infernel.attention.paged.sparsity_device import Pattern, position_of_visible
from infernel.attention.paged.tuning import PagedConfig
from infernel.attention.split_kv_kernel import sink_state
from infernel.attention.tile_device import QueryRows, Spec, fp16_factors, load_block_ids, locate_keys, look_up_pages
from infernel.attention.tuning import MIN_DOT
from infernel.cache.layout import cache_shape
from infernel.device.fp8 import fp8_as_bytes, from_fp8
from infernel.device.paged_cache import Cache, cache_of, cache_pointers, cache_scale, load_chunked
from infernel.device.pdl import line_columns, peek, prefetch
from infernel.device.softmax import LOG2_E, SoftmaxState, absorb_keys, capped
from infernel.device.strided import Heads, Vector, head_pointers, heads_of, load_at, vector_of
from infernel.runtime.plan import next_power_of_2
from infernel.runtime.target import Target


@dataclass(frozen=True, kw_only=True)
class PagedSpec(Spec):
    groups_per_kv_head: int
    negative_scale: bool
    peel_edges: bool
    alibi: bool
    sqrt_alibi: bool
    pattern: Pattern | None
    shifted: bool
    """Whether a sequence's keys may start anywhere in its blocks."""


class KeyRange(NamedTuple):
    """The keys from `start` to `end`. With a sparse pattern, those two count the visible keys of `blocks`."""

    pages: tl.tensor
    """Points to the sequence's row of the block table."""
    origin: tl.tensor
    """The slots that precede the sequence's keys."""
    kv_head: tl.tensor
    start: tl.tensor
    end: tl.tensor
    blocks: tl.tuple


def spec_of(call: PagedCall, config: PagedConfig) -> PagedSpec:
    keys, values = cache_shape(call.key_cache), cache_shape(call.value_cache)
    groups, pattern = call.head_groups, None
    if sparsity := call.pattern:
        step = abs(sparsity.head_step)
        pattern = Pattern(*sparsity[:3], first_shift=1 + sparsity.rank * groups * step, head_step=step)
    return PagedSpec(
        groups=groups,
        group_size=call.query.shape[1] // groups,
        groups_per_kv_head=groups // keys.heads,
        block_m=config.block_m,
        block_n=config.block_n,
        key_columns=max(next_power_of_2(keys.head_size), MIN_DOT),
        value_columns=max(next_power_of_2(values.head_size), MIN_DOT),
        value_size=values.head_size,
        # Peeling keeps the tree's mask out of the main loop.
        peel_edges=config.peel_edges or call.tree_mask is not None,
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


def inputs_of(call: PagedCall, target: Target) -> dict[str, Any]:
    """The arguments that a kernel needs to call `attend`."""
    is_packed, query = call.block_table is None, heads_of(call.query)
    assert query
    return {
        "query": query._replace(pointer=fp8_as_bytes(call.query)),
        "key_cache": cache_of(call.key_cache, split_scale(call.key_scale)[0], target, is_packed=is_packed),
        "value_cache": cache_of(call.value_cache, split_scale(call.value_scale)[0], target, is_packed=is_packed),
        "alibi_slopes": vector_of(call.alibi_slopes),
        "sinks": vector_of(call.sinks),
        "scale": call.logit_scale,
        "block_table": call.block_table,
        "table_row_stride": 0 if call.block_table is None else call.block_table.stride(0),
        "capacity": min(call.capacity, MAX_KEYS),
    }


@triton.jit
def _load_query(
    queries: Heads, key_cache: Cache, kv_head: tl.tensor, scale: tl.tensor, rows: QueryRows, SPEC: tl.constexpr
) -> tl.tuple:
    """The queries, and for each the positive gain that turns its dot products into base-2 logits."""
    GEOMETRY: tl.constexpr = key_cache.geometry
    token, head, _, is_row = rows
    column = tl.arange(0, SPEC.key_columns)
    query = tl.load(
        head_pointers(queries, token, head, column), is_row[:, None] & (column < GEOMETRY.head_size)[None, :], 0
    )
    if query.dtype == tl.uint8:
        query = from_fp8(query, GEOMETRY.fp8)
    scale = tl.full((), scale, tl.float32) * LOG2_E
    if GEOMETRY.fp8 is not None:
        scale *= cache_scale(key_cache, kv_head)
    # A query that needs no arithmetic goes from memory to the tensor cores without taking up registers.
    if GEOMETRY.fp8 is not None or SPEC.negative_scale:
        query = tl.where(scale < 0, -query, query)
    gain = tl.zeros((SPEC.block_m,), tl.float32) + tl.abs(scale)
    if GEOMETRY.fp8 is not None and query.dtype == tl.bfloat16:
        # fp8 widens to fp16 in one instruction but to bf16 in several, so the query becomes fp16 instead.
        wide = query.to(tl.float32)
        factor, inverse = fp16_factors(tl.max(tl.abs(wide), 1))
        query = (wide * factor[:, None]).to(tl.float16)
        gain *= inverse
    return query, tl.maximum(gain, 1e-37)


@triton.jit
def _load_rows(cache: Cache, where: tl.tuple, used: tl.tensor, COLUMNS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Zeros for unused keys: their slots may hold NaN, which a weight of zero would not cancel."""
    GEOMETRY: tl.constexpr = cache.geometry
    block, slot, head = where
    if GEOMETRY.in_aligned_chunks:
        rows = load_chunked(cache, block, slot, head, used, COLUMNS)
    else:
        column = tl.arange(0, COLUMNS)
        mask = used[:, None] & (column < GEOMETRY.head_size)[None, :]
        rows = tl.load(cache_pointers(cache, block, slot, head, column), mask, 0)
    return rows if GEOMETRY.fp8 is None else from_fp8(rows, GEOMETRY.fp8).to(DTYPE)


@triton.jit
def _locate_keys(keys: KeyRange, step: tl.tensor, PAGE_SIZE: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """Each key's index in the loop's numbering, its position, its page and its slot."""
    if SPEC.shifted:
        index = step * SPEC.block_n + tl.arange(0, SPEC.block_n)
        return index, index, (keys.origin + index) // PAGE_SIZE, (keys.origin + index) % PAGE_SIZE
    elif SPEC.pattern is not None:
        index = step * SPEC.block_n + tl.arange(0, SPEC.block_n)
        position = position_of_visible(index, keys.blocks, SPEC.pattern)
        return index, position, position // PAGE_SIZE, position % PAGE_SIZE
    else:
        index, page, slot = locate_keys(step, PAGE_SIZE, SPEC)
        return index, index, page, slot


@triton.jit
def _load_block_ids(keys: KeyRange, step: tl.tensor, PAGE_SIZE: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    if SPEC.pattern is None and not SPEC.shifted:
        return load_block_ids(keys.pages, keys.start, keys.end, step, PAGE_SIZE, SPEC)
    else:
        index, _, page, _ = _locate_keys(keys, step, PAGE_SIZE, SPEC)
        return look_up_pages(keys.pages, page, (index >= keys.start) & (index < keys.end), SPEC)


@triton.jit
def _prefetch_rows(cache: Cache, block: tl.tensor, slot: tl.tensor, head: tl.tensor) -> None:
    prefetch(cache_pointers(cache, block, slot, head, line_columns(cache.pointer, cache.geometry.head_size)))


@triton.jit
def prefetch_step(
    key_cache: Cache,
    value_cache: Cache,
    length: tl.tensor,
    pages: tl.tensor,
    capacity: tl.tensor,
    step: tl.tensor,
    group: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Brings keys and values into L2 while rope still runs, and memory would idle. `length` is a pointer."""
    KEYS: tl.constexpr = key_cache.geometry
    HAS_DENSE_ROWS: tl.constexpr = KEYS.chunk == KEYS.head_size and value_cache.geometry.column_stride == 1
    if HAS_DENSE_ROWS and SPEC.window is None and SPEC.pattern is None and not SPEC.shifted:
        key, page, slot = locate_keys(step, KEYS.page_size, SPEC)
        block = peek(pages + page.to(tl.int64) * SPEC.table_stride, key < capacity)
        if step * SPEC.block_n < peek(length, step >= 0):
            _prefetch_rows(key_cache, block, slot, group // SPEC.groups_per_kv_head)
            _prefetch_rows(value_cache, block, slot, group // SPEC.groups_per_kv_head)


@triton.jit
def _in_tree(tree: tl.tuple, step: tl.tensor, end: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """`tree` is each row's pointer into the mask, the columns it may read, their stride, and the first new key.

    The mask is packed into words a column at a time: loaded as a tile, it would drag the softmax into its layout.
    """
    pointers, columns, stride, first_new = tree
    offset = tl.arange(0, SPEC.block_n)[None, :]
    words = tl.zeros((SPEC.block_m, SPEC.block_n), tl.int32)
    for first in range(
        step * SPEC.block_n + tl.maximum(first_new - step * SPEC.block_n, 0) // 32 * 32,
        tl.minimum(end, (step + 1) * SPEC.block_n),
        32,
    ):
        word, last = tl.zeros((SPEC.block_m,), tl.int32), tl.minimum(first + 32, end)
        for key in tl.range(tl.maximum(first, first_new), last, num_stages=1, loop_unroll_factor=4):
            draft = key - first_new
            hidden = tl.load(pointers + draft * stride, draft < columns, 0) == 0
            word |= hidden.to(tl.int32) << (key - first)
        words = tl.where(step * SPEC.block_n + offset >= first, word[:, None], words)
    return (words >> (offset % 32)) & 1 == 0


@triton.jit
def _mainloop(
    state: SoftmaxState,
    key_cache: Cache,
    value_cache: Cache,
    queries: tl.tuple,
    keys: KeyRange,
    tree: tl.tuple,
    first_step: tl.tensor,
    last_step: tl.tensor,
    MASKED: tl.constexpr,
    SPEC: tl.constexpr,
) -> SoftmaxState:
    """Absorbs the steps from `first_step` up to `last_step`. Unless MASKED, every row sees every key of them."""
    query, gain, slope, position = queries
    kv_head, start, end = keys.kv_head, keys.start, keys.end
    PAGE_SIZE: tl.constexpr = key_cache.geometry.page_size
    # Fetched a step ahead by hand: left to the pipeliner, these would take half of its stages and shared memory.
    next_ids = _load_block_ids(keys, first_step, PAGE_SIZE, SPEC)
    for step in tl.range(first_step, last_step, num_stages=1 if MASKED and SPEC.peel_edges else None):
        index, key, _page, slot = _locate_keys(keys, step, PAGE_SIZE, SPEC)
        used = (index >= start) & (index < end) if MASKED else tl.full((SPEC.block_n,), True, tl.int1)
        where = next_ids, slot, kv_head
        next_ids = _load_block_ids(keys, step + 1, PAGE_SIZE, SPEC)
        key_rows = _load_rows(key_cache, where, used, SPEC.key_columns, query.dtype)
        value_rows = _load_rows(value_cache, where, used, SPEC.value_columns, query.dtype)
        scores = tl.dot(query, tl.trans(key_rows), input_precision="ieee")
        unit = gain
        if SPEC.softcap is not None or SPEC.alibi:
            scores *= gain[:, None]
            unit = tl.full((SPEC.block_m,), 1.0, tl.float32)
        if SPEC.softcap is not None:
            scores = capped(scores, SPEC.softcap)
        if SPEC.alibi:
            distance = tl.abs(position[:, None] - key[None, :]).to(tl.float32)
            scores -= slope[:, None] * (tl.sqrt(distance) if SPEC.sqrt_alibi else distance)
        if MASKED:
            offset = tl.arange(0, SPEC.block_n)[None, :]
            seen = offset <= (tl.minimum(position + SPEC.lookahead, end - 1) - step * SPEC.block_n)[:, None]
            if SPEC.window is not None:
                seen &= offset >= (position + 1 - SPEC.window - step * SPEC.block_n)[:, None]
            if SPEC.pattern is not None:
                seen &= used[None, :]
            if len(tree) > 0:
                seen &= _in_tree(tree, step, end, SPEC)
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
    rows: QueryRows,
    keys: KeyRange,
    seen_by_all: tl.tuple,
    tree: tl.tuple,
    with_sinks: tl.tensor,
    SPEC: tl.constexpr,
) -> SoftmaxState:
    """The softmax state of `rows` over `keys`.

    `seen_by_all` is the start and end of those that need no mask. `tree` is empty, or as `_in_tree` takes it.
    """
    _, head, position, is_row = rows
    kv_head, start, end = keys.kv_head, keys.start, keys.end
    shared_start, shared_end = seen_by_all
    tile, gain = _load_query(query, key_cache, kv_head, scale, rows, SPEC)
    slope = gain
    if alibi_slopes is not None:
        slope = load_at(alibi_slopes, head, is_row).to(tl.float32) * LOG2_E
    state = sink_state(sinks, head, is_row & with_sinks, SPEC.value_columns)
    queries = tile, gain, slope, position
    first_step = start // SPEC.block_n
    last_step = tl.where(end > start, tl.cdiv(end, SPEC.block_n), first_step)
    if SPEC.peel_edges:
        if SPEC.window is not None or SPEC.pattern is not None:
            first_whole = tl.minimum(tl.cdiv(shared_start, SPEC.block_n), last_step)
            state = _mainloop(state, key_cache, value_cache, queries, keys, tree, first_step, first_whole, True, SPEC)
            first_step = first_whole
        last_whole = tl.maximum(shared_end // SPEC.block_n, first_step)
        state = _mainloop(state, key_cache, value_cache, queries, keys, tree, first_step, last_whole, False, SPEC)
        first_step = last_whole
    row_max, row_sum, acc = _mainloop(
        state, key_cache, value_cache, queries, keys, tree, first_step, last_step, True, SPEC
    )
    if value_cache.geometry.fp8 is not None:
        acc *= cache_scale(value_cache, kv_head)
    return SoftmaxState(row_max, row_sum, acc)
