"""The kernel that quantizes rows or groups to 8 bits, alone or after a norm or an activation."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from infernel.device.absmax import Scheme, encode, scale_for, store_scales
from infernel.device.activation import activate
from infernel.device.fp8 import fp8_as_bytes, fp8_format
from infernel.device.norm import await_norm_inputs
from infernel.device.pdl import release_and_await
from infernel.device.strided import Rows, row_pointers, rows_of
from infernel.quant.absmax import Quantize
from infernel.quant.fused import GatedActivationAndQuantize, RmsNormAndQuantize
from infernel.quant.tuning import QUANTIZE, QUANTIZE_SMALL_BATCH, QuantizeConfig
from infernel.runtime.plan import Launch, Plan, ceil_div, clamp, next_power_of_2
from infernel.runtime.target import Feature, Target
from infernel.runtime.variants import Variant

MAX_THREADS = 1024


@dataclass(frozen=True, kw_only=True)
class Tiling:
    width: int
    group_size: int
    rows: int
    groups: int
    lanes: int
    """A tile is `rows` x `groups` x `lanes`. A group that is larger than `lanes` takes several."""
    groups_per_program: int


@dataclass(frozen=True, kw_only=True)
class Fusion:
    activation: str | None = None
    up_start: int = 0
    weight_offset: float = 0.0


@triton.jit
def _columns(first_group: tl.tensor, start: tl.tensor, TILING: tl.constexpr) -> tl.tuple:
    """A tile's columns, from `start` within each group, and which of them exist."""
    index = tl.arange(0, TILING.groups * TILING.lanes)
    if TILING.group_size == TILING.width:
        return start + index, start + index < TILING.width
    elif TILING.group_size == TILING.lanes:
        column = first_group * TILING.group_size + index
        return column, column < TILING.width
    else:
        lane = start + index % TILING.lanes
        column = (first_group + index // TILING.lanes) * TILING.group_size + lane
        return column, (lane < TILING.group_size) & (column < TILING.width)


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
    TILING: tl.constexpr,
    FUSION: tl.constexpr,
    SCHEME: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program quantizes some groups of some rows; with a norm, whole rows. Memory bandwidth limits it.

    Values are read once, and again only for a group or a normalised row that is too wide for the registers.
    """
    GROUP_COUNT: tl.constexpr = TILING.width // TILING.group_size
    PROGRAMS_PER_ROW: tl.constexpr = (GROUP_COUNT + TILING.groups_per_program - 1) // TILING.groups_per_program
    COLUMNS: tl.constexpr = TILING.groups * TILING.lanes
    TILE: tl.constexpr = (TILING.rows, TILING.groups, TILING.lanes)
    WIDE_GROUP: tl.constexpr = TILING.group_size > TILING.lanes
    WIDE_ROW: tl.constexpr = WIDE_GROUP or TILING.groups_per_program > TILING.groups
    row = (tl.program_id(0) // PROGRAMS_PER_ROW).to(tl.int64) * TILING.rows + tl.arange(0, TILING.rows)
    is_row = row < row_count
    if weight is None:
        release_and_await(PDL)
    else:
        await_norm_inputs(weight, other, row, row_count, COLUMNS, PDL)
    if weight is not None and WIDE_ROW:
        squares = tl.zeros((TILING.rows, COLUMNS), tl.float32)
        for start in range(0, TILING.width, COLUMNS):
            column = start + tl.arange(0, COLUMNS)
            z = _load(x, other, row, column, is_row[:, None] & (column < TILING.width)[None, :], FUSION)
            squares += z * z
        wide_factor = tl.rsqrt(tl.sum(squares, 1) / TILING.width + eps)[:, None]
    for offset in range(0, TILING.groups_per_program, TILING.groups):
        first_group = tl.program_id(0) % PROGRAMS_PER_ROW * TILING.groups_per_program + offset
        amax = tl.zeros((TILING.rows, TILING.groups), tl.float32)
        if WIDE_GROUP:
            for start in range(0, TILING.group_size, TILING.lanes):
                column, is_column = _columns(first_group, start, TILING)
                z = _load(x, other, row, column, is_row[:, None] & is_column[None, :], FUSION)
                if weight is not None:
                    z = z * wide_factor * _gain(weight, column, is_column, FUSION)
                amax = tl.maximum(amax, tl.max(tl.abs(z).reshape(TILE), 2))
        for start in range(0, TILING.group_size, TILING.lanes):
            column, is_column = _columns(first_group, start, TILING)
            mask = is_row[:, None] & is_column[None, :]
            z = _load(x, other, row, column, mask, FUSION)
            if weight is not None:
                gain = _gain(weight, column, is_column, FUSION)
                if other is not None:
                    tl.store(row_pointers(other, row, column), z, mask)
                factor = wide_factor if WIDE_ROW else tl.rsqrt(tl.sum(z * z, 1) / TILING.width + eps)[:, None]
                z = z * factor * gain
            values = z.reshape(TILE)
            scale = scale_for(amax if WIDE_GROUP else tl.max(tl.abs(values), 2), SCHEME)
            codes = encode(values, scale[:, :, None], SCHEME)
            tl.store(row_pointers(out, row, column), codes.reshape(TILING.rows, COLUMNS), mask)
            store_scales(scales, row, first_group + tl.arange(0, TILING.groups), scale, is_row, GROUP_COUNT)


def _tiling(width: int, group_size: int, whole_rows: bool, config: QuantizeConfig) -> Tiling:
    count = width // group_size
    lanes = next_power_of_2(group_size) if group_size <= config.max_columns else config.max_columns // 2
    groups = clamp((config.max_columns if whole_rows else config.min_tile) // lanes, 1, next_power_of_2(count))
    return Tiling(
        width=width,
        group_size=group_size,
        rows=max(1, config.min_tile // (groups * lanes)),
        groups=groups,
        lanes=lanes,
        groups_per_program=max(count, groups) if whole_rows else groups,
    )


def scheme_of(call: Quantize, target: Target) -> Scheme:
    return Scheme(
        fp8=fp8_format(call.out.dtype, target),
        low=call.low,
        high=call.high,
        min_peak=call.min_peak,
        divides=call.group_size is not None,
        truncate=call.truncate,
        power_of_two=call.power_of_two,
        has_fma=target.has(Feature.PTX),
    )


def _configure(call: Quantize, target: Target) -> QuantizeConfig:
    is_small = target.planned_count(call.out.shape[:-1].numel(), 1) <= target.sm_count
    return (QUANTIZE_SMALL_BATCH if is_small else QUANTIZE)[target]


def _plan(
    call: Quantize,
    target: Target,
    config: QuantizeConfig,
    fusion: Fusion | None = None,
    other: Tensor | None = None,
    weight: Tensor | None = None,
    eps: float = 0.0,
) -> Plan:
    row_count, width = call.out.shape[:-1].numel(), call.out.shape[-1]
    tiling = _tiling(width, call.group_size or width, weight is not None, config)
    arguments = {
        "x": rows_of(call.x),
        "other": rows_of(other),
        "weight": rows_of(weight),
        "out": rows_of(call.out, fp8_as_bytes(call.out)),
        "scales": rows_of(call.scales),
        "row_count": row_count,
        "eps": eps,
        "TILING": tiling,
        "FUSION": fusion or Fusion(),
        "SCHEME": scheme_of(call, target),
    }
    programs = ceil_div(row_count, tiling.rows) * ceil_div(width // tiling.group_size, tiling.groups_per_program)
    max_warps = min(config.max_warps, MAX_THREADS // target.warp_size)
    warps = clamp(tiling.rows * tiling.groups * tiling.lanes // config.elements_per_warp, 1, max_warps)
    return [Launch(quantize_kernel, (programs,), arguments, warps)]


def _plan_after_norm(call: RmsNormAndQuantize, target: Target, config: QuantizeConfig) -> Plan:
    return _plan(call, target, config, Fusion(weight_offset=call.weight_offset), call.residual, call.weight, call.eps)


def _plan_after_activation(call: GatedActivationAndQuantize, target: Target, config: QuantizeConfig) -> Plan:
    up, up_start = (call.x, call.out.shape[-1]) if call.up is None else (call.up, 0)
    return _plan(call, target, config, Fusion(activation=call.activation, up_start=up_start), up)


PORTABLE = Variant(name="portable", configure=_configure, plan=_plan)
PORTABLE_AFTER_NORM = Variant(name="portable", configure=_configure, plan=_plan_after_norm)
PORTABLE_AFTER_ACTIVATION = Variant(name="portable", configure=_configure, plan=_plan_after_activation)
