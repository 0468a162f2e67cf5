"""Launch choices for paged attention."""

from dataclasses import dataclass, replace

import torch

from infernel.attention.paged import PagedAttention
from infernel.cache.layout import by_slot, cache_shape
from infernel.runtime.gpu import Gpu
from infernel.runtime.plan import ceil_div, clamp, next_power_of_2

# The smallest side that `tl.dot` takes.
MIN_DOT = 16


@dataclass(frozen=True)
class Tiling:
    rows: int
    """(Token, query head) pairs to a program."""
    keys: int
    """Keys to a step of its loop."""
    warps: int
    stages: int
    programs_per_sm: int
    """Splitting aims at this many programs, all resident at once."""
    min_split: int
    """No split is made shorter than this many keys."""
    peel_edges: bool = False
    """Give partly masked steps loops of their own, so that the main loop's loads need no mask."""
    edge_stages: int = 1
    max_registers: int | None = None

    @property
    def options(self) -> dict[str, int]:
        return {"maxnreg": self.max_registers} if self.max_registers else {}


def choose_tiling(call: PagedAttention, group: int, gpu: Gpu) -> Tiling:
    """Fitted on an H100, and shrunk to the shared memory of other GPUs."""
    caches = call.key_cache, call.value_cache
    sizes = [max(next_power_of_2(cache_shape(cache).head_size), MIN_DOT) for cache in caches]
    mean_rows = ceil_div(len(call.query), len(call.seq_lens)) * group
    rows = clamp(next_power_of_2(mean_rows), MIN_DOT, 128)
    # A mask along the contiguous dimension would break 16-byte loads into single elements.
    peel = any(by_slot(cache).stride(1) == 1 and cache_shape(cache).page_size > 1 for cache in caches)
    if call.query.dtype == torch.float32:
        tiling = Tiling(16, 32, 4, 2, 2, 64, peel)
    elif rows <= 32 and call.key_cache.itemsize == 1:
        tiling = Tiling(rows, 32, 2, 3, 4, 64, peel)
    elif rows <= 32:
        tiling = Tiling(rows, 128, 8, 3, 1, 128, peel)
    elif rows == 64 or max(sizes) > 128:
        tiling = Tiling(64, 64, 4, 3, 2, 256, peel)
    else:
        tiling = Tiling(128, 128, 8, 3, 1, 512, True)
    while tiling.keys > MIN_DOT and _shared_memory(tiling, sizes, call.query.itemsize) > gpu.shared_memory:
        tiling = replace(tiling, keys=tiling.keys // 2)
    return tiling


def _shared_memory(tiling: Tiling, sizes: list[int], itemsize: int) -> int:
    """An upper bound."""
    return (tiling.stages * tiling.keys * sum(sizes) + tiling.rows * sizes[0]) * itemsize + 2048
