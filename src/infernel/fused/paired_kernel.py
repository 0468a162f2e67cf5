"""GEMMs whose epilogue combines the result's columns in pairs: a gate with its `up`, or two channels that rope turns.

A tile gathers both rows of the weight for each of its pairs, so no weight is repacked.
"""

from dataclasses import replace
from typing import Any

import triton
import triton.language as tl

from infernel.cache.write_kernel import cache_arguments
from infernel.device.activation import activate
from infernel.device.operands import Dense, Window, load_dense
from infernel.device.paged_cache import Cache, store_in_cache
from infernel.device.slots import load_slots
from infernel.device.strided import (
    Heads,
    Rows,
    Vector,
    head_pointers,
    heads_of,
    load_at,
    row_pointers,
    rows_of,
    vector_of,
)
from infernel.fused.ops import MatmulAndActivation, MatmulAndRope
from infernel.fused.steps_plan import Unfused
from infernel.gemm.epilogue_device import Epilogue, apply_epilogue
from infernel.gemm.mainloop_device import mainloop
from infernel.gemm.portable_kernel import gemm_kernel, prefetch_and_await
from infernel.gemm.scheduler_device import program_windows
from infernel.gemm.tuning import GEMM
from infernel.runtime.plan import Plan
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant
from infernel.runtime.view import scratch_tensor


@triton.jit
def _paired_windows(m: tl.tensor, N: tl.constexpr, APART: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """Along M and N, and the tile's first pair. A pair's rows are APART, within a run of twice that many."""
    PAIRS: tl.constexpr = CONFIG.block_n // 2
    m_window, plain = program_windows(m, N, CONFIG.block_m, CONFIG.block_n, CONFIG.group_m)
    lane, first = tl.arange(0, CONFIG.block_n), plain.first // 2
    pair = first + lane % PAIRS
    rows = pair // APART * (2 * APART) + pair % APART + lane // PAIRS * APART
    return m_window, Window(0, rows, pair < N // 2, 0), first


@triton.jit
def _halves(result: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """Rounded, as between two calls."""
    first, second = result.to(DTYPE).reshape(result.shape[0], 2, result.shape[1] // 2).permute(0, 2, 1).split()
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit(do_not_specialize=["m"])
def gemm_and_activation_kernel(
    x: Dense,
    weight: Dense,
    epilogue: Epilogue,
    out: Rows,
    m: tl.int32,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INTEGER: tl.constexpr,
    CONFIG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program computes a tile of gates and of `up` over all of K, and stores their product. Memory limits it."""
    m_window, n_window, first = _paired_windows(m, 2 * WIDTH, WIDTH, CONFIG)
    prefetch_and_await(weight, epilogue, m_window, n_window, 0, CONFIG, PDL)
    acc = mainloop(x, m_window, weight, n_window, None, 0, x.layout.k, load_dense, load_dense, INTEGER, CONFIG, PDL)
    gate, up = _halves(apply_epilogue(acc, epilogue, m_window, n_window), out.pointer.dtype.element_ty)
    column = first + tl.arange(0, gate.shape[1])
    mask = m_window.is_row[:, None] & (column < WIDTH)[None, :]
    tl.store(row_pointers(out, m_window.rows, column), activate(gate, ACTIVATION) * up, mask)


@triton.jit(do_not_specialize=["m", "capacity"])
def gemm_and_rope_kernel(
    x: Dense,
    weight: Dense,
    epilogue: Epilogue,
    cos_sin: Rows,
    positions: Vector,
    key_cache: Cache,
    value_cache: Cache,
    slots: Vector,
    out: Heads,
    m: tl.int32,
    capacity: tl.int64,
    HEADS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    INTEGER: tl.constexpr,
    CONFIG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program computes some pairs of one head over all of K, and stores them where they go. Memory limits it."""
    KEYS: tl.constexpr = key_cache.geometry
    HALF: tl.constexpr = KEYS.head_size // 2
    APART: tl.constexpr = 1 if INTERLEAVED else HALF
    DTYPE: tl.constexpr = out.pointer.dtype.element_ty
    m_window, n_window, first = _paired_windows(m, (HEADS + 2 * KEYS.heads) * KEYS.head_size, APART, CONFIG)
    prefetch_and_await(weight, epilogue, m_window, n_window, 0, CONFIG, PDL)
    token, is_token = m_window.rows, m_window.is_row
    position = load_at(positions, token, is_token)
    slot, stored = load_slots(slots, token, is_token, capacity)
    acc = mainloop(x, m_window, weight, n_window, None, 0, x.layout.k, load_dense, load_dense, INTEGER, CONFIG, PDL)
    head, angle = first // HALF, first % HALF + tl.arange(0, CONFIG.block_n // 2)
    cos = tl.load(row_pointers(cos_sin, position, angle), is_token[:, None]).to(tl.float32)
    sin = tl.load(row_pointers(cos_sin, position, HALF + angle), is_token[:, None]).to(tl.float32)
    a, b = _halves(apply_epilogue(acc, epilogue, m_window, n_window), DTYPE)
    if head < HEADS + KEYS.heads:
        a, b = a * cos - b * sin, b * cos + a * sin
    heads = head + tl.zeros_like(token)
    for side in tl.static_range(2):
        column, values = angle * (2 if INTERLEAVED else 1) + side * APART, (b if side else a).to(DTYPE)
        if head < HEADS:
            tl.store(head_pointers(out, token, heads, column), values, is_token[:, None])
        elif head < HEADS + KEYS.heads:
            store_in_cache(key_cache, slot, heads - HEADS, column, values, stored[:, None])
        else:
            store_in_cache(value_cache, slot, heads - (HEADS + KEYS.heads), column, values, stored[:, None])


def _declines(unfused: Unfused[Any], target: Target) -> str | None:
    if unfused.call.weight_zeros is not None or unfused.call.group_size is not None:
        return "weight has scales for groups"
    launch, most = unfused.gemm_launches[-1], GEMM[target].small_m
    if launch.kernel is not gemm_kernel or launch.arguments["CONFIG"].block_m > most:
        return f"the GEMM splits K, or has more than {most} rows"
    return None


def _declines_rope(unfused: Unfused[MatmulAndRope], target: Target) -> str | None:
    if reason := _declines(unfused, target):
        return reason
    size, tile = unfused.call.out.shape[2], unfused.gemm_launches[-1].arguments["CONFIG"].block_n
    if unfused.call.cos_sin.shape[1] != size or size % tile:
        return f"rope does not turn whole heads, of a multiple of {tile}"
    return None


def _plan_activation(unfused: Unfused[MatmulAndActivation], target: Target, config: None) -> Plan:
    call, launch = unfused.call, unfused.gemm_launches[-1]
    arguments = {"out": rows_of(call.out), "WIDTH": call.out.shape[1], "ACTIVATION": call.activation}
    return [replace(launch, kernel=gemm_and_activation_kernel, arguments=launch.arguments | arguments)]


def _plan_rope(unfused: Unfused[MatmulAndRope], target: Target, config: None) -> Plan:
    call, launch = unfused.call, unfused.gemm_launches[-1]
    _, write = call.steps(scratch_tensor)[1].steps()
    arguments = cache_arguments(write, target) | {
        "cos_sin": rows_of(call.cos_sin),
        "positions": vector_of(call.positions),
        "out": heads_of(call.out),
        "HEADS": call.out.shape[1],
        "INTERLEAVED": call.interleaved,
    }
    return [replace(launch, kernel=gemm_and_rope_kernel, arguments=launch.arguments | arguments)]


ACTIVATION_IN_EPILOGUE = Variant(
    name="in_epilogue", batch_invariant=False, lower=Unfused, declines=_declines, plan=_plan_activation
)
ROPE_IN_EPILOGUE = Variant(
    name="in_epilogue", batch_invariant=False, lower=Unfused, declines=_declines_rope, plan=_plan_rope
)
