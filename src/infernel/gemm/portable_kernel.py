"""The GEMM kernel for any pair of operands, on any GPU."""

import torch
import triton
import triton.language as tl

from infernel.device.operands import (
    Dense,
    Window,
    dense_operand,
    dense_pointers,
    prefetch_dense,
)
from infernel.device.pdl import await_inputs
from infernel.gemm.epilogue_device import Epilogue, apply_epilogue, prefetch_epilogue
from infernel.gemm.heuristics import choose_config
from infernel.gemm.lowering import Gemm, lower
from infernel.gemm.mainloop_device import BlockScales, mainloop
from infernel.gemm.scheduler_device import program_windows
from infernel.gemm.split_k_kernel import partial_pointers, plan_split_k
from infernel.gemm.tuning import GemmConfig
from infernel.runtime.plan import Launch, Plan
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


@triton.jit
def prefetch_and_await(
    weight: tl.tuple,
    epilogue: Epilogue,
    m_window: Window,
    n_window: Window,
    begin: tl.tensor,
    CONFIG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """With `release_steps`, the release is left to `mainloop`."""
    if PDL:
        prefetch_epilogue(epilogue, m_window, n_window)
        if CONFIG.prefetch_lines:
            prefetch_dense(weight, n_window, begin, CONFIG.prefetch_lines)
    await_inputs(PDL, CONFIG.release_steps == 0)


@triton.jit(do_not_specialize=["m"])
def gemm_kernel(
    x: tl.tuple,
    weight: tl.tuple,
    block_scales: BlockScales,
    epilogue: Epilogue,
    out: Dense,
    partials: tl.tensor,
    m: tl.int32,
    LOAD_X: tl.constexpr,
    LOAD_WEIGHT: tl.constexpr,
    INTEGER: tl.constexpr,
    CONFIG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program computes a tile of the result, over all of K or over one split of it.

    Reading and decoding the weight limits it for a small M, and the tensor cores do for a large one.
    """
    K: tl.constexpr = x.layout.k
    N: tl.constexpr = out.layout.k
    m_window, n_window = program_windows(m, N, CONFIG.block_m, CONFIG.block_n, CONFIG.group_m)
    if CONFIG.split_k == 1:
        begin, end = 0, K
    else:
        STEPS: tl.constexpr = (K + CONFIG.block_k - 1) // CONFIG.block_k
        begin = tl.program_id(1) * STEPS // CONFIG.split_k * CONFIG.block_k
        end = (tl.program_id(1) + 1) * STEPS // CONFIG.split_k * CONFIG.block_k
    prefetch_and_await(weight, epilogue, m_window, n_window, begin, CONFIG, PDL)
    acc = mainloop(x, m_window, weight, n_window, block_scales, begin, end, LOAD_X, LOAD_WEIGHT, INTEGER, CONFIG, PDL)
    mask = m_window.is_row[:, None] & n_window.is_row[None, :]
    if CONFIG.split_k == 1:
        tl.store(dense_pointers(out, m_window, n_window.rows), apply_epilogue(acc, epilogue, m_window, n_window), mask)
    else:
        place = partial_pointers(partials, m_window, n_window, m, N, CONFIG.split_k)
        tl.store(place + tl.program_id(1) * N, acc, mask)


def _configure(gemm: Gemm, target: Target) -> GemmConfig:
    return choose_config(gemm.problem(), target)


def _plan(gemm: Gemm, target: Target, config: GemmConfig) -> Plan:
    partials, reduction = plan_split_k(gemm, config.split_k, target)
    arguments = {
        "x": gemm.x.arguments,
        "weight": gemm.weight.arguments,
        "block_scales": gemm.block_scales,
        "epilogue": gemm.epilogue,
        "out": dense_operand(gemm.out, target).arguments,
        "partials": partials,
        "m": gemm.m,
        "LOAD_X": gemm.x.load,
        "LOAD_WEIGHT": gemm.weight.load,
        "INTEGER": gemm.x.dtype == torch.int8,
        "CONFIG": config,
    }
    grid = gemm.problem().tile_count(config.block_m, config.block_n), config.split_k
    return [*gemm.prologue, Launch(gemm_kernel, grid, arguments, config.num_warps, config.num_stages), *reduction]


DECODED = Variant(
    name="decoded",
    batch_invariant=False,
    lower=lower,
    defers=Gemm.against_dense_weight,
    configure=lambda gemm, target: _configure(gemm.with_dense_weight(target), target),
    plan=lambda gemm, target, config: _plan(gemm.with_dense_weight(target), target, config),
)
"""For a packed weight, which it decodes into scratch first."""
PORTABLE = Variant(name="portable", lower=lower, configure=_configure, plan=_plan)
