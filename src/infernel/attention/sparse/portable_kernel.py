"""The sparse attention kernel."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from infernel.attention.paged.tiling import MIN_DOT
from infernel.attention.sparse.index import BLOCK_SIZE
from infernel.attention.sparse.op import SparseAttention
from infernel.device.axes import Axes, axes_of, loose_axes_of, pointer_at, rows_at, stride_of
from infernel.device.pdl import await_inputs
from infernel.device.softmax import LN_2, LOG2_E, absorb_keys, capped, empty_state, normalised
from infernel.device.strided import Vector, load_at, vector_of
from infernel.runtime.plan import Launch, Plan, next_power_of_2
from infernel.runtime.target import Target

BLOCK = tl.constexpr(BLOCK_SIZE)
WARPS = 4
STAGES = 3
# Greater than any position, so no query sees it.
NO_KEY = tl.constexpr(2**30)


@dataclass(frozen=True)
class SparseSpec:
    """What is compiled into the kernel."""

    heads: int
    group_size: int
    keys: int
    """Keys to a step."""
    steps_per_block: int
    key_size: int
    key_columns: int
    value_size: int
    value_columns: int
    causal: bool
    softcap: float | None
    alibi: bool
    negative_scale: bool


@triton.jit
def _span(starts: Vector, sequence: tl.tensor, size: tl.tensor) -> tl.tuple:
    """A sequence's place along the first axis, and its number of tokens."""
    if starts is None:
        return sequence, size
    else:
        first = load_at(starts, sequence, sequence >= 0).to(tl.int32)
        return first, load_at(starts, sequence + 1, sequence >= 0).to(tl.int32) - first


@triton.jit
def _indices(starts: Vector, place: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tuple:
    if starts is None:
        return place, token, head
    else:
        return place + token, head


@triton.jit
def _load_listed(listed: tl.tuple, step: tl.tensor, IN_BLOCKS: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """The first key of a step through the blocks, or all keys of a step through the columns."""
    pointer, stride, count = listed
    if IN_BLOCKS:
        block = step // S.steps_per_block
        start = tl.load(pointer + block * stride, block < count, NO_KEY)
        return start.to(tl.int32) + step % S.steps_per_block * S.keys
    else:
        place = step * S.keys + tl.arange(0, S.keys)
        return tl.load(pointer + place * stride, place < count, NO_KEY).to(tl.int32)


@triton.jit
def _load_rows(
    source: tl.tuple, key: tl.tensor, used: tl.tensor, SIZE: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Zeros for unused keys: they may hold NaN, which a weight of zero would not cancel."""
    first_row, stride = source
    return tl.load(first_row + (key * stride)[:, None], used[:, None] & (tl.arange(0, COLUMNS) < SIZE)[None, :], 0.0)


@triton.jit
def _sweep(
    state: tl.tuple,
    queries: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    listed: tl.tuple,
    IN_BLOCKS: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    query, gain, slope, position, end = queries
    # As unsigned numbers, negative keys lie past every end.
    row_end = tl.maximum(tl.minimum(position + 1, end), 0).to(tl.uint32)[:, None] if S.causal else end.to(tl.uint32)
    # Fetched a step ahead by hand: left to the pipeliner, these would take half of its stages.
    upcoming = _load_listed(listed, end * 0, IN_BLOCKS, S)
    for step in range(listed[2] * S.steps_per_block if IN_BLOCKS else tl.cdiv(listed[2], S.keys)):
        key = upcoming + tl.arange(0, S.keys) if IN_BLOCKS else upcoming
        upcoming = _load_listed(listed, step + 1, IN_BLOCKS, S)
        used = key.to(tl.uint32) < end.to(tl.uint32)
        key_rows = _load_rows(keys, key, used, S.key_size, S.key_columns)
        value_rows = _load_rows(values, key, used, S.value_size, S.value_columns)
        scores, unit = tl.dot(query, tl.trans(key_rows), input_precision="ieee"), gain
        if S.softcap is not None or S.alibi:
            scores, unit = scores * gain[:, None], tl.full((BLOCK,), 1.0, tl.float32)
        if S.softcap is not None:
            scores = capped(scores, S.softcap)
        if S.alibi:
            scores -= slope * tl.abs(position[:, None] - key[None, :]).to(tl.float32)
        scores = tl.where(key.to(tl.uint32)[None, :] < row_end, scores, float("-inf"))
        state = absorb_keys(state, scores, unit, value_rows)
    return state


@triton.jit
def _source(rows: Axes, starts: Vector, place: tl.tensor, head: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """Pointers to a sequence's first key or value of one head, and the stride to the next."""
    first_row = rows_at(rows, _indices(starts, place, tl.zeros((1,), tl.int32), head), tl.arange(0, COLUMNS))
    return first_row, stride_of(rows, len(rows.strides) - 2)


@triton.jit
def _list(counts: Axes, lists: Axes, where: tl.tuple, most: tl.tensor) -> tl.tuple:
    count = tl.minimum(tl.load(pointer_at(counts, where)).to(tl.int32), most)
    return pointer_at(lists, where), stride_of(lists, 3), count


@triton.jit(do_not_specialize=["rows", "max_queries", "max_keys", "max_blocks", "max_columns"])
def sparse_attention_kernel(
    query: Axes,
    key: Axes,
    value: Axes,
    block_counts: Axes,
    block_starts: Axes,
    column_counts: Axes,
    columns: Axes,
    query_starts: Vector,
    key_starts: Vector,
    seq_lens: Vector,
    alibi_slopes: Axes,
    out: Axes,
    lse: Axes,
    scale: tl.float32,
    rows: tl.int32,
    max_queries: tl.int32,
    max_keys: tl.int32,
    max_blocks: tl.int32,
    max_columns: tl.int32,
    S: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program attends 64 queries of one head. No other has the same keys, so the bandwidth of L2 limits it."""
    await_inputs(PDL)
    # Heads go one after another, so that their keys stay in L2. Later rows list more keys, so they start first.
    sequence, head = tl.program_id(0) // rows // S.heads, tl.program_id(0) // rows % S.heads
    row = rows - 1 - tl.program_id(0) % rows
    query_place, queries = _span(query_starts, sequence, max_queries)
    if row * BLOCK >= queries:
        return
    key_place, end = _span(key_starts, sequence, max_keys)
    length = end if seq_lens is None else load_at(seq_lens, sequence, sequence >= 0).to(tl.int32)
    end = tl.minimum(end, length)
    if S.causal:
        end = tl.minimum(end, (row + 1) * BLOCK + length - queries)
    token = row * BLOCK + tl.arange(0, BLOCK)
    where, is_row = _indices(query_starts, query_place, token, head), token < queries
    column = tl.arange(0, S.key_columns)
    tile = tl.load(rows_at(query, where, column), is_row[:, None] & (column < S.key_size)[None, :], 0.0)
    if S.negative_scale:
        tile = -tile
    gain = tl.maximum(tl.abs(tl.full((BLOCK,), scale, tl.float32)) * LOG2_E, 1e-37)
    slope = tl.load(pointer_at(alibi_slopes, (sequence, head))).to(tl.float32) * LOG2_E if S.alibi else gain
    tile_facts = tile, gain, slope, token + length - queries, tl.maximum(end, 0)
    keys = _source(key, key_starts, key_place, head // S.group_size, S.key_columns)
    values = _source(value, key_starts, key_place, head // S.group_size, S.value_columns)
    blocks = _list(block_counts, block_starts, (sequence, head, row), max_blocks)
    singles = _list(column_counts, columns, (sequence, head, row), max_columns)

    state = _sweep(empty_state(BLOCK, S.value_columns), tile_facts, keys, values, blocks, True, S)
    state = _sweep(state, tile_facts, keys, values, singles, False, S)
    column = tl.arange(0, S.value_columns)
    tl.store(rows_at(out, where, column), normalised(state), is_row[:, None] & (column < S.value_size)[None, :])
    if lse is not None:
        tl.store(pointer_at(lse, where), (state[0] + tl.log2(state[1])) * LN_2, is_row)


def choose_step(columns: tuple[int, int], dtype: torch.dtype, target: Target) -> tuple[int, int]:
    """The keys of a step and the stages, shrunk until they fit the shared memory."""
    keys, stages = (MIN_DOT, 2) if dtype == torch.float32 else (BLOCK_SIZE, STAGES)
    while (stages * keys * sum(columns) + BLOCK_SIZE * columns[0]) * dtype.itemsize + 4096 > target.shared_memory:
        if keys == MIN_DOT:
            return keys, 1
        keys //= 2
    return keys, stages


def plan(call: SparseAttention, target: Target) -> Plan:
    sequences, heads, rows = call.block_counts.shape
    key_size, value_size = call.key.shape[-1], call.value.shape[-1]
    key_columns, value_columns = (max(next_power_of_2(size), MIN_DOT) for size in (key_size, value_size))
    keys, stages = choose_step((key_columns, value_columns), call.query.dtype, target)
    slopes = loose_axes_of(call.alibi_slopes)
    if slopes and len(slopes.strides) == 1:
        slopes = slopes._replace(strides=(0, *slopes.strides))
    spec = SparseSpec(
        heads=heads,
        group_size=heads // call.key.shape[-2],
        keys=keys,
        steps_per_block=BLOCK_SIZE // keys,
        key_size=key_size,
        key_columns=key_columns,
        value_size=value_size,
        value_columns=value_columns,
        causal=call.causal,
        softcap=call.softcap,
        alibi=slopes is not None,
        negative_scale=call.logit_scale < 0,
    )
    arguments = {
        **{name: axes_of(getattr(call, name)) for name in ("query", "key", "value", "out")},
        **{name: loose_axes_of(getattr(call, name)) for name in (*call.index._fields, "lse")},
        **{name: vector_of(getattr(call, name)) for name in ("query_starts", "key_starts", "seq_lens")},
        "alibi_slopes": slopes,
        "scale": call.logit_scale,
        "rows": rows,
        "max_queries": call.query.shape[-3],
        "max_keys": call.key.shape[-3],
        "max_blocks": call.block_starts.shape[3],
        "max_columns": call.columns.shape[3],
        "S": spec,
    }
    warps = 2 * WARPS if call.query.dtype == torch.float32 else WARPS
    return [Launch(sparse_attention_kernel, (sequences * heads * rows,), arguments, warps, stages)]
