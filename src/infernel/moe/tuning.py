"""The tuned numbers of the mixture-of-experts ops."""

from dataclasses import dataclass, replace

from infernel.gemm.tuning import Tile
from infernel.runtime.variants import Table


@dataclass(frozen=True, kw_only=True)
class GroupedGemmTuning:
    """Where the grouped GEMM departs from the dense one's tiles."""

    headroom: float
    """Tiles are this much taller than an expert's average share, so that few experts need a second pass over their
    weight."""
    dense_small_m: Tile
    """Such a tile only streams its weight. Two programs share an SM, and one reads while the other finds its rows."""
    gated_dense_small_m: Tile
    """It follows the sort, which leaves memory idle, so it prefetches."""
    block_scaled_small_m: Tile
    gated_block_scaled_small_m: Tile
    """The gate and `up` have scales of their own, so each needs a whole MMA's rows."""
    few_tiles: int
    deep_stages: dict[bool, int]
    """So few leave SMs idle, so the last two then take these stages, by whether they are gated, and no prefetch."""
    fp32: Tile
    """Without tensor cores, each thread holds its operands in registers."""
    group_m: int
    hopper_above_share: int
    """Of pairs for an expert, with 16-bit operands. Up to it, the portable kernel reads the weights faster."""
    max_unsorted_pairs: int
    """Up to so many, reading all the ids in every program takes less time than a launch that sorts them."""


_DENSE_SMALL_M = Tile(max_block_m=32, block_n=64, block_k_bytes=256, num_warps=4, num_stages=4, swap_ab=True)
GROUPED_GEMM = Table(
    sm_90=GroupedGemmTuning(
        headroom=1.5,
        dense_small_m=_DENSE_SMALL_M,
        gated_dense_small_m=replace(_DENSE_SMALL_M, prefetch_lines=4, prefetching_per_sm=2),
        block_scaled_small_m=Tile(
            max_block_m=32,
            block_n=64,
            block_k=128,
            num_warps=4,
            num_stages=4,
            swap_ab=True,
            prefetch_lines=8,
            prefetching_per_sm=3,
        ),
        gated_block_scaled_small_m=Tile(
            max_block_m=32,
            block_n=128,
            block_k=128,
            num_warps=4,
            num_stages=3,
            swap_ab=True,
            prefetch_lines=4,
            prefetching_per_sm=2,
        ),
        few_tiles=16,
        deep_stages={False: 8, True: 5},
        fp32=Tile(max_block_m=64, block_n=64, block_k=16, num_warps=4, num_stages=2),
        group_m=4,
        hopper_above_share=128,
        max_unsorted_pairs=128,
    )
)


@dataclass(frozen=True, kw_only=True)
class GemvConfig:
    """Rows are those of the weight that a program takes."""

    max_pairs: int
    max_width: int
    """Of an expert. One program of the second GEMV walks all of it."""
    gate_up_rows: int
    gate_up_block_k: int
    gate_up_warps: int
    down_rows: int
    down_block_k: int
    down_warps: int


_GEMV = GemvConfig(
    max_pairs=32,
    max_width=1536,
    gate_up_rows=2,
    gate_up_block_k=2048,
    gate_up_warps=4,
    down_rows=4,
    down_block_k=256,
    down_warps=8,
)
GEMV_LAYER = Table(sm_90=_GEMV, other=replace(_GEMV, max_pairs=0))


@dataclass(frozen=True, kw_only=True)
class PackedTile:
    """Of Hopper's GEMM for 4-bit experts."""

    consumers: int
    programs_per_sm: int
    block_k: int
    max_stages: int
    min_block_m: int
    """The narrowest WGMMA that a partly filled block may take."""
    counts_tiles: bool
    """Whether programs take tiles from a counter. That costs a launch, and pays where tiles differ in cost."""
    permuted: bool
    """Whether x is gathered 4 bytes at a time, in the order that is cheapest to decode."""
    consumer_registers: int
    producer_registers: int


_FEW_PAIRS = PackedTile(
    consumers=3,
    programs_per_sm=1,
    block_k=256,
    max_stages=8,
    min_block_m=16,
    counts_tiles=False,
    permuted=True,
    consumer_registers=136,
    producer_registers=104,
)
_MANY_PAIRS = replace(
    _FEW_PAIRS,
    consumers=2,
    block_k=64,
    min_block_m=32,
    counts_tiles=True,
    permuted=False,
    consumer_registers=208,
    producer_registers=88,
)
SM90_MXFP4 = Table(sm_90={16: _FEW_PAIRS, 256: _MANY_PAIRS})
"""By the size of a block. With 32 and 64, the portable kernel is faster."""
SM90_GPTQ = Table(
    sm_90={16: replace(_FEW_PAIRS, consumers=1, programs_per_sm=3, consumer_registers=96, producer_registers=64)}
)


@dataclass(frozen=True, kw_only=True)
class Nvfp4RowsConfig:
    """Of the kernels that quantize and decode the experts' rows."""

    rows: int
    columns: int


NVFP4_ROWS = Table(sm_90=Nvfp4RowsConfig(rows=16, columns=256))
