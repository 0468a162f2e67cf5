"""The fused ops as the calls that they stand for, each of which chooses its own variant."""

from infernel.runtime.variants import Variant
from infernel.runtime.view import scratch_tensor

STEPS = Variant(name="steps", plan=lambda call, target, config: [*call.steps(scratch_tensor)])
