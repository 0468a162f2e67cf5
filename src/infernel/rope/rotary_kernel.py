"""The rope kernel, which can also write the cache."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from infernel.cache.write import WriteCache
from infernel.cache.write_kernel import cache_arguments
from infernel.device.paged_cache import Cache, store_in_cache
from infernel.device.pdl import await_inputs
from infernel.device.slots import load_slots, table_slots
from infernel.device.strided import (
    Heads,
    Rows,
    Vector,
    head_pointers,
    heads_of,
    load_at,
    row_pointers,
    rows_of,
    vector_of,
)
from infernel.rope.long_context_kernel import plan_long_offset
from infernel.rope.rotary import Rope, RopeAndWriteCache
from infernel.rope.tuning import ROPE, RopeConfig
from infernel.runtime.plan import Launch, Plan, ceil_div, next_power_of_2
from infernel.runtime.symbols import gcd
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


@dataclass(frozen=True, kw_only=True)
class Rotation:
    head_size: int
    half: int
    padded_half: int
    padded_rest: int
    """For the channels that are not rotated."""
    interleaved: bool
    long_unit: int
    """The rows that a `long_offset` of 1 stands for."""


@triton.jit
def _load_pairs(x: Heads, token: tl.tensor, head: tl.tensor, is_token: tl.tensor, ROTATION: tl.constexpr) -> tl.tuple:
    if ROTATION.interleaved:
        column = tl.arange(0, 2 * ROTATION.padded_half)
        both = tl.load(head_pointers(x, token, head, column), is_token[:, None] & (column < 2 * ROTATION.half)[None, :])
        a, b = tl.split(both.reshape(both.shape[0], ROTATION.padded_half, 2))
    else:
        pair = tl.arange(0, ROTATION.padded_half)
        is_pair = is_token[:, None] & (pair < ROTATION.half)[None, :]
        a = tl.load(head_pointers(x, token, head, pair), is_pair)
        b = tl.load(head_pointers(x, token, head, ROTATION.half + pair), is_pair)
    return a, b


@triton.jit
def _table_row(
    positions: Vector,
    offsets: Vector,
    long_offset: Vector,
    token: tl.tensor,
    is_token: tl.tensor,
    ROTATION: tl.constexpr,
) -> tl.tensor:
    row = token if positions is None else load_at(positions, token, is_token)
    if offsets is not None:
        row += load_at(offsets, token, is_token)
    if long_offset is not None:
        row += load_at(long_offset, token, is_token).to(tl.int64) * ROTATION.long_unit
    return row


@triton.jit
def _rotate(
    a: tl.tensor, b: tl.tensor, cos_sin: Rows, sines: Rows, row: tl.tensor, is_token: tl.tensor, ROTATION: tl.constexpr
) -> tl.tuple:
    """The rotated channels in fp32, as a tuple of `(columns, values, mask)` pieces."""
    pair = tl.arange(0, ROTATION.padded_half)
    is_pair = is_token[:, None] & (pair < ROTATION.half)[None, :]
    angle = tl.arange(0, ROTATION.padded_half)
    if ROTATION.interleaved and ROTATION.half % 8 == 0:
        # A thread then loads the angles of just the pairs that it holds, so none passes through shared memory.
        angle = tl.max_contiguous(angle, 64 // a.dtype.primitive_bitwidth)
    cos = tl.load(row_pointers(cos_sin, row, angle), is_pair).to(tl.float32)
    sin_pointers = (
        row_pointers(cos_sin, row, ROTATION.half + angle) if sines is None else row_pointers(sines, row, angle)
    )
    sin = tl.load(sin_pointers, is_pair).to(tl.float32)
    new_a, new_b = a * cos - b * sin, b * cos + a * sin
    if ROTATION.interleaved:
        column = tl.arange(0, 2 * ROTATION.padded_half)
        return ((column, tl.interleave(new_a, new_b), is_token[:, None] & (column < 2 * ROTATION.half)[None, :]),)
    else:
        return (pair, new_a, is_pair), (ROTATION.half + pair, new_b, is_pair)


@triton.jit
def _with_rest(
    pieces: tl.tuple, x: Heads, token: tl.tensor, head: tl.tensor, is_token: tl.tensor, ROTATION: tl.constexpr
) -> tl.tuple:
    """Adds a piece for the channels that are not rotated, if there are any."""
    if ROTATION.head_size > 2 * ROTATION.half:
        column = 2 * ROTATION.half + tl.arange(0, ROTATION.padded_rest)
        mask = is_token[:, None] & (column < ROTATION.head_size)[None, :]
        return pieces + ((column, tl.load(head_pointers(x, token, head, column), mask), mask),)
    else:
        return pieces


@triton.jit
def _store(x: Heads, token: tl.tensor, head: tl.tensor, pieces: tl.tuple) -> None:
    for index in tl.static_range(len(pieces)):
        column, values, mask = pieces[index]
        tl.store(head_pointers(x, token, head, column), values, mask)


@triton.jit
def _store_normalised(
    x: Heads,
    token: tl.tensor,
    head: tl.tensor,
    pieces: tl.tuple,
    weight: Vector,
    bias: Vector,
    eps: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    row_sum = tl.zeros(token.shape, tl.float32)
    for index in tl.static_range(len(pieces)):
        _, values, mask = pieces[index]
        row_sum += tl.sum(tl.where(mask, values.to(tl.float32), 0.0), 1)
    mean = (row_sum / SIZE)[:, None]
    squares = tl.zeros(token.shape, tl.float32)
    for index in tl.static_range(len(pieces)):
        _, values, mask = pieces[index]
        deviation = tl.where(mask, values - mean, 0.0)
        squares += tl.sum(deviation * deviation, 1)
    gain = tl.rsqrt(squares / SIZE + eps)[:, None]
    for index in tl.static_range(len(pieces)):
        column, values, mask = pieces[index]
        channel = column[None, :].broadcast_to(mask.shape)
        result = (values - mean) * gain * load_at(weight, channel, mask)
        if bias is not None:
            result += load_at(bias, channel, mask)
        tl.store(head_pointers(x, token, head, column), result, mask)


@triton.jit(do_not_specialize=["tokens", "capacity", "position_limit"])
def rope_kernel(
    query: Heads,
    key: Heads,
    value: Heads,
    query_out: Heads,
    key_out: Heads,
    cos_sin: Rows,
    sin: Rows,
    positions: Vector,
    offsets: Vector,
    long_offset: Vector,
    norm_weight: Vector,
    norm_bias: Vector,
    key_cache: Cache,
    value_cache: Cache,
    slots: Vector,
    block_table: Heads,
    seq_lens: Vector,
    tokens: tl.int64,
    capacity: tl.int64,
    position_limit: tl.int64,
    eps: tl.float32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    ROTATION: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program rotates ROWS (token, head) pairs of the keys or of the queries. Memory bandwidth limits it.

    Programs take the keys and then the queries of GROUP tokens at a time, so the table's rows are fetched once.
    """
    await_inputs(PDL)
    KEY_TILES: tl.constexpr = GROUP * KV_HEADS // ROWS
    TILES: tl.constexpr = GROUP * (KV_HEADS + HEADS) // ROWS
    first_token, tile = (tl.program_id(0) // TILES).to(tl.int64) * GROUP, tl.program_id(0) % TILES
    if tile >= KEY_TILES:
        if HEADS > 0:
            row = (tile - KEY_TILES) * ROWS + tl.arange(0, ROWS)
            token, head = first_token + row // HEADS, row % HEADS
            is_token = token < tokens
            a, b = _load_pairs(query, token, head, is_token, ROTATION)
            table_row = _table_row(positions, offsets, long_offset, token, is_token, ROTATION)
            queries = _rotate(a, b, cos_sin, sin, table_row, is_token, ROTATION)
            if query_out is None:
                _store(query, token, head, queries)
            else:
                _store(query_out, token, head, _with_rest(queries, query, token, head, is_token, ROTATION))
    elif KV_HEADS > 0:
        row = tile * ROWS + tl.arange(0, ROWS)
        token, head = first_token + row // KV_HEADS, row % KV_HEADS
        is_token = token < tokens
        a, b = _load_pairs(key, token, head, is_token, ROTATION)
        table_row = _table_row(positions, offsets, long_offset, token, is_token, ROTATION)
        keys = _rotate(a, b, cos_sin, sin, table_row, is_token, ROTATION)
        if key_out is None and value is None:
            _store(key, token, head, keys)
        else:
            whole = _with_rest(keys, key, token, head, is_token, ROTATION)
            if value is not None:
                VALUES: tl.constexpr = value_cache.geometry
                if slots is None:
                    slot, stored = table_slots(
                        block_table, seq_lens, None, tokens, position_limit, token, is_token, capacity, VALUES.page_size
                    )
                else:
                    slot, stored = load_slots(slots, token, is_token, capacity)
                channel = tl.arange(0, VALUES.padded_size)
                in_value = is_token[:, None] & (channel < VALUES.head_size)[None, :]
                values = tl.load(head_pointers(value, token, head, channel), in_value)
                store_in_cache(value_cache, slot, head, channel, values, in_value & stored[:, None])
                for index in tl.static_range(len(whole)):
                    column, piece, mask = whole[index]
                    store_in_cache(key_cache, slot, head, column, piece.to(a.dtype), mask & stored[:, None])
            elif norm_weight is not None:
                _store_normalised(key_out, token, head, whole, norm_weight, norm_bias, eps, ROTATION.head_size)
            else:
                _store(key_out, token, head, whole)


def _plan(call: Rope, target: Target, config: RopeConfig, write: WriteCache | None = None) -> Plan:
    tokens, heads, head_size = call.query.shape
    kv_heads = 0 if call.key is None else call.key.shape[1]
    size = call.rotary_size
    # The norm changes every channel, so in place it is as if the key were its own output.
    key_out = call.key if call.key_out is None and call.norm_weight is not None else call.key_out
    whole_heads = write or key_out is not None or call.query_out is not None
    rows = max(1, config.tile_elements // next_power_of_2(head_size if whole_heads else size))
    group = rows // gcd(rows, heads, kv_heads)
    long_offset = plan_long_offset(call, config)
    rotation = Rotation(
        head_size=head_size,
        half=size // 2,
        padded_half=next_power_of_2(size // 2),
        padded_rest=next_power_of_2(head_size - size),
        interleaved=call.interleaved,
        long_unit=long_offset.unit,
    )
    arguments = dict.fromkeys(["value", "key_cache", "value_cache", "slots", "block_table", "seq_lens"]) | {
        "query": heads_of(call.query),
        "key": heads_of(call.key),
        "query_out": heads_of(call.query_out),
        "key_out": heads_of(key_out),
        "cos_sin": rows_of(call.cos_sin),
        "sin": rows_of(call.sin),
        "positions": vector_of(call.positions),
        "offsets": vector_of(call.offsets),
        "long_offset": long_offset.values,
        "norm_weight": vector_of(call.norm_weight),
        "norm_bias": vector_of(call.norm_bias),
        "tokens": tokens,
        "capacity": 0,
        "position_limit": 0,
        "eps": call.eps,
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "ROTATION": rotation,
        "ROWS": rows,
        "GROUP": group,
    }
    if write:
        arguments |= cache_arguments(write, target)
    programs = ceil_div(tokens, group) * (group * (heads + kv_heads) // rows)
    # Where the two products cancel, a fused multiply-add shows in fp32 as a difference from PyTorch.
    options = {"enable_fp_fusion": call.query.dtype != torch.float32}
    return [*long_offset.launches, Launch(rope_kernel, (programs,), arguments, config.num_warps, options=options)]


def _plan_with_write(call: RopeAndWriteCache, target: Target, config: RopeConfig) -> Plan:
    rope, write = call.steps()
    return _plan(rope, target, config, write)


PORTABLE = Variant(name="portable", configure=ROPE, plan=_plan)
PORTABLE_WITH_WRITE = Variant(name="portable", configure=ROPE, plan=_plan_with_write)
