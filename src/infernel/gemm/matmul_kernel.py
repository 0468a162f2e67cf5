"""The matrix product's kernels, for any pair of operands."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infernel.device.operands import (
    Dense,
    Operand,
    Window,
    consecutive,
    dense_operand,
    dense_pointers,
    load_dense,
    prefetch_dense,
    scratch_operand,
)
from infernel.device.packed_operands import load_nvfp4
from infernel.device.pdl import await_inputs
from infernel.gemm import gptq_tiling
from infernel.gemm import tiling as tilings
from infernel.gemm.loop_device import BlockScales, Epilogue, banded, finish, multiply, prefetch_epilogue
from infernel.quant import expand_kernel
from infernel.runtime.plan import Launch, Plan
from infernel.runtime.target import Target
from infernel.runtime.view import Scratch

# Tokens and features to a program of the kernel that adds up a split product.
MERGE_TILE = (4, 128)


@triton.jit
def _windows(
    token_count: tl.tensor,
    FEATURE_COUNT: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    BAND: tl.constexpr,
) -> tl.tuple:
    """This program's tokens and features."""
    FEATURE_TILES: tl.constexpr = (FEATURE_COUNT + FEATURES - 1) // FEATURES
    token_tiles = tl.cdiv(token_count, TOKENS)
    matrix = tl.program_id(0) // (token_tiles * FEATURE_TILES)
    tile = tl.program_id(0) - matrix * (token_tiles * FEATURE_TILES)
    token_tile, feature_tile = banded(tile, token_tiles, FEATURE_TILES, BAND)
    tokens = consecutive(matrix, token_tile * TOKENS, token_count, TOKENS)
    return tokens, consecutive(matrix, feature_tile * FEATURES, FEATURE_COUNT, FEATURES)


@triton.jit
def _sum_pointers(
    sums: tl.tensor,
    tokens: Window,
    features: Window,
    token_count: tl.tensor,
    FEATURE_COUNT: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """Into the first split of `[batch, tokens, splits, features]`."""
    row = tokens.matrix.to(tl.int64) * token_count + tokens.rows
    return sums + (row * (SPLITS * FEATURE_COUNT))[:, None] + features.rows[None, :]


@triton.jit(do_not_specialize=["token_count"])
def matmul_kernel(
    x: tl.tuple,
    weight: tl.tuple,
    block_scales: BlockScales,
    epilogue: Epilogue,
    out: Dense,
    sums: tl.tensor,
    token_count: tl.int32,
    LOAD_X: tl.constexpr,
    LOAD_WEIGHT: tl.constexpr,
    INTEGER: tl.constexpr,
    TILING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program computes a tile of tokens x features, over all of K or over one split of it.

    Reading and decoding the weight limits it for few tokens, and the tensor cores do for many.
    """
    DEPTH: tl.constexpr = x.layout.depth
    FEATURE_COUNT: tl.constexpr = out.layout.depth
    tokens, features = _windows(token_count, FEATURE_COUNT, TILING.tokens, TILING.features, TILING.band)
    if TILING.splits == 1:
        begin, end = 0, DEPTH
    else:
        STEPS: tl.constexpr = (DEPTH + TILING.step - 1) // TILING.step
        begin = tl.program_id(1) * STEPS // TILING.splits * TILING.step
        end = (tl.program_id(1) + 1) * STEPS // TILING.splits * TILING.step
    if PDL:
        prefetch_epilogue(epilogue, tokens, features)
        if TILING.prefetch:
            prefetch_dense(weight, features, begin, TILING.prefetch)
    await_inputs(PDL)
    total = multiply(x, tokens, weight, features, block_scales, begin, end, LOAD_X, LOAD_WEIGHT, INTEGER, TILING)
    mask = tokens.is_row[:, None] & features.is_row[None, :]
    if TILING.splits == 1:
        tl.store(dense_pointers(out, tokens, features.rows), finish(total, epilogue, tokens, features), mask)
    else:
        place = _sum_pointers(sums, tokens, features, token_count, FEATURE_COUNT, TILING.splits)
        tl.store(place + tl.program_id(1) * FEATURE_COUNT, total, mask)


@triton.jit(do_not_specialize=["token_count"])
def merge_kernel(
    sums: tl.tensor,
    epilogue: Epilogue,
    out: Dense,
    token_count: tl.int32,
    SPLITS: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program adds up the splits of a small tile and finishes it. Latency limits it."""
    FEATURE_COUNT: tl.constexpr = out.layout.depth
    tokens, features = _windows(token_count, FEATURE_COUNT, TOKENS, FEATURES, 1)
    place = _sum_pointers(sums, tokens, features, token_count, FEATURE_COUNT, SPLITS)
    mask = tokens.is_row[:, None] & features.is_row[None, :]
    await_inputs(PDL)
    total = tl.load(place, mask)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(place + split * FEATURE_COUNT, mask)
    tl.store(dense_pointers(out, tokens, features.rows), finish(total, epilogue, tokens, features), mask)


def problem_of(
    batch: int, tokens: int, x: Operand, weight: Operand, block_scales: BlockScales | None
) -> tilings.Problem:
    if weight.load is load_dense:
        kind = "dense" if block_scales is None else "block_scaled"
    else:
        kind = "per_element" if weight.per_element else "packed"
    bits = x.stored_bits, weight.stored_bits, 8 * x.dtype.itemsize
    return tilings.Problem(batch, tokens, weight.rows, x.depth, *bits, kind, weight.by_feature)


def plan_product(
    x: Operand,
    weight: Operand,
    epilogue: Epilogue,
    out: Tensor,
    target: Target,
    block_scales: BlockScales | None = None,
) -> Plan:
    if not out.numel():
        return []
    launches = []
    # Every tile of features reads all of x, so x is decoded or gathered just once.
    if x.load is not load_dense or x.per_element:
        x, launch = _expanded(x, is_weight=False)
        launches.append(launch)
    if gptq_tiling.suits(x, weight, out, target):
        return [*launches, *_plan_hopper_gptq(x, weight, epilogue, out, target)]
    if weight.load is load_nvfp4 and x.rows <= gptq_tiling.FEW_TOKENS and tilings.allows_gluon(target):
        from infernel.gemm import few_tokens_nvfp4_kernel

        if few_tokens_nvfp4_kernel.suits(weight, out):
            return [*launches, few_tokens_nvfp4_kernel.launch(x, weight, epilogue, out, target)]
    most_tokens = tilings.SLOW_EXPAND_ABOVE if weight.per_element else tilings.EXPAND_ABOVE
    if weight.load is not load_dense and target.planned_count(x.rows, tilings.INVARIANT_TOKENS) > most_tokens:
        weight, launch = _expanded(weight, is_weight=True)
        launches.append(launch)
    problem = problem_of(out.shape[:-2].numel(), x.rows, x, weight, block_scales)
    if tilings.prefers_hopper_kernel(problem, target):
        from infernel.gemm import hopper_kernel

        if hopper_kernel.suits(x, weight, block_scales, out):
            return [*launches, hopper_kernel.launch(x, weight, block_scales, epilogue, out, target)]
    tiling = tilings.choose_tiling(problem, target)
    sums, merge = _split_sums(problem, tiling.splits, x, epilogue, out, target)
    arguments = {
        "x": x.arguments,
        "weight": weight.arguments,
        "block_scales": block_scales,
        "epilogue": epilogue,
        "out": dense_operand(out, target).arguments,
        "sums": sums,
        "token_count": x.rows,
        "LOAD_X": x.load,
        "LOAD_WEIGHT": weight.load,
        "INTEGER": x.dtype == torch.int8,
        "TILING": tiling,
    }
    grid = tilings.tile_count(problem, tiling.tokens, tiling.features), tiling.splits
    return [*launches, Launch(matmul_kernel, grid, arguments, tiling.warps, tiling.stages), *merge]


def _plan_hopper_gptq(x: Operand, weight: Operand, epilogue: Epilogue, out: Tensor, target: Target) -> Plan:
    from infernel.gemm import few_tokens_kernel, many_tokens_kernel

    if x.rows <= gptq_tiling.FEW_TOKENS:
        return [few_tokens_kernel.launch(x, weight, epilogue, out, target)]
    tiling = gptq_tiling.choose_ring_tiling(x.rows, weight.rows, x.depth, target)
    sums, merge = _split_sums(problem_of(1, x.rows, x, weight, None), tiling.splits, x, epilogue, out, target)
    return [many_tokens_kernel.launch(x, weight, epilogue, out, sums, tiling, target), *merge]


def _split_sums(
    problem: tilings.Problem, splits: int, x: Operand, epilogue: Epilogue, out: Tensor, target: Target
) -> tuple[Scratch | None, Plan]:
    """Where a split product leaves its sums, and the launch that finishes them."""
    if splits == 1:
        return None, []
    sums = Scratch(splits * out.numel(), torch.int32 if x.dtype == torch.int8 else torch.float32)
    arguments = {
        "sums": sums,
        "epilogue": epilogue,
        "out": dense_operand(out, target).arguments,
        "token_count": x.rows,
        "SPLITS": splits,
        "TOKENS": MERGE_TILE[0],
        "FEATURES": MERGE_TILE[1],
    }
    return sums, [Launch(merge_kernel, (tilings.tile_count(problem, *MERGE_TILE),), arguments)]


def _expanded(source: Operand, *, is_weight: bool) -> tuple[Operand, Launch]:
    dense = scratch_operand(source.rows, source.depth, source.dtype)
    is_large = (is_weight or source.rows > 64) and not source.per_element
    tile = expand_kernel.WEIGHT_TILE if is_large else expand_kernel.SMALL_TILE
    return dense, expand_kernel.expand(source, dense.arguments, tile, is_weight=is_weight)
