"""The all-reduce's tuned numbers.

All ranks must cut a message alike, so a row for another GPU is safe only among ranks that all have that GPU.
"""

from dataclasses import dataclass

from infernel.runtime.variants import Table


@dataclass(frozen=True, kw_only=True)
class AllReduceConfig:
    two_shot_bytes: int | None
    """The message size from which two-shot runs, if it ever does."""
    step_bytes: int
    """What one program loads at a time, from all ranks together."""
    num_warps: int
    row_bytes_per_warp: int
    """It sets the warps where there is a norm."""
    max_registers: int
    """Left to itself the assembler saves registers by waiting for some ranks' data before it asks for the rest."""
    total_programs: int
    """Over all ranks."""


# By the number of ranks. With two, two-shot would move no fewer bytes.
_TWO_SHOT_BYTES = {1: None, 2: None, 3: 2**20, 4: 2**19, 5: 2**19, 6: 2**18, 7: 2**18, 8: 2**18}
ALL_REDUCE = Table(
    sm_90={
        ranks: AllReduceConfig(
            two_shot_bytes=size,
            step_bytes=32768,
            num_warps=8,
            row_bytes_per_warp=512,
            max_registers=128,
            total_programs=256,
        )
        for ranks, size in _TWO_SHOT_BYTES.items()
    }
)
