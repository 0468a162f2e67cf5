"""The fused ops' tuned numbers. Their GEMMs keep the configs that they would have alone."""

from dataclasses import dataclass

from infernel.runtime.variants import Table


@dataclass(frozen=True, kw_only=True)
class ReduceConfig:
    max_columns: int
    max_sums: int
    """Of a row. With more, a reduction over many SMs makes up for its own launch."""
    elements_per_warp: int


REDUCE = Table(sm_90=ReduceConfig(max_columns=16384, max_sums=16384, elements_per_warp=256))
