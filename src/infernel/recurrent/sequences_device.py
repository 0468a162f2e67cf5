"""How a kernel finds a sequence's tokens and its slot."""

from typing import Any

import triton
import triton.language as tl

from infernel.device.axes import Axes, loose_axes_of, pointer_at
from infernel.recurrent.sequences import PooledCall

COUNTS = ["sequence_count", "slot_count", "padding_slot"]
"""Kernels keep these out of their compile keys."""


def sequence_arguments(call: PooledCall) -> dict[str, Any]:
    vectors = {name: loose_axes_of(getattr(call, name)) for name in ("slots", "query_starts", "has_state", "accepted")}
    return vectors | dict(zip(COUNTS, (call.slots.shape[0], call.states.shape[0], call.padding_slot), strict=True))


def tile_count(call: PooledCall, tile: int) -> int:
    """Enough for any lengths: see `first_tile`."""
    return call.slots.shape[0] + (0 if call.query_starts is None else call.out.shape[0] // tile)


@triton.jit
def entry(vector: Axes, sequence: tl.tensor, DEFAULT: tl.constexpr) -> tl.tensor:
    if vector is None:
        return tl.cast(DEFAULT, tl.int32)
    else:
        return tl.load(pointer_at(vector, (sequence,))).to(tl.int32)


@triton.jit
def span_of(query_starts: Axes, sequence: tl.tensor) -> tl.tuple:
    """A sequence's first token and its length."""
    start = sequence if query_starts is None else entry(query_starts, sequence, 0)
    return start, entry(query_starts, sequence + 1, 1) - entry(query_starts, sequence, 0)


@triton.jit
def is_slot(slot: tl.tensor, slot_count: tl.tensor, padding_slot: tl.tensor) -> tl.tensor:
    return (slot >= 0) & (slot < slot_count) & (slot != padding_slot)


@triton.jit
def first_tile(start: tl.tensor, sequence: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Numbers the tiles of TILE tokens with no prefix sum, by leaving at most one number unused for each sequence."""
    return start // TILE + sequence


@triton.jit
def find_tile(query_starts: Axes, count: tl.tensor, tile: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """A tile's sequence, that one's first token and length, and the tile's position in it, which may lie outside."""
    if query_starts is None:
        return tile, tile, tl.full((), 1, tl.int32), tl.full((), 0, tl.int32)
    else:
        sequence = tl.cast(0, tl.int32)
        while count > 1:
            middle = sequence + count // 2
            sequence = tl.where(first_tile(entry(query_starts, middle, 0), middle, TILE) <= tile, middle, sequence)
            count -= count // 2
        start, length = span_of(query_starts, sequence)
        position = (tile - first_tile(start, sequence, TILE)) * TILE
        return sequence, start, length, tl.where(position < 0, length, position)
