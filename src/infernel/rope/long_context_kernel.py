"""LongRoPE's choice of table: the long one serves a whole batch if any of its positions needs it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from infernel.device.pdl import await_inputs
from infernel.device.strided import Vector, load_at, vector_of
from infernel.rope.rotary import Rope
from infernel.rope.tuning import RopeConfig
from infernel.runtime.plan import Launch, Plan
from infernel.runtime.view import Scratch


class LongOffset(NamedTuple):
    """What the rope kernel adds to each position."""

    values: Vector | None = None
    unit: int = 0
    """The table's rows that a value of 1 stands for."""
    launches: Plan = ()
    """What computes the values, if the call does not bring them."""


@triton.jit(do_not_specialize=["tokens"])
def is_long_kernel(
    positions: Vector,
    is_long: tl.tensor,
    tokens: tl.int64,
    START: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program finds whether any position exceeds START. Its launch is most of its time."""
    await_inputs(PDL)
    found = tl.zeros((TILE,), tl.int32)
    for first in range(0, tokens, TILE):
        token = first + tl.arange(0, TILE)
        found |= (load_at(positions, token, token < tokens) > START).to(tl.int32)
    tl.store(is_long, tl.max(found))


def plan_long_offset(call: Rope, config: RopeConfig) -> LongOffset:
    if call.long_start is None:
        return LongOffset()
    if (given := call.long_offset) is not None:
        values = Vector(given, tl.constexpr(0)) if given.numel() == 1 else vector_of(given)
        return LongOffset(values, call.long_start if given.dtype == torch.bool else 1)
    is_long = Scratch(1, torch.int32)
    arguments = {
        "positions": vector_of(call.positions),
        "is_long": is_long,
        "tokens": call.query.shape[0],
        "START": call.long_start,
        "TILE": config.scan_tile,
    }
    scan = Launch(is_long_kernel, (1,), arguments, config.scan_warps)
    return LongOffset(Vector(is_long, tl.constexpr(0)), call.long_start, [scan])
