"""The facts about a GPU that launch plans may depend on."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch


@dataclass(frozen=True)
class Gpu:
    arch: str
    """`sm_90`, `gfx942`, ..., or `interpreter`."""
    sm_count: int
    shared_memory: int
    """The most bytes that one program can have."""

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability as 80, 89, 90, ...; 0 for other makers."""
        return int(self.arch[3:]) if self.arch.startswith("sm_") else 0

    @property
    def converts_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def is_hopper(self) -> bool:
        """Whether the Gluon kernels run on it."""
        return self.capability == 90

    @property
    def overlaps_launches(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.capability >= 90


# Enough SMs that small test inputs take the paths which spread work over a GPU.
INTERPRETER = Gpu("interpreter", sm_count=6, shared_memory=227 * 1024)


@cache
def describe_gpu(device: torch.device) -> Gpu:
    facts: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Gpu(facts.gcnArchName.split(":")[0], facts.multi_processor_count, facts.shared_memory_per_block)
    return Gpu(f"sm_{facts.major}{facts.minor}", facts.multi_processor_count, facts.shared_memory_per_block_optin)
