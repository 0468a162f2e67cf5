"""The rope kernel, which can also write the cache."""

from dataclasses import dataclass

import triton
import triton.language as tl

from infernel.cache.layout_device import Cache, store_in_cache
from infernel.cache.write import WriteCache
from infernel.cache.write_kernel import cache_arguments, load_slots
from infernel.rope.rotary import Rope
from infernel.runtime.device import await_inputs
from infernel.runtime.gpu import Gpu
from infernel.runtime.plan import Launch, Plan, ceil_div, next_power_of_2
from infernel.runtime.strided import (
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

TILE = 2048
WARPS = 4


@dataclass(frozen=True)
class Rotation:
    half: int
    padded_half: int
    interleaved: bool


@triton.jit
def _rotate(
    x: Heads, cos_sin: Rows, positions: Vector, token: tl.tensor, head: tl.tensor, is_token: tl.tensor, R: tl.constexpr
) -> tl.tuple:
    """The rotated channels in the dtype of `x`, as a tuple of `(columns, values, mask)` pieces."""
    pair = tl.arange(0, R.padded_half)
    is_pair = is_token[:, None] & (pair < R.half)[None, :]
    if R.interleaved:
        column = tl.arange(0, 2 * R.padded_half)
        is_column = is_token[:, None] & (column < 2 * R.half)[None, :]
        both = tl.load(head_pointers(x, token, head, column), is_column)
        a, b = tl.split(both.reshape(both.shape[0], R.padded_half, 2))
    else:
        a = tl.load(head_pointers(x, token, head, pair), is_pair)
        b = tl.load(head_pointers(x, token, head, R.half + pair), is_pair)
    position = load_at(positions, token, is_token)
    cos = tl.load(row_pointers(cos_sin, position, pair), is_pair).to(tl.float32)
    sin = tl.load(row_pointers(cos_sin, position, R.half + pair), is_pair).to(tl.float32)
    new_a, new_b = (a * cos - b * sin).to(a.dtype), (b * cos + a * sin).to(a.dtype)
    if R.interleaved:
        return ((column, tl.interleave(new_a, new_b), is_column),)
    else:
        return (pair, new_a, is_pair), (R.half + pair, new_b, is_pair)


@triton.jit
def _store(x: Heads, token: tl.tensor, head: tl.tensor, pieces: tl.tuple) -> None:
    for index in tl.static_range(len(pieces)):
        column, values, mask = pieces[index]
        tl.store(head_pointers(x, token, head, column), values, mask)


@triton.jit
def _copy_to_cache(
    x: Heads, cache: Cache, token: tl.tensor, head: tl.tensor, slot: tl.tensor, stored: tl.tensor, FIRST: tl.constexpr
) -> None:
    G: tl.constexpr = cache.geometry
    if G.head_size > FIRST:
        column = FIRST + tl.arange(0, G.padded_size)
        mask = stored[:, None] & (column < G.head_size)[None, :]
        store_in_cache(cache, slot, head, column, tl.load(head_pointers(x, token, head, column), mask), mask)


@triton.jit(do_not_specialize=["tokens", "capacity"])
def rope_kernel(
    query: Heads,
    key: Heads,
    value: Heads,
    cos_sin: Rows,
    positions: Vector,
    key_cache: Cache,
    value_cache: Cache,
    slots: Vector,
    tokens: tl.int64,
    capacity: tl.int64,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    R: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program rotates ROWS (token, head) pairs of the keys or of the queries. Memory bandwidth limits it."""
    await_inputs(OVERLAP)
    key_programs = tl.cdiv(tokens * KV_HEADS, ROWS)
    program = tl.program_id(0).to(tl.int64)
    if program >= key_programs:
        if HEADS > 0:
            row = (program - key_programs) * ROWS + tl.arange(0, ROWS)
            token, head = row // HEADS, row % HEADS
            _store(query, token, head, _rotate(query, cos_sin, positions, token, head, token < tokens, R))
    elif KV_HEADS > 0:
        row = program * ROWS + tl.arange(0, ROWS)
        token, head = row // KV_HEADS, row % KV_HEADS
        pieces = _rotate(key, cos_sin, positions, token, head, token < tokens, R)
        if slots is None:
            _store(key, token, head, pieces)
        else:
            slot, stored = load_slots(slots, token, token < tokens, capacity)
            _copy_to_cache(value, value_cache, token, head, slot, stored, 0)
            _copy_to_cache(key, key_cache, token, head, slot, stored, 2 * R.half)
            for index in tl.static_range(len(pieces)):
                column, values, mask = pieces[index]
                store_in_cache(key_cache, slot, head, column, values, mask & stored[:, None])


def plan(call: Rope, write: WriteCache | None, gpu: Gpu) -> Plan:
    tokens, heads, _ = call.query.shape
    kv_heads = 0 if call.key is None else call.key.shape[1]
    half = call.cos_sin.shape[1] // 2
    rows = max(1, TILE // next_power_of_2(call.query.shape[2] if write else 2 * half))
    arguments = dict.fromkeys(["value", "key_cache", "value_cache", "slots"]) | {
        "query": heads_of(call.query),
        "key": heads_of(call.key),
        "cos_sin": rows_of(call.cos_sin),
        "positions": vector_of(call.positions),
        "tokens": tokens,
        "capacity": 0,
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "R": Rotation(half, next_power_of_2(half), call.interleaved),
        "ROWS": rows,
    }
    if write:
        arguments |= cache_arguments(write, gpu)
    programs = ceil_div(tokens * heads, rows) + ceil_div(tokens * kv_heads, rows)
    return [Launch(rope_kernel, (programs,), arguments, WARPS)]
