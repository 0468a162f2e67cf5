"""The tuned numbers of speculative decoding."""

from dataclasses import dataclass

from infernel.runtime.variants import Table


@dataclass(frozen=True, kw_only=True)
class TreeConfig:
    max_tile: int
    """The most entries of the mask that one program writes, unless two rows have more."""
    entries_per_warp: int
    block_lengths: int
    """The lengths that one step adds up, to find a request's place in a flat mask."""


@dataclass(frozen=True, kw_only=True)
class VerifyConfig:
    nodes_per_warp: int
    chunk: int
    """The tokens of the residual distribution that one program adds up, a power of 2."""


TREE = Table(sm_90=TreeConfig(max_tile=4096, entries_per_warp=512, block_lengths=256))
VERIFY = Table(sm_90=VerifyConfig(nodes_per_warp=256, chunk=2048))
