"""The chunked delta rule's first pass: all that a chunk needs and that does not depend on the state.

With a chunk's keys K and queries Q as they came, the state S before it, and `errors = V + key_gain * (K @ S.T)`:

    out = query_gain * (Q @ S.T) + to_out @ errors
    S = decay * S + (to_state @ errors).T @ K

The two lower triangular matrices hold the UT transform's inverse, with the l2 norms and the gates folded in.
"""

import triton
import triton.language as tl

from infernel.device.axes import Axes, pointer_at
from infernel.device.pdl import await_inputs
from infernel.device.strided import Heads, Vector
from infernel.recurrent.delta_device import (
    LEAST_LOG2_DECAY,
    Sizes,
    chunk_tile,
    gains_at,
    inverse_norm,
    is_chunked,
    load_gates,
    matrix_tile,
    state_strip,
)
from infernel.recurrent.sequences_device import COUNTS, entry, find_tile, is_slot


@triton.jit
def _diagonal(matrix: tl.tensor, FLIP: tl.constexpr) -> tl.tensor:
    """The entries `[i, i ^ FLIP]`."""
    index = tl.arange(0, matrix.shape[0])
    return tl.sum(tl.where((index ^ FLIP)[:, None] == index[None, :], matrix, 0.0), 1)


@triton.jit
def _invert(start: tl.tensor, lower: tl.tensor, CHUNK: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse of `diag(1 / beta) - lower` by block substitution, from `start`, that of its 2 x 2 diagonal blocks.

    Each level joins pairs of blocks. Unlike a Neumann series it has no large terms that cancel, and the inverse's
    entries lie within 1, so fp16 holds them.
    """
    inverse, index = start, tl.arange(0, CHUNK)
    for level in tl.static_range(1, 7):
        if 1 << level < CHUNK:
            blocks = inverse.to(lower.dtype)
            joins = ((index >> level) ^ 1)[:, None] == (index >> level)[None, :]
            # A select would be compiled on unpacked halves, in twice the instructions.
            left = tl.dot(blocks, lower, input_precision=PRECISION) * joins.to(tl.float32)
            inverse = tl.dot(left.to(lower.dtype), blocks, inverse, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=COUNTS)
def delta_solve_kernel(
    query: Heads,
    key: Heads,
    a: Heads,
    b: Heads,
    a_log: Vector,
    dt_bias: Vector,
    states: Axes,
    first_states: Axes,
    matrices: tl.tensor,
    gains: tl.tensor,
    slots: Axes,
    query_starts: Axes,
    accepted: Axes,
    sequence_count: tl.int32,
    slot_count: tl.int32,
    padding_slot: tl.int32,
    sizes: Sizes,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program solves one chunk for the value heads of one key head. The inverse's chain of products limits it."""
    await_inputs(PDL)
    KEY_HEADS: tl.constexpr = sizes.heads // sizes.group
    tile, key_head = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS
    sequence, start, length, position = find_tile(query_starts, sequence_count, tile, CHUNK)
    slot = tl.load(pointer_at(slots, (sequence,)))
    is_live = is_slot(slot, slot_count, padding_slot) & (position < length)
    if not is_chunked(length, entry(accepted, sequence, 0), is_live):
        return
    index, column = tl.arange(0, CHUNK), tl.arange(0, sizes.key_block)[None, :]
    token, is_token = start + position + index, position + index < length
    mask = is_token[:, None] & (column < sizes.key)
    k = tl.load(chunk_tile(key, start + position, key_head, column, CHUNK), mask, 0.0)
    q = tl.load(chunk_tile(query, start + position, key_head, column, CHUNK), mask, 0.0)
    # The squared norms are the diagonals of products, which takes fewer instructions than summing the rows.
    query_scale = inverse_norm(_diagonal(tl.dot(q, q.T, input_precision=PRECISION), 0)) * sizes.key**-0.5
    lower = tl.dot(k, k.T, input_precision=PRECISION)
    key_scale = inverse_norm(_diagonal(lower, 0))
    lower *= -key_scale[:, None] * key_scale[None, :]
    lower = tl.where(index[:, None] > index[None, :], lower, 0.0)
    pairs = _diagonal(lower, 1)
    scores = tl.dot(q, k.T, input_precision=PRECISION) * query_scale[:, None] * key_scale[None, :]
    scores = tl.where(index[:, None] >= index[None, :], scores, 0.0)
    if PRECISION != "ieee":
        lower, scores = lower.to(tl.float16), scores.to(tl.float16)

    for member in tl.range(sizes.group, disable_licm=True):
        head = key_head * sizes.group + member
        record = tile.to(tl.int64) * sizes.heads + head
        log_decay, beta = load_gates(a, b, a_log, dt_bias, token, head, is_token)
        since_start = tl.cumsum(tl.maximum(log_decay, LEAST_LOG2_DECAY, tl.PropagateNan.ALL), 0)
        whole = tl.sum(tl.where(index == CHUNK - 1, since_start, 0.0), 0)
        gain = gains_at(gains, record, CHUNK)
        tl.store(gain + index, -tl.exp2(since_start) * key_scale)
        tl.store(gain + CHUNK + index, tl.exp2(since_start) * query_scale)
        # Repeated, since Triton prefetches no scalar.
        tl.store(gain + 2 * CHUNK + index, tl.exp2(whole))

        # The decays factor out of the inverse, so they are applied to the results.
        beside = load_gates(
            a, b, a_log, dt_bias, start + position + (index ^ 1), head, position + (index ^ 1) < length
        )[1]
        blocks = tl.where(index[:, None] ^ 1 == index[None, :], (beta * pairs * beside)[:, None], 0.0)
        inverse = _invert(tl.where(index[:, None] == index[None, :], beta[:, None], blocks), lower, CHUNK, PRECISION)
        pointers, in_triangle = matrix_tile(matrices, record, CHUNK)
        to_out = tl.dot(scores, inverse.to(scores.dtype), input_precision=PRECISION)
        tl.store(pointers, inverse * key_scale[:, None] * tl.exp2(whole - since_start)[None, :], in_triangle)
        between = tl.exp2(tl.minimum(since_start[:, None] - since_start[None, :], 0.0))
        tl.store(pointers + CHUNK * CHUNK, to_out * between, in_triangle)

        if first_states is not None:
            if position == 0:
                for first in range(0, sizes.value, 16):
                    source, in_state = state_strip(states, slot, head, first + tl.arange(0, 16), sizes)
                    copy, _ = state_strip(first_states, sequence, head, first + tl.arange(0, 16), sizes)
                    tl.store(copy, tl.load(source, in_state), in_state)
