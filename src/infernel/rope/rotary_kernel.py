"""The rope kernel, which can also apply the QK norm and write the cache."""

from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from infernel.cache.write import WriteCache
from infernel.cache.write_kernel import cache_arguments
from infernel.device.paged_cache import Cache, store_in_cache
from infernel.device.pdl import FEW_ROWS, release_and_await
from infernel.device.slots import load_slots, table_slots
from infernel.device.strided import (
    Heads,
    Rows,
    Vector,
    head_pointers,
    heads_of,
    rows_of,
    vector_of,
)
from infernel.rope.long_context_kernel import plan_long_offset
from infernel.rope.rotary import Rope, RopeAndWriteCache
from infernel.rope.rotary_device import (
    Rotation,
    find_table_row,
    load_angles,
    load_pairs,
    load_section_angles,
    normalise_and_rotate,
    prefetch_angles,
    rotate,
    store_normalised,
    store_pieces,
    with_rest,
)
from infernel.rope.tuning import ROPE, RopeConfig
from infernel.runtime.plan import Launch, Plan, ceil_div, next_power_of_2
from infernel.runtime.symbols import gcd
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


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
    axis_positions: Heads,
    offsets: Vector,
    long_offset: Vector,
    norm_weight: Vector,
    norm_bias: Vector,
    query_weight: Heads,
    key_weight: Heads,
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
    KEY_TILES: tl.constexpr = GROUP * KV_HEADS // ROWS
    TILES: tl.constexpr = GROUP * (KV_HEADS + HEADS) // ROWS
    first_token, tile = (tl.program_id(0) // TILES).to(tl.int64) * GROUP, tl.program_id(0) % TILES
    if PDL:
        if tokens <= FEW_ROWS:
            prefetch_angles(cos_sin, sin, positions, slots, first_token + tl.arange(0, GROUP), tokens, ROTATION)
    release_and_await(PDL)
    if tile >= KEY_TILES:
        if HEADS > 0:
            row = (tile - KEY_TILES) * ROWS + tl.arange(0, ROWS)
            token, head = first_token + row // HEADS, row % HEADS
            is_token = token < tokens
            a, b = load_pairs(query, token, head, is_token, ROTATION)
            if axis_positions is None:
                table_row = find_table_row(positions, offsets, long_offset, token, is_token, ROTATION)
                cosines, sines = load_angles(a, cos_sin, sin, table_row, is_token, ROTATION)
            else:
                cosines, sines = load_section_angles(a, cos_sin, sin, axis_positions, token, is_token, ROTATION)
            if query_weight is not None:
                queries = normalise_and_rotate(
                    query, query_weight, token, head, is_token, a, b, cosines, sines, eps, ROTATION
                )
                store_pieces(query_out, token, head, queries)
            elif query_out is None:
                store_pieces(query, token, head, rotate(a, b, cosines, sines, is_token, ROTATION))
            else:
                queries = rotate(a, b, cosines, sines, is_token, ROTATION)
                store_pieces(query_out, token, head, with_rest(queries, query, token, head, is_token, ROTATION))
    elif KV_HEADS > 0:
        row = tile * ROWS + tl.arange(0, ROWS)
        token, head = first_token + row // KV_HEADS, row % KV_HEADS
        is_token = token < tokens
        a, b = load_pairs(key, token, head, is_token, ROTATION)
        if axis_positions is None:
            table_row = find_table_row(positions, offsets, long_offset, token, is_token, ROTATION)
            cosines, sines = load_angles(a, cos_sin, sin, table_row, is_token, ROTATION)
        else:
            cosines, sines = load_section_angles(a, cos_sin, sin, axis_positions, token, is_token, ROTATION)
        keys = rotate(a, b, cosines, sines, is_token, ROTATION)
        if key_out is None and value is None:
            store_pieces(key, token, head, keys)
        else:
            if key_weight is None:
                whole = with_rest(keys, key, token, head, is_token, ROTATION)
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
            if key_weight is not None:
                # Only now, so that the value's load does not wait for the norm's sum.
                whole = normalise_and_rotate(
                    key, key_weight, token, head, is_token, a, b, cosines, sines, eps, ROTATION
                )
            if value is not None:
                store_in_cache(value_cache, slot, head, channel, values, in_value & stored[:, None])
                for index in tl.static_range(len(whole)):
                    column, piece, mask = whole[index]
                    store_in_cache(key_cache, slot, head, column, piece.to(a.dtype), mask & stored[:, None])
            elif norm_weight is not None:
                store_normalised(key_out, token, head, whole, norm_weight, norm_bias, eps, ROTATION.head_size)
            else:
                store_pieces(key_out, token, head, whole)


def _for_every_head(weight: Tensor | None) -> Heads | None:
    zero, one = tl.constexpr(0), tl.constexpr(1)
    return None if weight is None else Heads(weight, zero, one, zero, tl.constexpr(weight.stride(0)))


def _plan(call: Rope, target: Target, config: RopeConfig, write: WriteCache | None = None) -> Plan:
    tokens, heads, head_size = call.query.shape
    kv_heads = 0 if call.key is None else call.key.shape[1]
    size = call.rotary_size
    # A norm changes every channel, so in place it is as if the heads were their own output.
    has_qk_norm = call.query_weight is not None
    query_out = call.query if call.query_out is None and has_qk_norm else call.query_out
    key_out = call.key if call.key_out is None and (has_qk_norm or call.norm_weight is not None) else call.key_out
    whole_heads = write or key_out is not None or query_out is not None
    sections = tuple(call.sections or ())
    axis_positions = call.positions.permute(1, 0) if call.positions is not None and sections else None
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
        sections=sections,
        section_starts=tuple(accumulate(sections, initial=0)),
        interleave_sections=call.interleave_sections,
        weight_offset=call.weight_offset,
    )
    arguments = dict.fromkeys(["value", "key_cache", "value_cache", "slots", "block_table", "seq_lens"]) | {
        "query": heads_of(call.query),
        "key": heads_of(call.key),
        "query_out": heads_of(query_out),
        "key_out": heads_of(key_out),
        "cos_sin": rows_of(call.cos_sin),
        "sin": rows_of(call.sin),
        "positions": vector_of(None if sections else call.positions),
        "axis_positions": heads_of(axis_positions),
        "offsets": vector_of(call.offsets),
        "long_offset": long_offset.values,
        "norm_weight": vector_of(call.norm_weight),
        "norm_bias": vector_of(call.norm_bias),
        "query_weight": _for_every_head(call.query_weight),
        "key_weight": _for_every_head(call.key_weight),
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
