"""The chunked delta rule's second pass, which carries the state and writes the outputs, and the variant's plan."""

import torch
import triton
import triton.language as tl

from infernel.device.axes import Axes, axes_of, pointer_at
from infernel.device.pdl import await_inputs
from infernel.device.strided import Heads
from infernel.recurrent.delta_device import (
    Sizes,
    chunk_tile,
    delta_arguments,
    gains_at,
    is_chunked,
    matrix_tile,
    record_scratch,
    register_limit,
    state_strip,
)
from infernel.recurrent.delta_rule import GatedDeltaRule
from infernel.recurrent.delta_solve_kernel import delta_solve_kernel
from infernel.recurrent.delta_step_kernel import step_launch
from infernel.recurrent.sequences_device import COUNTS, entry, first_tile, is_slot, span_of, tile_count
from infernel.recurrent.tuning import DELTA_STEP, DeltaChunkConfig, delta_chunk_config, delta_operand
from infernel.runtime.plan import Launch, Plan, ceil_div
from infernel.runtime.target import Feature, Target
from infernel.runtime.variants import Variant
from infernel.runtime.view import scratch_tensor


@triton.jit
def _scan(
    state: tl.tensor,
    query: Heads,
    key: Heads,
    value: Heads,
    out: Heads,
    matrices: tl.tensor,
    gains: tl.tensor,
    where: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    sizes: Sizes,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Takes the state through chunks `first` to `end` of a sequence. With no `out` it computes only the state.

    Every product is the transpose of the formula's, so that its left operand is an earlier result, still in registers.
    """
    start, length, origin, head, row = where
    OPERAND: tl.constexpr = matrices.dtype.element_ty
    index, column = tl.arange(0, CHUNK), tl.arange(0, sizes.key_block)[None, :]
    identity = (index[:, None] == index[None, :]).to(OPERAND)
    for chunk in tl.range(first, end, num_stages=STAGES):
        token, record = start + chunk * CHUNK, origin + chunk * sizes.heads
        is_token = (index < length - chunk * CHUNK)[:, None]
        key_mask, value_mask = is_token & (column < sizes.key), is_token & (row < sizes.value)[None, :]
        gain = gains_at(gains, record, CHUNK)
        pointers, in_triangle = matrix_tile(matrices, record, CHUNK)
        k = tl.load(chunk_tile(key, token, head // sizes.group, column, CHUNK), key_mask, 0.0).to(OPERAND)
        v = tl.load(chunk_tile(value, token, head, row[None, :], CHUNK), value_mask, 0.0).to(OPERAND)
        rounded = state.to(OPERAND)
        recalled = tl.dot(rounded, k.T, input_precision=PRECISION) * tl.load(gain + index)[None, :]
        if out is not None:
            q = tl.load(chunk_tile(query, token, head // sizes.group, column, CHUNK), key_mask, 0.0).to(OPERAND)
            result = tl.dot(rounded, q.T, input_precision=PRECISION) * tl.load(gain + CHUNK + index)[None, :]
        # As an operand the values are prefetched into shared memory, and the tensor cores transpose them.
        errors = tl.dot(v.T, identity, recalled, input_precision=PRECISION).to(OPERAND)
        added = tl.dot(errors, tl.load(pointers, in_triangle, 0.0).T, input_precision=PRECISION).to(OPERAND)
        if out is not None:
            to_out = tl.load(pointers + CHUNK * CHUNK, in_triangle, 0.0)
            result = tl.dot(errors, to_out.T, result, input_precision=PRECISION).to(out.pointer.dtype.element_ty)
            tl.store(chunk_tile(out, token, head, row[None, :], CHUNK), result.T, value_mask)
        state *= tl.load(gain + 2 * CHUNK + row % CHUNK)[:, None]
        state = tl.dot(added, k, state, input_precision=PRECISION)
    return state


@triton.jit(do_not_specialize=COUNTS)
def delta_scan_kernel(
    query: Heads,
    key: Heads,
    value: Heads,
    states: Axes,
    first_states: Axes,
    out: Heads,
    matrices: tl.tensor,
    gains: tl.tensor,
    slots: Axes,
    query_starts: Axes,
    has_state: Axes,
    accepted: Axes,
    slot_count: tl.int32,
    padding_slot: tl.int32,
    sizes: Sizes,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    LEAD: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program keeps ROWS of one head's state in registers through a sequence, a chunk at a time.

    Memory bandwidth limits it for many sequences, and the chain of products for few. Then two programs share a strip:
    one writes the first LEAD percent of the outputs, while the other passes those chunks quicker, computing only the
    state, and writes the rest. Both start from `first_states`, as the second may finish before the first begins.
    """
    await_inputs(PDL)
    STRIPS: tl.constexpr = (sizes.value + ROWS - 1) // ROWS
    sequence, head = tl.program_id(0) // (STRIPS * sizes.heads), tl.program_id(0) // STRIPS % sizes.heads
    row = tl.program_id(0) % STRIPS * ROWS + tl.arange(0, ROWS)
    start, length = span_of(query_starts, sequence)
    slot = tl.load(pointer_at(slots, (sequence,)))
    is_resumed = entry(has_state, sequence, 1) != 0
    if not is_chunked(length, entry(accepted, sequence, 0), is_slot(slot, slot_count, padding_slot)):
        return
    where = start, length, first_tile(start, sequence, CHUNK).to(tl.int64) * sizes.heads + head, head, row
    first, end, is_last = 0, (length + CHUNK - 1) // CHUNK, tl.program_id(1) == tl.num_programs(1) - 1
    if first_states is None:
        source, in_state = state_strip(states, slot, head, row, sizes)
    else:
        source, in_state = state_strip(first_states, sequence, head, row, sizes)
    state = tl.load(source, in_state & is_resumed, 0.0).to(tl.float32)
    if first_states is not None:
        first, end = tl.where(is_last, end * LEAD // 100, 0), tl.where(is_last, end, end * LEAD // 100)
        state = _scan(state, query, key, value, None, matrices, gains, where, 0, first, sizes, CHUNK, STAGES, PRECISION)
    state = _scan(state, query, key, value, out, matrices, gains, where, first, end, sizes, CHUNK, STAGES, PRECISION)
    target, in_state = state_strip(states, slot, head, row, sizes)
    tl.store(target, state, in_state & is_last)


def _plan(call: GatedDeltaRule, target: Target, config: DeltaChunkConfig) -> Plan:
    sequences, (_, heads, value_size, key_size) = call.slots.shape[0], call.states.shape
    tiles, dtype = tile_count(call, config.chunk), call.query.dtype
    # TF32 has fp16's precision.
    is_exact = dtype == torch.float32 or (dtype == torch.float16 and not target.has(Feature.PTX))
    first_states = scratch_tensor((sequences, heads, value_size, key_size), call.states.dtype)
    arguments = delta_arguments(call) | {
        **record_scratch(tiles * heads, config.chunk, delta_operand(call)),
        "first_states": axes_of(first_states) if config.lead else None,
        "CHUNK": config.chunk,
        "ROWS": config.rows,
        "LEAD": config.lead,
        "STAGES": config.stages,
        "PRECISION": "ieee" if is_exact else None,
    }
    scans = sequences * heads * ceil_div(value_size, config.rows), 2 if config.lead else 1
    limit = register_limit(target, config.solve_registers)
    return [
        Launch(delta_solve_kernel, (tiles * call.key.shape[1],), arguments, options=limit),
        Launch(delta_scan_kernel, scans, arguments, config.num_warps),
        step_launch(call, target, DELTA_STEP[target], skip_chunked=True),
    ]


def _declines(call: GatedDeltaRule, target: Target) -> str | None:
    return "every sequence has one token" if call.query_starts is None else None


def _defers(call: GatedDeltaRule, target: Target) -> str | None:
    is_short = call.out.shape[0] <= call.slots.shape[0] * call.max_drafts()
    return "the sequences are as short as decodes or drafts" if is_short else None


CHUNKED = Variant(
    name="chunked",
    batch_invariant=False,
    declines=_declines,
    defers=_defers,
    configure=delta_chunk_config,
    plan=_plan,
)
