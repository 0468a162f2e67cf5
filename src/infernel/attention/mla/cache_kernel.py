"""The kernels that write and gather an MLA cache."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from infernel.attention.mla.cache import GatherMlaCache, WriteMlaCache
from infernel.attention.mla.cache_device import Pages, page_pointers, pages_of, slot_pointers
from infernel.device.axes import Axes, loose_axes_of, pointer_at, stride_of
from infernel.device.fp8 import encode_fp8, fp8_format, from_fp8
from infernel.device.pdl import await_inputs
from infernel.device.scalars import read_scalar, scalar_argument
from infernel.device.search import last_at_most
from infernel.device.slots import load_slots
from infernel.device.strided import (
    Rows,
    Vector,
    load_at,
    matrix_strides,
    offsets_along,
    row_pointers,
    rows_of,
    vector_of,
)
from infernel.runtime.checks import WORDS
from infernel.runtime.plan import Launch, Plan, Reinterpreted, ceil_div, clamp, next_power_of_2
from infernel.runtime.symbols import gcd
from infernel.runtime.target import Target

WRITE_TILE = 1024
# Several loads for each thread, because a chain of index loads comes before them.
GATHER_TILE = 4096
WARPS = 4


class Matrix(NamedTuple):
    pointer: Any
    row_stride: tl.constexpr
    column_stride: tl.constexpr | int


@triton.jit
def _find_block(
    block_table: Axes, sequence: tl.tensor, position: tl.tensor, wanted: tl.tensor, limits: tl.tuple, L: tl.constexpr
) -> tl.tuple:
    """Each position's block, and whether that lies inside both the table's columns and the cache's blocks."""
    columns, blocks = limits
    page = position // L.page_size
    block = tl.load(pointer_at(block_table, (sequence, page)), wanted & (position >= 0) & (page < columns), -1)
    return block, (block >= 0) & (block < blocks)


@triton.jit(do_not_specialize=["tokens", "table_columns", "blocks"])
def write_mla_cache_kernel(
    latent: Rows,
    rope_key: Rows,
    cache: Pages,
    slots: Vector,
    block_table: Axes,
    cache_scale: tl.tuple,
    slot_scales: Axes,
    latent_scales: Vector,
    rope_scales: Vector,
    tokens: tl.int64,
    table_columns: tl.int32,
    blocks: tl.int64,
    FP8: tl.constexpr,
    LATENT_SIZE: tl.constexpr,
    LATENT_COLUMNS: tl.constexpr,
    ROPE_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program stores ROWS tokens. Memory bandwidth limits it.

    With a block table, `slots` holds sequence lengths instead, and each token is the last of its sequence.
    """
    await_inputs(PDL)
    L: tl.constexpr = cache.layout
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    is_token = token < tokens
    latent_column, rope_column = tl.arange(0, LATENT_COLUMNS), tl.arange(0, ROPE_COLUMNS)
    in_latent, in_rope = (latent_column < LATENT_SIZE)[None, :], (rope_column < L.width - LATENT_SIZE)[None, :]
    latents = tl.load(row_pointers(latent, token, latent_column), is_token[:, None] & in_latent)
    rope_keys = tl.load(row_pointers(rope_key, token, rope_column), is_token[:, None] & in_rope)
    if block_table is None:
        place, stored = load_slots(slots, token, is_token, blocks.to(tl.int64) * L.page_size)
        block = place // L.page_size
    else:
        place = load_at(slots, token, is_token) - 1
        block, stored = _find_block(block_table, token, place, is_token, (table_columns, blocks), L)
    slot = place % L.page_size
    if FP8 is not None:
        scale = read_scalar(cache_scale[0], cache_scale[1])
        latents, rope_keys = encode_fp8(latents, scale, FP8), encode_fp8(rope_keys, scale, FP8)
    tl.store(page_pointers(cache, block, slot, latent_column), latents, stored[:, None] & in_latent)
    tl.store(page_pointers(cache, block, slot, LATENT_SIZE + rope_column), rope_keys, stored[:, None] & in_rope)
    if slot_scales is not None:
        pointers = pointer_at(slot_scales, (block, slot))
        tl.store(pointers, load_at(latent_scales, token, is_token), stored)
        tl.store(pointers + stride_of(slot_scales, 2), load_at(rope_scales, token, is_token), stored)


@triton.jit(do_not_specialize=["rows", "sequences", "table_columns", "blocks"])
def gather_mla_cache_kernel(
    cache: Pages,
    block_table: Axes,
    row_starts: Vector,
    key_starts: Vector,
    cache_scale: tl.tuple,
    slot_scales: Axes,
    out: Matrix,
    rows: tl.int32,
    sequences: tl.int32,
    table_columns: tl.int32,
    blocks: tl.int64,
    FP8: tl.constexpr,
    LATENT_SIZE: tl.constexpr,
    PIECES: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program fills PIECES runs of COLUMNS in `out`, so a width of 576 idles no thread. Bandwidth limits it."""
    await_inputs(PDL)
    L: tl.constexpr = cache.layout
    PER_ROW: tl.constexpr = (L.width + COLUMNS - 1) // COLUMNS
    first = tl.program_id(0).to(tl.int64) * PIECES
    piece = (first % PER_ROW).to(tl.int32) + tl.arange(0, PIECES)
    row = (first // PER_ROW).to(tl.int32) + piece // PER_ROW
    column = (piece % PER_ROW * COLUMNS)[:, None] + tl.arange(0, COLUMNS)[None, :]
    sequence = last_at_most(row_starts.pointer, row_starts.stride, sequences + 1, row)
    position = row - load_at(row_starts, sequence, sequence >= 0).to(tl.int32)
    is_owned = (row < rows) & (sequence < sequences) & (position >= 0)
    if key_starts is not None:
        position += load_at(key_starts, sequence, is_owned).to(tl.int32)
    block, found = _find_block(block_table, sequence, position, is_owned, (table_columns, blocks), L)
    slot = position % L.page_size
    mask = found[:, None] if L.width % COLUMNS == 0 else found[:, None] & (column < L.width)
    values = tl.load(slot_pointers(cache, block, slot)[:, None] + column.to(tl.int64) * L.column_stride, mask)
    if FP8 is not None:
        values = from_fp8(values, FP8).to(tl.float32) * read_scalar(cache_scale[0], cache_scale[1])
    if slot_scales is not None:
        pointers = pointer_at(slot_scales, (block, slot))
        latent_scale = tl.load(pointers, found)[:, None]
        rope_scale = tl.load(pointers + stride_of(slot_scales, 2), found)[:, None]
        values = values.to(tl.float32) * tl.where(column < LATENT_SIZE, latent_scale, rope_scale)
    targets = (out.pointer + offsets_along(row, out.row_stride))[:, None] + offsets_along(column, out.column_stride)
    tl.store(targets, values, mask)


def plan_write(call: WriteMlaCache, block_table: Tensor | None, target: Target) -> Plan:
    latent_columns = next_power_of_2(call.latent.shape[1])
    rows = max(1, WRITE_TILE // latent_columns)
    arguments = {
        "latent": rows_of(call.latent),
        "rope_key": rows_of(call.rope_key),
        "cache": pages_of(call.cache),
        "slots": vector_of(call.slots),
        "block_table": loose_axes_of(block_table),
        "cache_scale": scalar_argument(call.cache_scale),
        "slot_scales": loose_axes_of(call.slot_scales),
        "latent_scales": vector_of(call.latent_scales),
        "rope_scales": vector_of(call.rope_scales),
        "tokens": call.slots.shape[0],
        "table_columns": 0 if block_table is None else block_table.shape[1],
        "blocks": call.cache.shape[0],
        "FP8": fp8_format(call.cache.dtype, target),
        "LATENT_SIZE": call.latent.shape[1],
        "LATENT_COLUMNS": latent_columns,
        "ROPE_COLUMNS": next_power_of_2(call.rope_key.shape[1]),
        "ROWS": rows,
    }
    return [Launch(write_mla_cache_kernel, (ceil_div(call.slots.shape[0], rows),), arguments, WARPS)]


def plan_gather(call: GatherMlaCache, target: Target) -> Plan:
    (rows, width), (sequences, table_columns) = call.out.shape, call.block_table.shape
    if not sequences:
        return []
    word = WORDS[call.cache.itemsize]
    cache = pages_of(call.cache)
    row_stride, column_stride = matrix_strides(call.out)
    out = Matrix(call.out, tl.constexpr(row_stride), column_stride)
    if not call.decodes:
        cache = cache._replace(pointer=Reinterpreted(call.cache, word))
        out = out._replace(pointer=Reinterpreted(call.out, word))
    columns = clamp(gcd(width, next_power_of_2(width)), 16, 256)
    pieces = GATHER_TILE // columns
    arguments = {
        "cache": cache,
        "block_table": loose_axes_of(call.block_table),
        "row_starts": vector_of(call.row_starts),
        "key_starts": vector_of(call.key_starts),
        "cache_scale": scalar_argument(call.cache_scale),
        "slot_scales": loose_axes_of(call.slot_scales),
        "out": out,
        "rows": rows,
        "sequences": sequences,
        "table_columns": table_columns,
        "blocks": call.cache.shape[0],
        "FP8": fp8_format(call.cache.dtype, target) if call.decodes else None,
        "LATENT_SIZE": call.latent_size,
        "PIECES": pieces,
        "COLUMNS": columns,
    }
    return [Launch(gather_mla_cache_kernel, (ceil_div(rows * ceil_div(width, columns), pieces),), arguments, WARPS)]
