"""The norm's tuned numbers."""

from dataclasses import dataclass

from infernel.runtime.variants import Table


@dataclass(frozen=True, kw_only=True)
class NormConfig:
    max_columns: int
    """The widest row that stays in registers."""
    min_tile: int
    """Narrow rows, such as a per-head norm's, share a program up to this many elements."""
    elements_per_warp: int


NORM = Table(sm_90=NormConfig(max_columns=16384, min_tile=1024, elements_per_warp=512))
