"""The activations' tuned numbers."""

from dataclasses import dataclass

from infernel.runtime.variants import Table


@dataclass(frozen=True, kw_only=True)
class ActivationConfig:
    tile_elements: int
    num_warps: int


GATED = Table(sm_90=ActivationConfig(tile_elements=1024, num_warps=4))
