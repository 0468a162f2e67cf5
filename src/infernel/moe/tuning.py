"""The tuned numbers of the mixture-of-experts ops."""

from dataclasses import dataclass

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
    block_scaled_small_m: Tile
    gated_block_scaled_small_m: Tile
    """The gate and `up` have scales of their own, so each needs a whole MMA's rows."""
    fp32: Tile
    """Without tensor cores, each thread holds its operands in registers."""
    group_m: int


GROUPED_GEMM = Table(
    sm_90=GroupedGemmTuning(
        headroom=1.5,
        dense_small_m=Tile(max_block_m=32, block_n=64, block_k_bytes=256, num_warps=4, num_stages=4, swap_ab=True),
        block_scaled_small_m=Tile(max_block_m=32, block_n=64, block_k=128, num_warps=4, num_stages=8, swap_ab=True),
        gated_block_scaled_small_m=Tile(
            max_block_m=32, block_n=128, block_k=128, num_warps=4, num_stages=5, swap_ab=True
        ),
        fp32=Tile(max_block_m=64, block_n=64, block_k=16, num_warps=4, num_stages=2),
        group_m=4,
    )
)


@dataclass(frozen=True, kw_only=True)
class Nvfp4RowsConfig:
    """Of the kernels that quantize and decode the experts' rows."""

    rows: int
    columns: int


NVFP4_ROWS = Table(sm_90=Nvfp4RowsConfig(rows=16, columns=256))
