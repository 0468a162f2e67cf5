"""Launch choices for MLA."""

from dataclasses import replace

import torch

from infernel.attention.tiling import MIN_DOT, Tiling
from infernel.mla.attention import MlaAttention
from infernel.runtime.gpu import Gpu
from infernel.runtime.mode import planned_count
from infernel.runtime.plan import ceil_div, clamp, next_power_of_2


def choose_tiling(call: MlaAttention, gpu: Gpu) -> Tiling:
    """Sized for an H100, and shrunk to the shared memory of other GPUs."""
    width = sum(max(next_power_of_2(query.shape[2]), 2 * MIN_DOT) for query in (call.query, call.rope_query))
    mean_rows = planned_count(ceil_div(len(call.query), len(call.seq_lens)), 1) * call.query.shape[1]
    rows = clamp(next_power_of_2(mean_rows), MIN_DOT, 64)
    if call.out.dtype == torch.float32:
        tiling = Tiling(16, 16, 8, 2, 1, 64)
    elif rows == 16 and call.cache.itemsize == 1:
        tiling = Tiling(16, 128, 8, 3, 1, 128)
    elif rows == 64 and call.cache.itemsize == 2 and gpu.capability == 90:
        tiling = Tiling(64, 32, 8, 4, 1, 128)
    else:
        tiling = Tiling(min(rows, 32), 64, 8, 3, 1, 128)
    while _shared_memory(tiling, width, call) > gpu.shared_memory and (tiling.keys > MIN_DOT or tiling.stages > 1):
        if tiling.keys > MIN_DOT:
            tiling = replace(tiling, keys=tiling.keys // 2)
        else:
            tiling = replace(tiling, stages=tiling.stages - 1)
    return tiling


def _shared_memory(tiling: Tiling, width: int, call: MlaAttention) -> int:
    """An upper bound. Only Hopper's asynchronous products, which take 64 rows, need a buffer for every stage."""
    buffers = tiling.stages if tiling.rows == 64 else max(1, tiling.stages - 1)
    return (buffers * tiling.keys * call.cache.itemsize + tiling.rows * call.out.itemsize) * width + 8192
