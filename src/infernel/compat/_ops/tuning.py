"""The tuned numbers of the ops that only compat needs."""

from dataclasses import dataclass

from infernel.runtime.variants import Table


@dataclass(frozen=True, kw_only=True)
class PackBitsConfig:
    block_bytes: int
    max_programs_per_segment: int


PACK_BITS = Table(sm_90=PackBitsConfig(block_bytes=256, max_programs_per_segment=1024))
