"""Launch choices for MLA."""

from dataclasses import replace

import torch

from infernel.attention.mla.op import MlaAttention
from infernel.attention.paged.tiling import MIN_DOT, Tiling
from infernel.runtime.plan import ceil_div, clamp, in_aligned_rows, next_power_of_2
from infernel.runtime.target import Feature, Target

HOPPER = Tiling(64, 64, 4, 2, 1, 128, gluon=True)
FEW_HEADS = Tiling(16, 64, 4, 3, 1, 128)
FEW_HEADS_8_BITS = Tiling(16, 128, 8, 3, 1, 128)
HOPPER_MIN_ROWS = 32


def choose_tiling(call: MlaAttention, target: Target) -> Tiling:
    """Sized for an H100, and shrunk to the shared memory of other GPUs."""
    width = sum(max(next_power_of_2(query.shape[2]), 2 * MIN_DOT) for query in (call.query, call.rope_query))
    mean_rows = target.planned_count(ceil_div(call.query.shape[0], call.seq_lens.shape[0]), 1) * call.query.shape[1]
    rows = clamp(next_power_of_2(mean_rows), MIN_DOT, 64)
    if call.out.dtype == torch.float32:
        tiling = Tiling(16, 16, 8, 2, 1, 64)
    elif (
        rows >= HOPPER_MIN_ROWS
        and target.has(Feature.WGMMA)
        and not target.batch_invariant
        and _suits_hopper_kernel(call)
    ):
        return HOPPER
    elif rows == 16:
        tiling = FEW_HEADS_8_BITS if call.cache.itemsize == 1 else FEW_HEADS
    elif rows == 64 and call.cache.itemsize == 2 and target.arch == "sm_90":
        tiling = Tiling(64, 32, 8, 4, 1, 128)
    else:
        tiling = Tiling(32, 64, 8, 3, 1, 128)
    while _shared_memory(tiling, width, call) > target.shared_memory and (tiling.keys > MIN_DOT or tiling.stages > 1):
        if tiling.keys > MIN_DOT:
            tiling = replace(tiling, keys=tiling.keys // 2)
        else:
            tiling = replace(tiling, stages=tiling.stages - 1)
    return tiling


def _suits_hopper_kernel(call: MlaAttention) -> bool:
    """DeepSeek's sizes in 16 bits, with the plain softmax."""
    caches = [cache for cache in (call.cache, call.rope_cache) if cache is not None]
    return (
        (call.query.shape[2], call.rope_query.shape[2]) == (512, 64)
        and call.softcap is None
        and call.scale > 0
        and in_aligned_rows(2, call.query, call.rope_query, call.out, *caches)
    )


def _shared_memory(tiling: Tiling, width: int, call: MlaAttention) -> int:
    """An upper bound. Only Hopper's asynchronous products, which take 64 rows, need a buffer for every stage."""
    buffers = tiling.stages if tiling.rows == 64 else max(1, tiling.stages - 1)
    return (buffers * tiling.keys * call.cache.itemsize + tiling.rows * call.out.itemsize) * width + 8192
