"""Split-K's second kernel. The partial sums are `[batch, M, splits, N]`, and are added in a fixed order."""

import torch
import triton
import triton.language as tl

from infernel.device.operands import Dense, Window, dense_operand, dense_pointers
from infernel.device.pdl import release_and_await
from infernel.gemm.epilogue_device import Epilogue, apply_epilogue
from infernel.gemm.lowering import Gemm
from infernel.gemm.scheduler_device import program_windows
from infernel.gemm.tuning import SPLIT_K_REDUCE
from infernel.runtime.plan import Launch, Plan
from infernel.runtime.target import Target
from infernel.runtime.view import Scratch


@triton.jit
def partial_pointers(
    partials: tl.tensor, m_window: Window, n_window: Window, m: tl.tensor, N: tl.constexpr, SPLIT_K: tl.constexpr
) -> tl.tensor:
    """Into the first split."""
    row = m_window.matrix.to(tl.int64) * m + m_window.rows
    return partials + (row * (SPLIT_K * N))[:, None] + n_window.rows[None, :]


@triton.jit
def sum_of_splits(place: tl.tensor, mask: tl.tensor, N: tl.constexpr, SPLIT_K: tl.constexpr) -> tl.tensor:
    acc = tl.load(place, mask)
    for split in tl.static_range(1, SPLIT_K):
        acc += tl.load(place + split * N, mask)
    return acc


@triton.jit(do_not_specialize=["m"])
def split_k_reduce_kernel(
    partials: tl.tensor,
    epilogue: Epilogue,
    out: Dense,
    m: tl.int32,
    SPLIT_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program adds up the splits of a small tile and applies the epilogue. Latency limits it."""
    N: tl.constexpr = out.layout.k
    m_window, n_window = program_windows(m, N, BLOCK_M, BLOCK_N, 1)
    place = partial_pointers(partials, m_window, n_window, m, N, SPLIT_K)
    mask = m_window.is_row[:, None] & n_window.is_row[None, :]
    release_and_await(PDL)
    acc = sum_of_splits(place, mask, N, SPLIT_K)
    tl.store(dense_pointers(out, m_window, n_window.rows), apply_epilogue(acc, epilogue, m_window, n_window), mask)


def plan_split_k(gemm: Gemm, split_k: int, target: Target) -> tuple[Scratch | None, Plan]:
    """Where the GEMM leaves its partial sums, and the launch that reduces them. Neither, if K is not split."""
    if split_k == 1:
        return None, []
    config, problem = SPLIT_K_REDUCE[target], gemm.problem()
    dtype = torch.int32 if gemm.x.dtype == torch.int8 else torch.float32
    partials = Scratch(gemm.m * (problem.batch * split_k * gemm.n), dtype)
    arguments = {
        "partials": partials,
        "epilogue": gemm.epilogue,
        "out": dense_operand(gemm.out, target).arguments,
        "m": gemm.m,
        "SPLIT_K": split_k,
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
    }
    is_early = target.planned_count(problem.m, 1) <= config.early_release_m
    grid = (problem.tile_count(config.block_m, config.block_n),)
    return partials, [Launch(split_k_reduce_kernel, grid, arguments, releases_early=is_early)]
