"""MLA's tuned numbers, fitted on an H100."""

from dataclasses import dataclass, replace

from infernel.attention.tuning import HopperConfig, ListConfig, PortableConfig
from infernel.runtime.variants import Table


@dataclass(frozen=True, kw_only=True)
class PortableTuning:
    few_heads: PortableConfig
    """For up to its `block_m` (token, head) pairs a sequence."""
    few_heads_8_bits: PortableConfig
    many_heads: PortableConfig
    most_heads_16_bits: PortableConfig
    """For more pairs than the `block_m` of `many_heads`."""
    fp32: PortableConfig


_MANY_HEADS = PortableConfig(block_m=32, block_n=64, num_warps=8, num_stages=3, min_split=128)
_H100 = PortableTuning(
    few_heads=PortableConfig(block_m=16, block_n=64, num_warps=4, num_stages=3, min_split=128),
    few_heads_8_bits=PortableConfig(block_m=16, block_n=128, num_warps=8, num_stages=3, min_split=128),
    many_heads=_MANY_HEADS,
    most_heads_16_bits=PortableConfig(block_m=64, block_n=32, num_warps=8, num_stages=4, min_split=128),
    fp32=PortableConfig(block_m=16, block_n=16, num_warps=8, num_stages=2, min_split=64),
)
PORTABLE_TUNING = Table(sm_90=_H100, other=replace(_H100, most_heads_16_bits=_MANY_HEADS))


@dataclass(frozen=True, kw_only=True)
class HopperTuning:
    config: HopperConfig
    min_rows: int
    """With fewer (token, head) pairs to a sequence, the portable kernel is faster."""


HOPPER_TUNING = Table(
    sm_90=HopperTuning(
        config=HopperConfig(
            block_n=64,
            num_stages=2,
            consumer_registers=192,
            producer_registers=80,
            schedule=ListConfig(narrow_rows=0, row_cost=0.03, min_split=2.0),
        ),
        min_rows=17,
    )
)


@dataclass(frozen=True, kw_only=True)
class CopyConfig:
    tile: int
    """Elements to a program."""
    num_warps: int


WRITE = Table(sm_90=CopyConfig(tile=1024, num_warps=4))
# Several loads for each thread, because a chain of index loads comes before them.
GATHER = Table(sm_90=CopyConfig(tile=4096, num_warps=4))
