"""The kernel that gathers an MLA cache."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from infernel.attention.mla.cache import GatherMlaCache
from infernel.attention.mla.cache_device import Pages, find_block, pages_of, slot_pointers
from infernel.attention.mla.tuning import GATHER, CopyConfig
from infernel.device.axes import Axes, loose_axes_of, pointer_at, stride_of
from infernel.device.fp8 import fp8_format, from_fp8
from infernel.device.pdl import await_inputs
from infernel.device.scalars import read_scalar, scalar_argument
from infernel.device.search import last_at_most
from infernel.device.strided import (
    Vector,
    load_at,
    matrix_strides,
    offsets_along,
    vector_of,
)
from infernel.runtime.checks import WORDS
from infernel.runtime.plan import Launch, Plan, Reinterpreted, ceil_div, clamp, next_power_of_2
from infernel.runtime.symbols import gcd
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


class Matrix(NamedTuple):
    pointer: Any
    row_stride: tl.constexpr
    column_stride: tl.constexpr | int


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
    LAYOUT: tl.constexpr = cache.layout
    PER_ROW: tl.constexpr = (LAYOUT.width + COLUMNS - 1) // COLUMNS
    first = tl.program_id(0).to(tl.int64) * PIECES
    piece = (first % PER_ROW).to(tl.int32) + tl.arange(0, PIECES)
    row = (first // PER_ROW).to(tl.int32) + piece // PER_ROW
    column = (piece % PER_ROW * COLUMNS)[:, None] + tl.arange(0, COLUMNS)[None, :]
    sequence = last_at_most(row_starts.pointer, row_starts.stride, sequences + 1, row)
    position = row - load_at(row_starts, sequence, sequence >= 0).to(tl.int32)
    is_owned = (row < rows) & (sequence < sequences) & (position >= 0)
    if key_starts is not None:
        position += load_at(key_starts, sequence, is_owned).to(tl.int32)
    block, found = find_block(block_table, sequence, position, is_owned, (table_columns, blocks), LAYOUT)
    slot = position % LAYOUT.page_size
    mask = found[:, None] if LAYOUT.width % COLUMNS == 0 else found[:, None] & (column < LAYOUT.width)
    values = tl.load(slot_pointers(cache, block, slot)[:, None] + column.to(tl.int64) * LAYOUT.column_stride, mask)
    if FP8 is not None:
        values = from_fp8(values, FP8).to(tl.float32) * read_scalar(cache_scale[0], cache_scale[1])
    if slot_scales is not None:
        pointers = pointer_at(slot_scales, (block, slot))
        latent_scale = tl.load(pointers, found)[:, None]
        rope_scale = tl.load(pointers + stride_of(slot_scales, 2), found)[:, None]
        values = values.to(tl.float32) * tl.where(column < LATENT_SIZE, latent_scale, rope_scale)
    targets = (out.pointer + offsets_along(row, out.row_stride))[:, None] + offsets_along(column, out.column_stride)
    tl.store(targets, values, mask)


def _plan(call: GatherMlaCache, target: Target, config: CopyConfig) -> Plan:
    (rows, width), (sequences, table_columns) = call.out.shape, call.block_table.shape
    word = WORDS[call.cache.itemsize]
    cache = pages_of(call.cache)
    row_stride, column_stride = matrix_strides(call.out)
    out = Matrix(call.out, tl.constexpr(row_stride), column_stride)
    if not call.decodes:
        cache = cache._replace(pointer=Reinterpreted(call.cache, word))
        out = out._replace(pointer=Reinterpreted(call.out, word))
    columns = clamp(gcd(width, next_power_of_2(width)), 16, 256)
    pieces = config.tile // columns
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
    return [
        Launch(
            gather_mla_cache_kernel, (ceil_div(rows * ceil_div(width, columns), pieces),), arguments, config.num_warps
        )
    ]


PORTABLE = Variant(name="portable", configure=GATHER, plan=_plan)
