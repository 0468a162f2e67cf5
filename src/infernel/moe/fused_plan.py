"""The plan of a whole layer: its steps, joined through scratch. Each chooses its own variant."""

from infernel.moe.fused import FusedMoe
from infernel.moe.tiling import tile_height
from infernel.runtime.plan import Plan
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant
from infernel.runtime.view import scratch_tensor


def _plan(call: FusedMoe, target: Target, config: None) -> Plan:
    return [*call.steps(scratch_tensor, tile_height(call.ids.numel(), call.gate_up.shape[0], target))]


STEPS = Variant(name="steps", plan=_plan)
