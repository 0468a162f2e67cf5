"""The tuned numbers of the cache's writes and copies."""

from dataclasses import dataclass

from infernel.runtime.variants import Table


@dataclass(frozen=True, kw_only=True)
class WriteConfig:
    tile_elements: int
    num_warps: int
    prefill_tokens: int
    """From this many tokens on, a call is taken for a prefill, whose tokens have consecutive slots."""
    prefill_run: int
    """A prefill's program takes this many tokens of one head, where the layout interleaves neighbouring slots."""


@dataclass(frozen=True, kw_only=True)
class CopyConfig:
    tile_bytes: int
    max_blocks_per_tile: int
    num_warps: int
    programs: int | None = None
    """Of the persistent kernel, where the call sets no limit."""


@dataclass(frozen=True, kw_only=True)
class StepConfig:
    sequences_per_program: int
    num_warps: int


WRITE = Table(sm_90=WriteConfig(tile_elements=1024, num_warps=4, prefill_tokens=1024, prefill_run=16))
WHOLE_GPU_COPY = Table(sm_90=CopyConfig(tile_bytes=8192, max_blocks_per_tile=128, num_warps=4))
# A copy over PCIe needs few SMs, provided that each keeps many bytes in flight.
PERSISTENT_COPY = Table(sm_90=CopyConfig(tile_bytes=32768, max_blocks_per_tile=128, num_warps=16, programs=16))
STEP = Table(sm_90=StepConfig(sequences_per_program=128, num_warps=4))
