"""The fused ops as the calls that they stand for, each of which chooses its own variant."""

from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

from infernel.fused.projection import Projection
from infernel.runtime.plan import Launch
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant, choose
from infernel.runtime.view import scratch_tensor

Fused = TypeVar("Fused", bound=Projection)


@dataclass(frozen=True)
class Unfused(Generic[Fused]):
    """A call as the variants that rewrite its GEMM's last launch take it."""

    call: Fused
    target: Target

    @cached_property
    def gemm_launches(self) -> list[Launch]:
        """Those that the GEMM would have alone."""
        return [*choose(self.call.steps(scratch_tensor)[0], self.target).launches()]


STEPS = Variant(name="steps", plan=lambda call, target, config: [*call.steps(scratch_tensor)])
