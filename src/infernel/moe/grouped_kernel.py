"""The grouped GEMM kernel, for any format and either way of finding rows, on any GPU."""

from dataclasses import replace

import triton
import triton.language as tl

from infernel.device.activation import glu
from infernel.device.operands import Window, consecutive, prefetch_dense
from infernel.device.pdl import await_inputs
from infernel.device.strided import Heads, Rows, heads_of, row_pointers, rows_of
from infernel.gemm.heuristics import WeightKind, against_large_tiles, large_tile
from infernel.gemm.mainloop_device import BlockScales, mainloop, mainloop_of_two_blocks
from infernel.gemm.scheduler_device import swizzle_tile
from infernel.gemm.tuning import GemmConfig
from infernel.moe.heuristics import MAX_BLOCK_M, grouped_config, usual_grouped_tile
from infernel.moe.lowering import GroupedGemm, Scales, lower_grouped
from infernel.moe.pairs_device import pair_pointers
from infernel.runtime.plan import Launch, Plan, ceil_div
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


@triton.jit
def gate_and_up(expert: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> Window:
    """COLUMNS rows of the gate, followed by the same ones of `up`."""
    lane = tl.arange(0, 2 * COLUMNS)
    column = first + lane % COLUMNS
    return Window(expert, lane // COLUMNS * WIDTH + column, column < WIDTH, first)


@triton.jit
def _weight_rows(expert: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr, OPTIONS: tl.constexpr) -> Window:
    """For COLUMNS columns of the result."""
    if OPTIONS.activation is None:
        return consecutive(expert, first, OPTIONS.width, COLUMNS)
    elif OPTIONS.interleaved:
        return consecutive(expert, 2 * first, 2 * OPTIONS.width, 2 * COLUMNS)
    else:
        return gate_and_up(expert, first, OPTIONS.width, COLUMNS)


@triton.jit
def _scaled(acc: tl.tensor, scales: Scales, rows: Window, n_window: Window, OPTIONS: tl.constexpr) -> tl.tensor:
    result = acc.to(tl.float32) * OPTIONS.gain
    if scales.weight is not None:
        place = n_window.matrix.to(tl.int64) * scales.expert_stride + n_window.rows.to(tl.int64) * scales.n_stride
        result *= tl.load(scales.weight + place, n_window.is_row, 0).to(tl.float32)[None, :]
    if scales.x is not None:
        row = (rows.rows // OPTIONS.rows_per_scale).to(tl.int64)
        result *= tl.load(scales.x + row * scales.x_stride, rows.is_row, 0).to(tl.float32)[:, None]
    return result


@triton.jit
def _with_bias(acc: tl.tensor, bias: Rows, n_window: Window) -> tl.tensor:
    if bias is not None:
        pointers = row_pointers(bias, n_window.matrix + tl.arange(0, 1), n_window.rows)
        acc += tl.load(pointers, n_window.is_row[None, :], 0).to(tl.float32)
    return acc


@triton.jit
def _store(out: Rows, rows: Window, columns: Window, values: tl.tensor) -> None:
    tl.store(row_pointers(out, rows.rows, columns.rows), values, rows.is_row[:, None] & columns.is_row[None, :])


@triton.jit(do_not_specialize=["row_count", "tile_count"])
def grouped_gemm_kernel(
    x: tl.tuple,
    weight: tl.tuple,
    block_scales: BlockScales,
    scales: Scales,
    bias: Rows,
    pair_weights: Heads,
    tiles: tl.tuple,
    out: Rows,
    row_count: tl.int32,
    tile_count: tl.int32,
    FIND: tl.constexpr,
    GUESS: tl.constexpr,
    LOAD_X: tl.constexpr,
    LOAD_WEIGHT: tl.constexpr,
    OPTIONS: tl.constexpr,
    CONFIG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program computes a tile of one expert's result, over all of K.

    Reading the weight limits it while experts have few rows, and the tensor cores do when they have many.
    """
    K: tl.constexpr = x.layout.k
    WIDTH: tl.constexpr = OPTIONS.width
    COLUMNS: tl.constexpr = CONFIG.block_n if OPTIONS.activation is None else CONFIG.block_n // 2
    tile, column_tile = swizzle_tile(tl.program_id(0), tile_count, (WIDTH + COLUMNS - 1) // COLUMNS, CONFIG.group_m)
    if PDL and GUESS is not None and CONFIG.prefetching_programs > 0:
        if tl.program_id(0) < CONFIG.prefetching_programs:
            likely = _weight_rows(GUESS(tiles, tile, CONFIG.block_m), column_tile * COLUMNS, COLUMNS, OPTIONS)
            prefetch_dense(weight, likely, 0, CONFIG.prefetch_lines)
    await_inputs(PDL)
    is_used, rows = FIND(tiles, tile, row_count, CONFIG.block_m)
    if not is_used:
        return
    expert, first = rows.matrix, column_tile * COLUMNS
    columns = consecutive(expert, first, WIDTH, COLUMNS)
    if OPTIONS.may_lack_expert:
        if expert < 0:
            _store(out, rows, columns, tl.zeros((CONFIG.block_m, COLUMNS), tl.float32))
            return
    x_rows = Window(0, rows.rows // OPTIONS.rows_per_x, rows.is_row, 0)
    if OPTIONS.activation is not None and not OPTIONS.interleaved and block_scales is not None:
        ups = consecutive(expert, WIDTH + first, 2 * WIDTH, COLUMNS)
        gate, up = mainloop_of_two_blocks(
            x, x_rows, weight, columns, ups, block_scales, 0, K, LOAD_X, LOAD_WEIGHT, CONFIG
        )
        result = glu(_with_bias(gate, bias, columns), _with_bias(up, bias, ups), OPTIONS.activation, OPTIONS.limit)
    else:
        n_window = _weight_rows(expert, first, COLUMNS, OPTIONS)
        acc = mainloop(x, x_rows, weight, n_window, block_scales, 0, K, LOAD_X, LOAD_WEIGHT, OPTIONS.integer, CONFIG)
        result = _with_bias(_scaled(acc, scales, rows, n_window, OPTIONS), bias, n_window)
        if OPTIONS.activation is not None:
            if OPTIONS.interleaved:
                gate, up = result.reshape(CONFIG.block_m, COLUMNS, 2).split()
            else:
                gate, up = result.reshape(CONFIG.block_m, 2, COLUMNS).permute(0, 2, 1).split()
            result = glu(gate, up, OPTIONS.activation, OPTIONS.limit)
    if pair_weights is not None:
        factors = tl.load(pair_pointers(pair_weights, rows.rows, OPTIONS.top_k), rows.is_row, 0)
        result *= factors.to(tl.float32)[:, None]
    _store(out, rows, columns, result)


def plan_grouped(gemm: GroupedGemm, target: Target, config: GemmConfig) -> Plan:
    tile_count = gemm.tiles.most(config.block_m)
    arguments = {
        "x": gemm.x.arguments,
        "weight": gemm.weight.arguments,
        "block_scales": gemm.block_scales,
        "scales": gemm.scales,
        "bias": rows_of(gemm.bias),
        "pair_weights": heads_of(gemm.pair_weights),
        "tiles": gemm.tiles.arguments,
        "out": rows_of(gemm.out),
        "row_count": gemm.tiles.row_count,
        "tile_count": tile_count,
        "FIND": gemm.tiles.find,
        "GUESS": gemm.tiles.guess,
        "LOAD_X": gemm.x.load,
        "LOAD_WEIGHT": gemm.weight.load,
        "OPTIONS": gemm.options,
        "CONFIG": config,
    }
    columns = config.block_n if gemm.options.activation is None else config.block_n // 2
    grid = (tile_count * ceil_div(gemm.options.width, columns),)
    return [*gemm.prologue, Launch(grouped_gemm_kernel, grid, arguments, config.num_warps, config.num_stages)]


def usual_config(gemm: GroupedGemm, target: Target) -> GemmConfig:
    problem = gemm.problem(target)
    return grouped_config(usual_grouped_tile(problem, gemm.options.activation is not None, target), problem, target)


def _declines_large(gemm: GroupedGemm, target: Target) -> str | None:
    problem = gemm.problem(target)
    if problem.kind == WeightKind.PER_ELEMENT:
        return "group_size is not a multiple of 16"
    return "x is fp32" if problem.mma_bits == 32 else None


def _large_config(gemm: GroupedGemm, target: Target) -> GemmConfig:
    problem = replace(gemm.problem(target), m=MAX_BLOCK_M)
    return grouped_config(large_tile(problem, target), problem, target)


LARGE_TILES = Variant(
    name="large_tiles",
    batch_invariant=False,
    lower=lower_grouped,
    declines=_declines_large,
    defers=lambda gemm, target: against_large_tiles(gemm.problem(target), target),
    configure=_large_config,
    plan=plan_grouped,
)
"""On the tiles that only sm_90 and sm_100 hold."""
PORTABLE = Variant(name="portable", lower=lower_grouped, configure=usual_config, plan=plan_grouped)
