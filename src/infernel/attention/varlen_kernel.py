"""Packed sequences run as paged attention, after a launch that turns their bounds into its arguments."""

import torch
import triton
import triton.language as tl

from infernel.attention.varlen import VarlenAttention
from infernel.device.pdl import await_inputs
from infernel.device.strided import Vector, load_at, vector_of
from infernel.runtime.plan import Launch, Plan, ceil_div
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant
from infernel.runtime.view import scratch_tensor

BLOCK = tl.constexpr(128)


@triton.jit(do_not_specialize=["sequences"])
def key_ranges_kernel(
    bounds: Vector, first_keys: tl.tensor, key_counts: tl.tensor, sequences: tl.int32, PDL: tl.constexpr
) -> None:
    """One program takes BLOCK sequences. Its launch is most of its time."""
    await_inputs(PDL)
    sequence = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists = sequence < sequences
    first = load_at(bounds, sequence, exists)
    tl.store(first_keys + sequence, first, exists)
    tl.store(key_counts + sequence, load_at(bounds, sequence + 1, exists) - first, exists)


def _plan(call: VarlenAttention, target: Target, config: None) -> Plan:
    sequences = call.query_starts.shape[0] - 1
    ranges = {name: scratch_tensor([sequences], torch.int32) for name in ("first_keys", "key_counts")}
    arguments = {"bounds": vector_of(call.key_bounds), "sequences": sequences, **ranges}
    return [Launch(key_ranges_kernel, (ceil_div(sequences, BLOCK.value),), arguments), call.paged(**ranges)]


PORTABLE = Variant(name="portable", plan=_plan)
