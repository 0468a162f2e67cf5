"""The causal convolution's kernel."""

import triton
import triton.language as tl

from infernel.device.activation import activate
from infernel.device.axes import Axes, axes_of, pointer_at, stride_of
from infernel.device.pdl import await_inputs
from infernel.device.strided import Heads, Vector, heads_of, load_at, matrix_pointers, offsets_along, vector_of
from infernel.recurrent.conv import CausalConv1d
from infernel.recurrent.sequences_device import COUNTS, entry, find_tile, is_slot, sequence_arguments, tile_count
from infernel.recurrent.tuning import ConvConfig, conv_config
from infernel.runtime.plan import Launch, Plan, ceil_div, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


@triton.jit
def _row(x: Heads, first: tl.tensor, INDEX: tl.constexpr, channel: tl.tensor) -> tl.tensor:
    return matrix_pointers(x, first, channel) + tl.cast(INDEX, tl.int64) * x.token_stride * x.unit


@triton.jit(do_not_specialize=COUNTS)
def causal_conv1d_kernel(
    x: Heads,
    weight: tl.tensor,
    bias: Vector,
    states: Axes,
    out: Heads,
    slots: Axes,
    query_starts: Axes,
    has_state: Axes,
    accepted: Axes,
    sequence_count: tl.int32,
    slot_count: tl.int32,
    padding_slot: tl.int32,
    WEIGHT_STRIDES: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,
    KEPT_BLOCK: tl.constexpr,
    SILU: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program convolves COLUMNS channels of TOKENS tokens of one sequence. Memory bandwidth limits it.

    A thread takes its channels through all the tokens, so it loads each input and weight once. Only a sequence's first
    tile reaches back into the state, so that one also writes the new state.
    """
    await_inputs(PDL)
    PAST: tl.constexpr = WIDTH - 1
    STRIPS: tl.constexpr = (CHANNELS + COLUMNS - 1) // COLUMNS
    sequence, start, length, first = find_tile(query_starts, sequence_count, tl.program_id(0) // STRIPS, TOKENS)
    if first >= length:
        return
    channel = (tl.program_id(0) % STRIPS * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
    is_channel = channel < CHANNELS
    slot, resumed = tl.load(pointer_at(slots, (sequence,))), entry(accepted, sequence, 0)
    is_live = is_slot(slot, slot_count, padding_slot)
    has_history = is_channel & is_live & (entry(has_state, sequence, 1) != 0)
    state = pointer_at(states, (slot,)) + offsets_along(channel, states.column_stride, states.unit)
    oldest, step = tl.maximum(resumed - 1, 0), stride_of(states, 1)

    # All the loads come first, so that their latencies overlap.
    rows: tl.tuple = ()
    for index in tl.static_range(-PAST, TOKENS):
        is_token = first > 0 if index < 0 else index < length - first
        rows += (tl.load(_row(x, start + first, index, channel), is_channel & is_token, 0.0),)
    factors: tl.tuple = ()
    for tap in tl.static_range(WIDTH):
        factors += (tl.load(weight + channel * WEIGHT_STRIDES[0] + tap * WEIGHT_STRIDES[1], is_channel, 0.0),)
    terms: tl.tuple = ()
    for index in tl.static_range(PAST + TOKENS):
        term = rows[index].to(tl.float32)
        if index < PAST:
            earlier = tl.load(state + (oldest + index) * step, has_history & (first == 0), 0.0)
            term = tl.where(first == 0, earlier.to(tl.float32), term)
        terms += (term,)
    offset = tl.zeros((COLUMNS,), tl.float32) if bias is None else load_at(bias, channel, is_channel).to(tl.float32)

    if first == 0:
        column = tl.arange(0, KEPT_BLOCK)[:, None]
        origin = column + tl.where(resumed > 0, 1, length) - PAST
        is_kept = (is_channel & is_live)[None, :] & (origin < length) & (column < KEPT)
        old = tl.load(state[None, :] + (oldest + PAST + origin) * step, has_history[None, :] & (origin < 0), 0.0)
        new = tl.load(matrix_pointers(x, start + origin, channel[None, :]), is_kept & (origin >= 0), 0.0)
        # Another thread may still have to read what this one overwrites.
        tl.debug_barrier()
        tl.store(state[None, :] + column * step, tl.where(origin < 0, old, new.to(old.dtype)), is_kept)

    for index in tl.static_range(TOKENS):
        total = offset
        for tap in tl.static_range(WIDTH):
            total = tl.fma(terms[index + tap], factors[tap].to(tl.float32), total)
        result = tl.where(is_live, activate(total, "silu") if SILU else total, 0.0)
        tl.store(_row(out, start + first, index, channel), result, is_channel & (index < length - first))


def _plan(call: CausalConv1d, target: Target, config: ConvConfig) -> Plan:
    channels, width = call.weight.shape
    kept = width - 1 if call.accepted is None else call.states.shape[2]
    columns = min(next_power_of_2(channels), config.max_columns)
    arguments = sequence_arguments(call) | {
        "x": heads_of(call.x),
        "weight": call.weight,
        "bias": vector_of(call.bias),
        "states": axes_of(call.states.permute(0, 2, 1)),
        "out": heads_of(call.out),
        "WEIGHT_STRIDES": call.weight.stride(),
        "CHANNELS": channels,
        "WIDTH": width,
        "KEPT": kept,
        "KEPT_BLOCK": next_power_of_2(kept),
        "SILU": call.silu,
        "TOKENS": config.tokens,
        "COLUMNS": columns,
    }
    programs = tile_count(call, config.tokens) * ceil_div(channels, columns)
    return [Launch(causal_conv1d_kernel, (programs,), arguments, config.num_warps)]


PORTABLE = Variant(name="portable", configure=conv_config, plan=_plan)
