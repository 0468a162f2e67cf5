"""The kernel that quantizes rows or groups to 8 bits, alone or after a norm or an activation."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from infernel.device.absmax import Scheme, encode, scale_for, store_scales
from infernel.device.activation import activate
from infernel.device.fp8 import fp8_as_bytes, fp8_format
from infernel.device.pdl import await_inputs
from infernel.device.strided import Rows, row_pointers, rows_of
from infernel.quant.absmax import Quantize
from infernel.quant.fused import GatedActivationAndQuantize, RmsNormAndQuantize
from infernel.runtime.plan import Launch, Plan, ceil_div, clamp, next_power_of_2
from infernel.runtime.target import Feature, Target

# The widest tile that stays in registers.
MAX_COLUMNS = 16384
# Small groups and narrow rows share a program up to this many elements.
MIN_TILE = 4096
ELEMENTS_PER_WARP = 1024
MAX_WARPS = 16
# While there are too few programs to fill the GPU, latency is all that counts, so each thread takes fewer elements.
FEW_ELEMENTS_PER_WARP = 256
FEW_MAX_WARPS = 32
FEW_MIN_TILE = 1024


@dataclass(frozen=True)
class Shape:
    width: int
    group_size: int
    rows: int
    groups: int
    lanes: int
    """A tile is `rows` x `groups` x `lanes`. A group that is larger than `lanes` takes several."""
    groups_per_program: int


@dataclass(frozen=True)
class Fusion:
    activation: str | None = None
    up_start: int = 0
    weight_offset: float = 0.0


@triton.jit
def _columns(first_group: tl.tensor, start: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """A tile's columns, from `start` within each group, and which of them exist."""
    index = tl.arange(0, SHAPE.groups * SHAPE.lanes)
    if SHAPE.group_size == SHAPE.width:
        return start + index, start + index < SHAPE.width
    elif SHAPE.group_size == SHAPE.lanes:
        column = first_group * SHAPE.group_size + index
        return column, column < SHAPE.width
    else:
        lane = start + index % SHAPE.lanes
        column = (first_group + index // SHAPE.lanes) * SHAPE.group_size + lane
        return column, (lane < SHAPE.group_size) & (column < SHAPE.width)


@triton.jit
def _load(x: Rows, other: Rows, row: tl.tensor, column: tl.tensor, mask: tl.tensor, FUSION: tl.constexpr) -> tl.tensor:
    """`other` is the activation's `up`, or the norm's residual."""
    z = tl.load(row_pointers(x, row, column), mask, 0.0).to(tl.float32)
    if other is not None:
        second = tl.load(row_pointers(other, row, FUSION.up_start + column), mask, 0.0).to(tl.float32)
        z = z + second if FUSION.activation is None else activate(z, FUSION.activation) * second
    return z


@triton.jit
def _gain(weight: Rows, column: tl.tensor, is_column: tl.tensor, FUSION: tl.constexpr) -> tl.tensor:
    gain = tl.load(row_pointers(weight, tl.zeros((1,), tl.int32), column), is_column[None, :], 0.0).to(tl.float32)
    return gain if FUSION.weight_offset == 0 else gain + FUSION.weight_offset


@triton.jit(do_not_specialize=["row_count"])
def quantize_kernel(
    x: Rows,
    other: Rows,
    weight: Rows,
    out: Rows,
    scales: Rows,
    row_count: tl.int64,
    eps: tl.float32,
    SHAPE: tl.constexpr,
    FUSION: tl.constexpr,
    SCHEME: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program quantizes some groups of some rows; with a norm, whole rows. Memory bandwidth limits it.

    Values are read once, and again only for a group or a normalised row that is too wide for the registers.
    """
    await_inputs(PDL)
    GROUP_COUNT: tl.constexpr = SHAPE.width // SHAPE.group_size
    PROGRAMS_PER_ROW: tl.constexpr = (GROUP_COUNT + SHAPE.groups_per_program - 1) // SHAPE.groups_per_program
    COLUMNS: tl.constexpr = SHAPE.groups * SHAPE.lanes
    TILE: tl.constexpr = (SHAPE.rows, SHAPE.groups, SHAPE.lanes)
    WIDE_GROUP: tl.constexpr = SHAPE.group_size > SHAPE.lanes
    WIDE_ROW: tl.constexpr = WIDE_GROUP or SHAPE.groups_per_program > SHAPE.groups
    row = (tl.program_id(0) // PROGRAMS_PER_ROW).to(tl.int64) * SHAPE.rows + tl.arange(0, SHAPE.rows)
    is_row = row < row_count
    if weight is not None and WIDE_ROW:
        squares = tl.zeros((SHAPE.rows, COLUMNS), tl.float32)
        for start in range(0, SHAPE.width, COLUMNS):
            column = start + tl.arange(0, COLUMNS)
            z = _load(x, other, row, column, is_row[:, None] & (column < SHAPE.width)[None, :], FUSION)
            squares += z * z
        wide_factor = tl.rsqrt(tl.sum(squares, 1) / SHAPE.width + eps)[:, None]
    for offset in range(0, SHAPE.groups_per_program, SHAPE.groups):
        first_group = tl.program_id(0) % PROGRAMS_PER_ROW * SHAPE.groups_per_program + offset
        peak = tl.zeros((SHAPE.rows, SHAPE.groups), tl.float32)
        if WIDE_GROUP:
            for start in range(0, SHAPE.group_size, SHAPE.lanes):
                column, is_column = _columns(first_group, start, SHAPE)
                z = _load(x, other, row, column, is_row[:, None] & is_column[None, :], FUSION)
                if weight is not None:
                    z = z * wide_factor * _gain(weight, column, is_column, FUSION)
                peak = tl.maximum(peak, tl.max(tl.abs(z).reshape(TILE), 2))
        for start in range(0, SHAPE.group_size, SHAPE.lanes):
            column, is_column = _columns(first_group, start, SHAPE)
            mask = is_row[:, None] & is_column[None, :]
            z = _load(x, other, row, column, mask, FUSION)
            if weight is not None:
                gain = _gain(weight, column, is_column, FUSION)
                if other is not None:
                    tl.store(row_pointers(other, row, column), z, mask)
                factor = wide_factor if WIDE_ROW else tl.rsqrt(tl.sum(z * z, 1) / SHAPE.width + eps)[:, None]
                z = z * factor * gain
            values = z.reshape(TILE)
            scale = scale_for(peak if WIDE_GROUP else tl.max(tl.abs(values), 2), SCHEME)
            codes = encode(values, scale[:, :, None], SCHEME)
            tl.store(row_pointers(out, row, column), codes.reshape(SHAPE.rows, COLUMNS), mask)
            store_scales(scales, row, first_group + tl.arange(0, SHAPE.groups), scale, is_row, GROUP_COUNT)


def choose_shape(width: int, group_size: int, whole_rows: bool, min_tile: int) -> Shape:
    count = width // group_size
    lanes = next_power_of_2(group_size) if group_size <= MAX_COLUMNS else MAX_COLUMNS // 2
    groups = clamp((MAX_COLUMNS if whole_rows else min_tile) // lanes, 1, next_power_of_2(count))
    rows = max(1, min_tile // (groups * lanes))
    return Shape(width, group_size, rows, groups, lanes, max(count, groups) if whole_rows else groups)


def plan(call: Quantize, target: Target) -> Plan:
    width = call.out.shape[-1]
    row_count = call.out.numel() // width
    is_few = target.planned_count(row_count, 1) <= target.sm_count
    is_norm = isinstance(call, RmsNormAndQuantize)
    shape = choose_shape(width, call.group_size or width, is_norm, FEW_MIN_TILE if is_few else MIN_TILE)
    options = call.low, call.high, call.min_peak, call.group_size is not None, call.truncate, call.power_of_two
    arguments = {
        "x": rows_of(call.x),
        "out": rows_of(call.out, fp8_as_bytes(call.out)),
        "scales": rows_of(call.scales),
        "row_count": row_count,
        "SHAPE": shape,
        "SCHEME": Scheme(fp8_format(call.out.dtype, target), *options, has_fma=target.has(Feature.PTX)),
        **_fusion_arguments(call, width),
    }
    programs = ceil_div(row_count, shape.rows) * ceil_div(width // shape.group_size, shape.groups_per_program)
    per_warp, most = (FEW_ELEMENTS_PER_WARP, FEW_MAX_WARPS) if is_few else (ELEMENTS_PER_WARP, MAX_WARPS)
    # AMD's warps are twice as wide.
    warps = clamp(shape.rows * shape.groups * shape.lanes // per_warp, 1, most if target.has(Feature.PTX) else 16)
    return [Launch(quantize_kernel, (programs,), arguments, warps)]


def _fusion_arguments(call: Quantize, width: int) -> dict[str, Any]:
    other, weight, eps, fusion = None, None, 0.0, Fusion()
    if isinstance(call, RmsNormAndQuantize):
        other, weight, eps, fusion = call.residual, call.weight, call.eps, Fusion(weight_offset=call.weight_offset)
    elif isinstance(call, GatedActivationAndQuantize):
        other, up_start = (call.x, width) if call.up is None else (call.up, 0)
        fusion = Fusion(call.activation, up_start)
    return {"other": rows_of(other), "weight": rows_of(weight), "eps": eps, "FUSION": fusion}
