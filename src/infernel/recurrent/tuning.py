"""The recurrent ops' tuned numbers."""

from dataclasses import dataclass

from infernel.runtime.variants import Table


@dataclass(frozen=True, kw_only=True)
class LightningConfig:
    max_columns: int
    """Of a head's state, to a program."""
    tile: int
    """The elements of the state that it holds at once."""
    num_warps: int


LIGHTNING = Table(sm_90=LightningConfig(max_columns=64, tile=8192, num_warps=8))
