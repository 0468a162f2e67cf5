"""All that a plan may depend on, besides its call."""

from dataclasses import dataclass
from enum import Flag, auto
from functools import cache
from typing import Any, NamedTuple

import torch


class Feature(Flag):
    NONE = 0
    PTX = auto()
    """Inline PTX, and NVIDIA's compiler options."""
    FP8 = auto()
    """Conversions and tensor cores for e4m3fn and e5m2."""
    PDL = auto()
    """Programmatic dependent launch."""
    TMA = auto()
    WGMMA = auto()
    """Hopper's warpgroup MMA, which later GPUs dropped."""
    EDITABLE_PTX = auto()
    """Hopper's instructions that `ptx_edits` adds. A backend withdraws it unless Triton keeps PTX of a known form."""


class Override(NamedTuple):
    """What `backend.override` forces on one op."""

    op: str
    variant: str | None
    config: tuple[tuple[str, Any], ...]


@dataclass(frozen=True, kw_only=True)
class Target:
    vendor: str
    """`nvidia`, `amd` or `interpreter`."""
    arch: str
    """`sm_90`, `gfx942`, ..., or `interpreter`. It picks the rows of the tuning tables."""
    sm_count: int
    shared_memory: int
    """The most bytes that one program can have."""
    features: Feature = Feature.NONE
    warp_size: int = 32
    batch_invariant: bool = False
    overrides: tuple[Override, ...] = ()

    def has(self, features: Feature) -> bool:
        return features in self.features

    def planned_count(self, count: int, fixed: int) -> int:
        """The number of tokens or requests that a plan chooses its tiles for: `fixed` in batch-invariant mode."""
        return fixed if self.batch_invariant else count


def target_for(arch: str, sm_count: int, shared_memory: int) -> Target:
    sizes: dict[str, Any] = {"arch": arch, "sm_count": sm_count, "shared_memory": shared_memory}
    if not arch.startswith("sm_"):
        return Target(vendor="amd", warp_size=64, **sizes)
    capability, features = int(arch[3:]), Feature.PTX
    if capability >= 89:
        features |= Feature.FP8
    if capability >= 90:
        features |= Feature.PDL | Feature.TMA
    if capability == 90:
        features |= Feature.WGMMA | Feature.EDITABLE_PTX
    return Target(vendor="nvidia", features=features, **sizes)


# Enough SMs that small test inputs take the paths which spread work over a GPU.
INTERPRETER = Target(vendor="interpreter", arch="interpreter", sm_count=6, shared_memory=227 * 1024)


@cache
def describe_gpu(device: torch.device) -> Target:
    facts: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return target_for(facts.gcnArchName.split(":")[0], facts.multi_processor_count, facts.shared_memory_per_block)
    return target_for(
        f"sm_{facts.major}{facts.minor}", facts.multi_processor_count, facts.shared_memory_per_block_optin
    )
