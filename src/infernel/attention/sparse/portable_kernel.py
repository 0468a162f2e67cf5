"""The sparse attention kernel."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from infernel.attention.sparse.index import BLOCK_SIZE
from infernel.attention.sparse.op import SparseAttention
from infernel.attention.sparse.tuning import FP32, SIXTEEN_BITS, SparseConfig
from infernel.attention.tuning import MIN_DOT
from infernel.device.axes import Axes, axes_of, loose_axes_of, pointer_at, rows_at, stride_of
from infernel.device.pdl import await_inputs
from infernel.device.softmax import (
    LOG2_E,
    SoftmaxState,
    absorb_keys,
    capped,
    empty_state,
    log_sum_exp,
    normalised,
)
from infernel.device.strided import Vector, load_at, vector_of
from infernel.runtime.plan import Launch, Plan, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant

BLOCK = tl.constexpr(BLOCK_SIZE)
# Greater than any position, so no query sees it.
NO_KEY = tl.constexpr(2**30)


@dataclass(frozen=True, kw_only=True)
class SparseSpec:
    """What is compiled into the kernel."""

    heads: int
    group_size: int
    block_n: int
    steps_per_block: int
    key_size: int
    key_columns: int
    value_size: int
    value_columns: int
    causal: bool
    softcap: float | None
    alibi: bool
    negative_scale: bool


class KeyList(NamedTuple):
    """One row's blocks or columns."""

    pointer: tl.tensor
    stride: tl.tensor
    length: tl.tensor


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
def _load_listed(listed: KeyList, step: tl.tensor, IN_BLOCKS: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """The first key of a step through the blocks, or all keys of a step through the columns."""
    pointer, stride, count = listed
    if IN_BLOCKS:
        block = step // SPEC.steps_per_block
        start = tl.load(pointer + block * stride, block < count, NO_KEY)
        return start.to(tl.int32) + step % SPEC.steps_per_block * SPEC.block_n
    else:
        place = step * SPEC.block_n + tl.arange(0, SPEC.block_n)
        return tl.load(pointer + place * stride, place < count, NO_KEY).to(tl.int32)


@triton.jit
def _load_rows(
    source: tl.tuple, key: tl.tensor, used: tl.tensor, SIZE: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Zeros for unused keys: they may hold NaN, which a weight of zero would not cancel."""
    first_row, stride = source
    return tl.load(first_row + (key * stride)[:, None], used[:, None] & (tl.arange(0, COLUMNS) < SIZE)[None, :], 0.0)


@triton.jit
def _mainloop(
    state: SoftmaxState,
    queries: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    listed: KeyList,
    IN_BLOCKS: tl.constexpr,
    SPEC: tl.constexpr,
) -> SoftmaxState:
    query, gain, slope, position, end = queries
    # As unsigned numbers, negative keys lie past every end.
    row_end = tl.maximum(tl.minimum(position + 1, end), 0).to(tl.uint32)[:, None] if SPEC.causal else end.to(tl.uint32)
    # Fetched a step ahead by hand: left to the pipeliner, these would take half of its stages.
    upcoming = _load_listed(listed, end * 0, IN_BLOCKS, SPEC)
    for step in range(listed.length * SPEC.steps_per_block if IN_BLOCKS else tl.cdiv(listed.length, SPEC.block_n)):
        key = upcoming + tl.arange(0, SPEC.block_n) if IN_BLOCKS else upcoming
        upcoming = _load_listed(listed, step + 1, IN_BLOCKS, SPEC)
        used = key.to(tl.uint32) < end.to(tl.uint32)
        key_rows = _load_rows(keys, key, used, SPEC.key_size, SPEC.key_columns)
        value_rows = _load_rows(values, key, used, SPEC.value_size, SPEC.value_columns)
        scores, unit = tl.dot(query, tl.trans(key_rows), input_precision="ieee"), gain
        if SPEC.softcap is not None or SPEC.alibi:
            scores, unit = scores * gain[:, None], tl.full((BLOCK,), 1.0, tl.float32)
        if SPEC.softcap is not None:
            scores = capped(scores, SPEC.softcap)
        if SPEC.alibi:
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
def _list(counts: Axes, lists: Axes, where: tl.tuple, most: tl.tensor) -> KeyList:
    count = tl.minimum(tl.load(pointer_at(counts, where)).to(tl.int32), most)
    return KeyList(pointer_at(lists, where), stride_of(lists, 3), count)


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
    SPEC: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program attends 64 queries of one head. No other has the same keys, so the bandwidth of L2 limits it."""
    await_inputs(PDL)
    # Heads go one after another, so that their keys stay in L2. Later rows list more keys, so they start first.
    sequence, head = tl.program_id(0) // rows // SPEC.heads, tl.program_id(0) // rows % SPEC.heads
    row = rows - 1 - tl.program_id(0) % rows
    query_place, queries = _span(query_starts, sequence, max_queries)
    if row * BLOCK >= queries:
        return
    key_place, end = _span(key_starts, sequence, max_keys)
    length = end if seq_lens is None else load_at(seq_lens, sequence, sequence >= 0).to(tl.int32)
    end = tl.minimum(end, length)
    if SPEC.causal:
        end = tl.minimum(end, (row + 1) * BLOCK + length - queries)
    token = row * BLOCK + tl.arange(0, BLOCK)
    where, is_row = _indices(query_starts, query_place, token, head), token < queries
    column = tl.arange(0, SPEC.key_columns)
    tile = tl.load(rows_at(query, where, column), is_row[:, None] & (column < SPEC.key_size)[None, :], 0.0)
    if SPEC.negative_scale:
        tile = -tile
    gain = tl.maximum(tl.abs(tl.full((BLOCK,), scale, tl.float32)) * LOG2_E, 1e-37)
    slope = tl.load(pointer_at(alibi_slopes, (sequence, head))).to(tl.float32) * LOG2_E if SPEC.alibi else gain
    tile_facts = tile, gain, slope, token + length - queries, tl.maximum(end, 0)
    keys = _source(key, key_starts, key_place, head // SPEC.group_size, SPEC.key_columns)
    values = _source(value, key_starts, key_place, head // SPEC.group_size, SPEC.value_columns)
    blocks = _list(block_counts, block_starts, (sequence, head, row), max_blocks)
    singles = _list(column_counts, columns, (sequence, head, row), max_columns)

    state = _mainloop(empty_state(BLOCK, SPEC.value_columns), tile_facts, keys, values, blocks, True, SPEC)
    state = _mainloop(state, tile_facts, keys, values, singles, False, SPEC)
    column = tl.arange(0, SPEC.value_columns)
    tl.store(rows_at(out, where, column), normalised(state), is_row[:, None] & (column < SPEC.value_size)[None, :])
    if lse is not None:
        tl.store(pointer_at(lse, where), log_sum_exp(state), is_row)


def _padded_sizes(call: SparseAttention) -> list[int]:
    return [max(next_power_of_2(tensor.shape[-1]), MIN_DOT) for tensor in (call.key, call.value)]


def _configure(call: SparseAttention, target: Target) -> SparseConfig:
    """The tuned config, shrunk to the target's shared memory."""
    config = (FP32 if call.query.dtype == torch.float32 else SIXTEEN_BITS)[target]
    key_columns, value_columns = _padded_sizes(call)
    while True:
        elements = config.num_stages * config.block_n * (key_columns + value_columns) + BLOCK_SIZE * key_columns
        if elements * call.query.itemsize + 4096 <= target.shared_memory:
            return config
        if config.block_n == MIN_DOT:
            return replace(config, num_stages=1)
        config = replace(config, block_n=config.block_n // 2)


def _plan(call: SparseAttention, target: Target, config: SparseConfig) -> Plan:
    sequences, heads, rows = call.block_counts.shape
    key_columns, value_columns = _padded_sizes(call)
    slopes = loose_axes_of(call.alibi_slopes)
    if slopes and len(slopes.strides) == 1:
        slopes = slopes._replace(strides=(0, *slopes.strides))
    spec = SparseSpec(
        heads=heads,
        group_size=heads // call.key.shape[-2],
        block_n=config.block_n,
        steps_per_block=BLOCK_SIZE // config.block_n,
        key_size=call.key.shape[-1],
        key_columns=key_columns,
        value_size=call.value.shape[-1],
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
        "SPEC": spec,
    }
    return [
        Launch(sparse_attention_kernel, (sequences * heads * rows,), arguments, config.num_warps, config.num_stages)
    ]


PORTABLE = Variant(name="portable", configure=_configure, plan=_plan)
