"""The plan of a whole layer: its steps, joined through scratch. Each chooses its own variant."""

from dataclasses import dataclass

from infernel.moe.fused import FusedMoe
from infernel.moe.heuristics import MAX_BLOCK_M, MAX_BLOCK_SIZE, choose_block_m
from infernel.moe.sm90_packed_formats import declines_format
from infernel.runtime.plan import Plan
from infernel.runtime.target import Feature, Target
from infernel.runtime.variants import Variant
from infernel.runtime.view import scratch_tensor


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    block_size: int
    """Each expert's pairs are padded to a multiple of it, and the GEMMs' tiles are at most that tall."""


def _configure(call: FusedMoe, target: Target) -> LayerConfig:
    is_packed = all(matrix.is_mxfp4 and not declines_format(matrix, call.interleaved) for matrix in call.matrices())
    most = MAX_BLOCK_SIZE if is_packed and target.has(Feature.WGMMA) else MAX_BLOCK_M
    return LayerConfig(block_size=choose_block_m(call.ids.numel(), call.gate_up.shape[0], target, most))


def _plan(call: FusedMoe, target: Target, config: LayerConfig) -> Plan:
    return [*call.steps(scratch_tensor, config.block_size)]


STEPS = Variant(name="steps", configure=_configure, plan=_plan)
