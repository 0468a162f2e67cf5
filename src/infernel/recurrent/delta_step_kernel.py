"""The delta rule a token at a time: for decodes and drafts, and for any sequence in batch-invariant mode."""

import triton
import triton.language as tl

from infernel.device.axes import Axes, pointer_at
from infernel.device.pdl import await_inputs
from infernel.device.strided import Heads, Vector
from infernel.recurrent.delta_device import (
    Sizes,
    delta_arguments,
    head_row,
    inverse_norm,
    is_chunked,
    load_gates,
    register_limit,
    state_strip,
)
from infernel.recurrent.delta_rule import GatedDeltaRule
from infernel.recurrent.sequences_device import COUNTS, entry, is_slot, span_of
from infernel.recurrent.tuning import DELTA_STEP, DeltaStepConfig
from infernel.runtime.plan import Launch, Plan, ceil_div, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


@triton.jit(do_not_specialize=COUNTS)
def delta_step_kernel(
    query: Heads,
    key: Heads,
    value: Heads,
    a: Heads,
    b: Heads,
    a_log: Vector,
    dt_bias: Vector,
    states: Axes,
    out: Heads,
    slots: Axes,
    query_starts: Axes,
    has_state: Axes,
    accepted: Axes,
    slot_count: tl.int32,
    padding_slot: tl.int32,
    sizes: Sizes,
    DRAFTS: tl.constexpr,
    ROWS: tl.constexpr,
    SKIP_CHUNKED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes ROWS of one head's state through a sequence. Reading and writing the state limits it.

    With SKIP_CHUNKED it runs beside the kernel before it, which takes the other sequences, and which starts it only
    once the inputs are there. One further program waits for that kernel, so that the next one does too.
    """
    if not SKIP_CHUNKED:
        await_inputs(PDL)
    elif tl.program_id(0) == tl.num_programs(0) - 1:
        await_inputs(PDL)
        return
    STRIPS: tl.constexpr = (sizes.value + ROWS - 1) // ROWS
    sequence, head = tl.program_id(0) // (STRIPS * sizes.heads), tl.program_id(0) // STRIPS % sizes.heads
    row, column = tl.program_id(0) % STRIPS * ROWS + tl.arange(0, ROWS), tl.arange(0, sizes.key_block)
    start, length = span_of(query_starts, sequence)
    resumed = entry(accepted, sequence, 0)
    slot = tl.load(pointer_at(slots, (sequence,) if accepted is None else (sequence, tl.maximum(resumed - 1, 0))))
    is_live = is_slot(slot, slot_count, padding_slot) & (length > 0)
    is_resumed = is_live & (entry(has_state, sequence, 1) != 0)
    if SKIP_CHUNKED:
        if is_chunked(length, resumed, is_live):
            return
    pointers, in_state = state_strip(states, slot, head, row, sizes)
    state = tl.load(pointers, in_state & is_resumed, 0.0).to(tl.float32)
    for position in range(length):
        token, is_row = start + position, row < sizes.value
        q = tl.load(head_row(query, token, head // sizes.group, column), column < sizes.key, 0.0).to(tl.float32)
        k = tl.load(head_row(key, token, head // sizes.group, column), column < sizes.key, 0.0).to(tl.float32)
        v = tl.load(head_row(value, token, head, row), is_row, 0.0).to(tl.float32)
        log_decay, beta = load_gates(a, b, a_log, dt_bias, token, head, token >= 0)
        q *= inverse_norm(tl.sum(q * q, 0)) * sizes.key**-0.5
        k *= inverse_norm(tl.sum(k * k, 0))
        state *= tl.exp2(log_decay)
        state += (beta * (v - tl.sum(state * k[None, :], 1)))[:, None] * k[None, :]
        result = tl.where(is_live, tl.sum(state * q[None, :], 1), 0.0)
        tl.store(head_row(out, token, head, row), result, is_row)
        if accepted is not None:
            kept = tl.load(pointer_at(slots, (sequence, position)), is_live & (resumed > 0) & (position < DRAFTS), -1)
            targets, _ = state_strip(states, kept, head, row, sizes)
            tl.store(targets, state, in_state & is_slot(kept, slot_count, padding_slot))
    tl.store(pointers, state, in_state & is_live & (resumed <= 0))


def step_launch(call: GatedDeltaRule, target: Target, config: DeltaStepConfig, *, skip_chunked: bool) -> Launch:
    _, heads, value_size, key_size = call.states.shape
    rows = min(next_power_of_2(value_size), config.tile // next_power_of_2(key_size))
    arguments = delta_arguments(call) | {"DRAFTS": call.max_drafts(), "ROWS": rows, "SKIP_CHUNKED": skip_chunked}
    programs = call.slots.shape[0] * heads * ceil_div(value_size, rows) + (1 if skip_chunked else 0)
    return Launch(
        delta_step_kernel, (programs,), arguments, config.num_warps, options=register_limit(target, config.registers)
    )


def _plan(call: GatedDeltaRule, target: Target, config: DeltaStepConfig) -> Plan:
    return [step_launch(call, target, config, skip_chunked=False)]


PORTABLE = Variant(name="portable", configure=DELTA_STEP, plan=_plan)
