"""The kernels that write and read the experts' NVFP4 rows."""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from infernel.device.fp8 import fp8_as_bytes, fp8_format
from infernel.device.nvfp4 import encode_nvfp4, scale_word_offsets
from infernel.device.nvfp4_operands import NVFP4_GAIN, Nvfp4, load_nvfp4_rows, nvfp4_operand
from infernel.device.operands import Dense, Window, dense_pointers, scratch_operand
from infernel.device.pdl import await_inputs
from infernel.device.strided import Rows, Vector, load_at, row_pointers, rows_of, vector_of
from infernel.moe import grouped_kernel
from infernel.moe.lowering import GroupedGemm, GroupedOptions, scales_of
from infernel.moe.nvfp4 import GroupedNvfp4Matmul, GroupedQuantizeNvfp4
from infernel.moe.scheduler_device import SCALE_ROWS, Segments, Tiles, locate, segment_tiles
from infernel.moe.tuning import NVFP4_ROWS, Nvfp4RowsConfig
from infernel.runtime.plan import Launch, Plan, ceil_div
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


@triton.jit
def _find(
    segments: Segments,
    scale_offsets: Vector,
    row_count: tl.tensor,
    scale_tiles: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """This program's rows, its first column, the rows of their scales, and whether those are in the buffer."""
    TILES_PER_ROW: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    rows, place, origin = locate(segments, tl.program_id(0) // TILES_PER_ROW, row_count, ROWS)
    is_used = rows.matrix < segments.layout.expert_count
    if scale_offsets is not None:
        origin = load_at(scale_offsets, rows.matrix, is_used) & -SCALE_ROWS
    has_scales = is_used & (origin >= 0) & (origin // SCALE_ROWS + place // SCALE_ROWS < scale_tiles)
    return rows, tl.program_id(0) % TILES_PER_ROW * COLUMNS, origin + place + tl.arange(0, ROWS), has_scales


@triton.jit(do_not_specialize=["row_count", "scale_tiles", "source_count"])
def grouped_nvfp4_quantize_kernel(
    x: Rows,
    index: Vector,
    global_scales: Vector,
    segments: Segments,
    scale_offsets: Vector,
    out: Rows,
    scales: tl.tensor,
    row_count: tl.int32,
    scale_tiles: tl.int32,
    source_count: tl.int32,
    FP8: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program quantizes a ROWS x COLUMNS tile of one expert's rows. Memory bandwidth limits it."""
    await_inputs(PDL)
    rows, start, scale_rows, has_scales = _find(segments, scale_offsets, row_count, scale_tiles, WIDTH, ROWS, COLUMNS)
    if has_scales:
        source = rows.rows if index is None else load_at(index, rows.rows, rows.is_row, -1)
        is_source = rows.is_row & (source >= 0) & (source < source_count)
        column = start + tl.arange(0, COLUMNS)
        values = tl.load(row_pointers(x, source, column), is_source[:, None] & (column < WIDTH)[None, :], 0.0)
        gain = load_at(global_scales, rows.matrix, has_scales).to(tl.float32)
        codes, block_scales = encode_nvfp4(values.to(tl.float32), gain, FP8)
        byte = start // 2 + tl.arange(0, COLUMNS // 2)
        tl.store(row_pointers(out, rows.rows, byte), codes, rows.is_row[:, None] & (byte < WIDTH // 2)[None, :])
        block = start // 16 + tl.arange(0, COLUMNS // 16)
        place = scales + 4 * scale_word_offsets(scale_rows, block // 4, WIDTH) + (block % 4)[None, :]
        tl.store(place, block_scales, rows.is_row[:, None] & (block < WIDTH // 16)[None, :])


@triton.jit(do_not_specialize=["row_count", "scale_tiles"])
def grouped_nvfp4_decode_kernel(
    x: Nvfp4,
    segments: Segments,
    scale_offsets: Vector,
    out: Dense,
    row_count: tl.int32,
    scale_tiles: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program decodes a ROWS x COLUMNS tile of one expert's rows to fp16. The bandwidth of its stores limits it."""
    await_inputs(PDL)
    rows, start, scale_rows, has_scales = _find(segments, scale_offsets, row_count, scale_tiles, WIDTH, ROWS, COLUMNS)
    if rows.matrix < segments.layout.expert_count:
        window = Window(0, rows.rows, rows.is_row & has_scales, 0)
        values = load_nvfp4_rows(x, window, scale_rows, start, COLUMNS)
        column = start + tl.arange(0, COLUMNS)
        tl.store(dense_pointers(out, window, column), values, rows.is_row[:, None] & (column < WIDTH)[None, :])


def _launch(
    kernel: Any,
    tiles: Tiles,
    width: int,
    scale_offsets: Tensor | None,
    scales: Tensor,
    arguments: dict[str, Any],
    config: Nvfp4RowsConfig,
) -> Launch:
    shared = {
        "segments": tiles.arguments,
        "scale_offsets": vector_of(scale_offsets),
        "row_count": tiles.row_count,
        "scale_tiles": scales.shape[0] // SCALE_ROWS.value,
        "WIDTH": width,
        "ROWS": config.rows,
        "COLUMNS": config.columns,
    }
    return Launch(kernel, (tiles.most(config.rows) * ceil_div(width, config.columns),), shared | arguments)


def _plan_quantize(call: GroupedQuantizeNvfp4, target: Target, config: Nvfp4RowsConfig) -> Plan:
    tiles = segment_tiles(call.offsets, None, call.out.shape[0], call.global_scales.shape[0])
    arguments = {
        "x": rows_of(call.x),
        "index": vector_of(call.index),
        "global_scales": vector_of(call.global_scales),
        "out": rows_of(call.out),
        "scales": fp8_as_bytes(call.scales),
        "source_count": call.x.shape[0],
        "FP8": fp8_format(call.scales.dtype, target),
    }
    return [
        _launch(
            grouped_nvfp4_quantize_kernel, tiles, call.x.shape[1], call.scale_offsets, call.scales, arguments, config
        )
    ]


def _lower(call: GroupedNvfp4Matmul, target: Target) -> GroupedGemm:
    """Every tile along N reads all of x, so x is decoded just once."""
    tiles = segment_tiles(call.offsets, call.counts, call.x.shape[0], call.weight.shape[0])
    x = nvfp4_operand(call.x, call.x_scales, target)
    weight = nvfp4_operand(call.weight, call.weight_scales, target, is_weight=True)
    decoded = scratch_operand(x.rows, x.k, torch.float16)
    arguments, config = {"x": x.arguments, "out": decoded.arguments}, NVFP4_ROWS[target]
    decoding = _launch(grouped_nvfp4_decode_kernel, tiles, x.k, call.scale_offsets, call.x_scales, arguments, config)
    return GroupedGemm(
        x=decoded,
        weight=weight,
        scales=scales_of(None, call.alphas),
        tiles=tiles,
        options=GroupedOptions(width=weight.rows, integer=False, gain=NVFP4_GAIN),
        out=call.out,
        prologue=(decoding,),
    )


QUANTIZE = Variant(name="portable", configure=NVFP4_ROWS, plan=_plan_quantize)
LARGE_TILES = replace(grouped_kernel.LARGE_TILES, lower=_lower)
PORTABLE = replace(grouped_kernel.PORTABLE, lower=_lower)
