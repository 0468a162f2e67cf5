"""The plan of a whole layer: its steps, joined through scratch. Each chooses its own variant."""

from dataclasses import dataclass

from infernel.moe.fused import FusedMoe
from infernel.moe.heuristics import choose_block_m
from infernel.runtime.plan import Plan
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant
from infernel.runtime.view import scratch_tensor


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    block_size: int
    """Each expert's pairs are padded to a multiple of it, and the GEMMs' tiles are that tall."""


def _configure(call: FusedMoe, target: Target) -> LayerConfig:
    return LayerConfig(block_size=choose_block_m(call.ids.numel(), call.gate_up.shape[0], target))


def _plan(call: FusedMoe, target: Target, config: LayerConfig) -> Plan:
    return [*call.steps(scratch_tensor, config.block_size)]


STEPS = Variant(name="steps", configure=_configure, plan=_plan)
