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

    Only a sequence's first tile reaches back into the state, so that one also writes the new state.
    """
    await_inputs(PDL)
    PAST: tl.constexpr = WIDTH - 1
    STRIPS: tl.constexpr = (CHANNELS + COLUMNS - 1) // COLUMNS
    sequence, start, length, first = find_tile(query_starts, sequence_count, tl.program_id(0) // STRIPS, TOKENS)
    if first >= length:
        return
    channel = (tl.program_id(0) % STRIPS * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    is_channel, position = channel < CHANNELS, first + tl.arange(0, TOKENS)[:, None]
    slot, resumed = tl.load(pointer_at(slots, (sequence,))), entry(accepted, sequence, 0)
    is_live = is_slot(slot, slot_count, padding_slot)
    has_history = is_channel & is_live & (entry(has_state, sequence, 1) != 0)
    state = pointer_at(states, (slot,)) + offsets_along(channel, states.column_stride, states.unit)
    oldest, step = tl.maximum(resumed - 1, 0), stride_of(states, 1)

    # All the loads come first, so that their latencies overlap.
    terms: tl.tuple = ()
    for tap in tl.static_range(WIDTH):
        source = position + (tap - PAST)
        mask = is_channel & (source >= 0) & (source < length)
        terms += (tl.load(matrix_pointers(x, start + source, channel), mask, 0.0),)
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    if bias is not None:
        total += load_at(bias, channel, is_channel).to(tl.float32)
    for tap in tl.static_range(WIDTH):
        term = terms[tap].to(tl.float32)
        if first == 0:
            for back in tl.static_range(tap, min(PAST, tap + TOKENS)):
                earlier = tl.load(state + (oldest + back) * step, has_history, 0.0)
                term = tl.where(position == back - tap, earlier.to(tl.float32), term)
        factor = tl.load(weight + channel * WEIGHT_STRIDES[0] + tap * WEIGHT_STRIDES[1], is_channel, 0.0)
        total += term * factor.to(tl.float32)
    result = tl.where(is_live, activate(total, "silu") if SILU else total, 0.0)

    if first == 0:
        column = tl.arange(0, KEPT_BLOCK)[:, None]
        origin = column + tl.where(resumed > 0, 1, length) - PAST
        is_kept = is_channel & is_live & (origin < length) & (column < KEPT)
        old = tl.load(state + (oldest + PAST + origin) * step, has_history & (origin < 0), 0.0)
        new = tl.load(matrix_pointers(x, start + origin, channel), is_kept & (origin >= 0), 0.0)
        # Another thread may still have to read what this one overwrites.
        tl.debug_barrier()
        tl.store(state + column * step, tl.where(origin < 0, old, new.to(old.dtype)), is_kept)
    tl.store(matrix_pointers(out, start + position, channel), result, is_channel & (position < length))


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
