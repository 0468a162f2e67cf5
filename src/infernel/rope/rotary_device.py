"""The steps of the rope kernel. They pass heads in *pieces*: tuples of `(columns, values, mask)`."""

from dataclasses import dataclass

import triton
import triton.language as tl

from infernel.device.pdl import peek, prefetch
from infernel.device.strided import (
    Heads,
    Rows,
    Vector,
    head_pointers,
    load_at,
    matrix_pointers,
    prefetch_rows,
    row_pointers,
)


@dataclass(frozen=True, kw_only=True)
class Rotation:
    head_size: int
    half: int
    padded_half: int
    padded_rest: int
    """For the channels that are not rotated."""
    interleaved: bool
    long_unit: int
    """The rows that a `long_offset` of 1 stands for."""
    sections: tuple[int, ...]
    """Empty without M-RoPE."""
    section_starts: tuple[int, ...]
    interleave_sections: bool
    weight_offset: float


@triton.jit
def load_pairs(x: Heads, token: tl.tensor, head: tl.tensor, is_token: tl.tensor, ROTATION: tl.constexpr) -> tl.tuple:
    if ROTATION.interleaved:
        column = tl.arange(0, 2 * ROTATION.padded_half)
        both = tl.load(head_pointers(x, token, head, column), is_token[:, None] & (column < 2 * ROTATION.half)[None, :])
        a, b = tl.split(both.reshape(both.shape[0], ROTATION.padded_half, 2))
    else:
        pair = tl.arange(0, ROTATION.padded_half)
        is_pair = is_token[:, None] & (pair < ROTATION.half)[None, :]
        a = tl.load(head_pointers(x, token, head, pair), is_pair)
        b = tl.load(head_pointers(x, token, head, ROTATION.half + pair), is_pair)
    return a, b


@triton.jit
def find_table_row(
    positions: Vector,
    offsets: Vector,
    long_offset: Vector,
    token: tl.tensor,
    is_token: tl.tensor,
    ROTATION: tl.constexpr,
) -> tl.tensor:
    row = token if positions is None else load_at(positions, token, is_token)
    if offsets is not None:
        row += load_at(offsets, token, is_token)
    if long_offset is not None:
        row += load_at(long_offset, token, is_token).to(tl.int64) * ROTATION.long_unit
    return row


@triton.jit
def prefetch_angles(
    cos_sin: Rows,
    sines: Rows,
    positions: Vector,
    slots: Vector,
    token: tl.tensor,
    tokens: tl.tensor,
    ROTATION: tl.constexpr,
) -> None:
    """And the slots. A decode step's GEMMs push both out of L2, and the angles are two loads away."""
    token = tl.minimum(token, tokens - 1).to(tl.int64)
    if slots is not None:
        prefetch(slots.pointer + token * slots.stride)
    if positions is not None:
        row = peek(positions.pointer + token * positions.stride, token >= 0)
        prefetch_rows(cos_sin, row, 2 * ROTATION.half if sines is None else ROTATION.half)
        prefetch_rows(sines, row, ROTATION.half)


@triton.jit
def load_angles(
    a: tl.tensor, cos_sin: Rows, sines: Rows, row: tl.tensor, is_token: tl.tensor, ROTATION: tl.constexpr
) -> tl.tuple:
    """The cosines and sines in fp32, shaped like `a`."""
    is_pair = is_token[:, None] & (tl.arange(0, ROTATION.padded_half) < ROTATION.half)[None, :]
    angle = tl.arange(0, ROTATION.padded_half)
    if ROTATION.interleaved and ROTATION.half % 8 == 0:
        # A thread then loads the angles of just the pairs that it holds, so none passes through shared memory.
        angle = tl.max_contiguous(angle, 64 // a.dtype.primitive_bitwidth)
    cos = tl.load(row_pointers(cos_sin, row, angle), is_pair).to(tl.float32)
    sin_pointers = (
        row_pointers(cos_sin, row, ROTATION.half + angle) if sines is None else row_pointers(sines, row, angle)
    )
    return cos, tl.load(sin_pointers, is_pair).to(tl.float32)


@triton.jit
def load_section_angles(
    a: tl.tensor,
    cos_sin: Rows,
    sines: Rows,
    positions: Heads,
    token: tl.tensor,
    is_token: tl.tensor,
    ROTATION: tl.constexpr,
) -> tl.tuple:
    """M-RoPE's. Every axis's whole row is loaded, from cache, since a load for each pair could not be vectorised."""
    AXES: tl.constexpr = len(ROTATION.sections)
    pair = tl.arange(0, ROTATION.padded_half)[None, :]
    for axis in tl.static_range(AXES):
        row = tl.load(matrix_pointers(positions, token, axis), is_token, 0)
        axis_cos, axis_sin = load_angles(a, cos_sin, sines, row, is_token, ROTATION)
        if axis == 0:
            cos, sin = axis_cos, axis_sin
        else:
            if ROTATION.interleave_sections:
                takes_axis = (pair % AXES == axis) & (pair < AXES * ROTATION.sections[axis])
            else:
                takes_axis = pair >= ROTATION.section_starts[axis]
            cos, sin = tl.where(takes_axis, axis_cos, cos), tl.where(takes_axis, axis_sin, sin)
    return cos, sin


@triton.jit
def rotate(
    a: tl.tensor, b: tl.tensor, cos: tl.tensor, sin: tl.tensor, is_token: tl.tensor, ROTATION: tl.constexpr
) -> tl.tuple:
    """The rotated channels as pieces, in fp32."""
    pair = tl.arange(0, ROTATION.padded_half)
    is_pair = is_token[:, None] & (pair < ROTATION.half)[None, :]
    new_a, new_b = a * cos - b * sin, b * cos + a * sin
    if ROTATION.interleaved:
        column = tl.arange(0, 2 * ROTATION.padded_half)
        return ((column, tl.interleave(new_a, new_b), is_token[:, None] & (column < 2 * ROTATION.half)[None, :]),)
    else:
        return (pair, new_a, is_pair), (ROTATION.half + pair, new_b, is_pair)


@triton.jit
def with_rest(
    pieces: tl.tuple, x: Heads, token: tl.tensor, head: tl.tensor, is_token: tl.tensor, ROTATION: tl.constexpr
) -> tl.tuple:
    """Adds a piece for the channels that are not rotated, if there are any."""
    if ROTATION.head_size > 2 * ROTATION.half:
        column = 2 * ROTATION.half + tl.arange(0, ROTATION.padded_rest)
        mask = is_token[:, None] & (column < ROTATION.head_size)[None, :]
        return pieces + ((column, tl.load(head_pointers(x, token, head, column), mask), mask),)
    else:
        return pieces


@triton.jit
def _times_weight(values: tl.tensor, weight: tl.tensor, ROTATION: tl.constexpr) -> tl.tensor:
    weight = weight.to(tl.float32)
    if ROTATION.weight_offset != 0:
        weight += ROTATION.weight_offset
    return values.to(tl.float32) * weight


@triton.jit
def _squares(values: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    wide = tl.where((tl.arange(0, values.shape[1]) < COUNT)[None, :], values.to(tl.float32), 0.0)
    return wide * wide


@triton.jit
def normalise_and_rotate(
    x: Heads,
    weight: Heads,
    token: tl.tensor,
    head: tl.tensor,
    is_token: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    eps: tl.tensor,
    ROTATION: tl.constexpr,
) -> tl.tuple:
    """Whole heads as pieces, in fp32. The norm's factor commutes with the rotation, so its sum can come last."""
    always = tl.full(token.shape, True, tl.int1)
    weight_a, weight_b = load_pairs(weight, token, head, always, ROTATION)
    squares = _squares(a, ROTATION.half) + _squares(b, ROTATION.half)
    pieces = rotate(
        _times_weight(a, weight_a, ROTATION), _times_weight(b, weight_b, ROTATION), cos, sin, is_token, ROTATION
    )
    REST: tl.constexpr = ROTATION.head_size - 2 * ROTATION.half
    if REST > 0:
        column, rest, mask = with_rest((), x, token, head, is_token, ROTATION)[0]
        _, weight_rest, _ = with_rest((), weight, token, head, always, ROTATION)[0]
        pieces += ((column, _times_weight(rest, weight_rest, ROTATION), mask),)
        total = tl.sum(squares, 1) + tl.sum(_squares(rest, REST), 1)
    else:
        total = tl.sum(squares, 1)
    factor = tl.rsqrt(total / ROTATION.head_size + eps)[:, None]
    scaled = ()
    for index in tl.static_range(len(pieces)):
        scaled += ((pieces[index][0], pieces[index][1] * factor, pieces[index][2]),)  # type: ignore[assignment]
    return scaled


@triton.jit
def store_pieces(x: Heads, token: tl.tensor, head: tl.tensor, pieces: tl.tuple) -> None:
    for index in tl.static_range(len(pieces)):
        column, values, mask = pieces[index]
        tl.store(head_pointers(x, token, head, column), values, mask)


@triton.jit
def store_normalised(
    x: Heads,
    token: tl.tensor,
    head: tl.tensor,
    pieces: tl.tuple,
    weight: Vector,
    bias: Vector,
    eps: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    row_sum = tl.zeros(token.shape, tl.float32)
    for index in tl.static_range(len(pieces)):
        _, values, mask = pieces[index]
        row_sum += tl.sum(tl.where(mask, values.to(tl.float32), 0.0), 1)
    mean = (row_sum / SIZE)[:, None]
    squares = tl.zeros(token.shape, tl.float32)
    for index in tl.static_range(len(pieces)):
        _, values, mask = pieces[index]
        deviation = tl.where(mask, values - mean, 0.0)
        squares += tl.sum(deviation * deviation, 1)
    gain = tl.rsqrt(squares / SIZE + eps)[:, None]
    for index in tl.static_range(len(pieces)):
        column, values, mask = pieces[index]
        channel = column[None, :].broadcast_to(mask.shape)
        result = (values - mean) * gain * load_at(weight, channel, mask)
        if bias is not None:
            result += load_at(bias, channel, mask)
        tl.store(head_pointers(x, token, head, column), result, mask)
