"""The tile scheduler for Hopper's persistent kernels: a list of work tiles, which programs take by a tile counter."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from infernel.attention.scheduler_device import Batch, divide_batch, keys_of_split, locate, tile_extent
from infernel.attention.split_kv_kernel import merge_launch
from infernel.attention.tile_device import Spec
from infernel.attention.tuning import HopperConfig
from infernel.device.pdl import await_inputs
from infernel.device.strided import Vector, follows_tokens, load_at
from infernel.runtime.plan import Launch, Plan, in_aligned_rows, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.view import Scratch

# The int32s of a work tile. TAG is twice its number, plus 1 if it is a split. LAST_PAIR is 0 past the last one.
TAG, SEQUENCE, FIRST_ROW, FIRST_POSITION, FIRST_PAIR, LAST_PAIR, START, END, FIELDS = map(tl.constexpr, range(9))


@dataclass(frozen=True)
class HeadStrides:
    """From `row_strides`."""

    query: int | None
    out: int | None
    lse: int | None


def row_strides(tensor: Tensor | None, unit: int) -> tuple[int, int | None]:
    """For `hopper_device.rows_at`: the token stride in multiples of `unit`, and the head stride to compile in.

    A head stride that follows the token count is None, and rides in the upper 32 bits of the first.
    """
    token_stride, head_stride = (0, 0) if tensor is None else tensor.stride()[:2]
    if follows_tokens(head_stride, token_stride) and head_stride // unit < 2**31:
        return (head_stride // unit << 32) | token_stride // unit, None
    return token_stride // unit, head_stride


@triton.jit(do_not_specialize=["first", "count", "capacity"])
def list_work_tiles_kernel(
    seq_lens: Vector,
    query_starts: Vector,
    work_tiles: tl.tensor,
    tile_counter: tl.tensor,
    first: tl.int32,
    count: tl.int32,
    capacity: tl.int32,
    SPEC: tl.constexpr,
    SCHEDULE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program describes an item's work tiles, one for each KV head. Latency limits it."""
    await_inputs(PDL)
    item = tl.program_id(0)
    sequence, tile, split, splits = locate(seq_lens, query_starts, first, count, item, SPEC, SCHEDULE)
    first_row, first_position, first_pair, last_pair = tile_extent(seq_lens, query_starts, sequence, tile, SPEC)
    if SPEC.lookahead > 0:
        capacity = tl.minimum(capacity, load_at(seq_lens, sequence, sequence >= 0).to(tl.int32))
    end = tl.minimum(
        tl.maximum(first_position + (last_pair - 1) // SPEC.group_size + (1 + SPEC.lookahead), 0), capacity
    )
    start, end = keys_of_split(0, end, split, tl.maximum(splits, 1), SPEC)
    group = tl.arange(0, BLOCK_GROUPS)
    work = item * SPEC.groups + group
    tag, last_pair = 2 * work + (splits > 1), tl.where(splits > 0, last_pair, 0)
    fields = tag, sequence, first_row, first_position, first_pair, last_pair, start, end
    for field in tl.static_range(FIELDS):
        tl.store(work_tiles + work * FIELDS + field, fields[field], group < SPEC.groups)
    tl.store(tile_counter, 0, item == 0)


def misaligned(**tensors: Tensor | None) -> str | None:
    """Why a producer cannot copy one of these 16 bytes at a time, if so."""
    for name, tensor in tensors.items():
        if tensor is not None and not in_aligned_rows(2, tensor):
            return f"{name} is not 16-bit, with dense rows that start at multiples of 16 bytes"
    return None


def plan_persistent(
    kernel: Any, inputs: dict[str, Any], call: Batch, spec: Spec, config: HopperConfig, target: Target
) -> Plan:
    """Lists the work tiles, runs `kernel` on them with at most a program for each SM, and then the merge."""
    query_stride, query_head_stride = row_strides(call.query, 8)
    out_stride, out_head_stride = row_strides(call.out, 8)
    lse_stride, lse_head_stride = row_strides(call.lse, 1)
    inputs = inputs | {
        "query": call.query,
        "query_stride": query_stride,
        "out": call.out,
        "out_stride": out_stride,
        "lse": call.lse,
        "lse_stride": lse_stride,
        "HEAD_STRIDES": HeadStrides(query_head_stride, out_head_stride, lse_head_stride),
        "CONFIG": config,
    }
    launches = []
    for shared, max_tiles in divide_batch(call, spec, config, 1, target):
        # One item more than there can be, so that the list ends in a work tile with no rows.
        listed = max_tiles + spec.groups
        scheduler = {
            "work_tiles": Scratch(listed * FIELDS.value, torch.int32),
            "tile_counter": Scratch(1, torch.int32),
            "last_tile": listed - 1,
            "BLOCK_GROUPS": next_power_of_2(spec.groups),
        }
        arguments = shared | inputs | scheduler
        launches += [
            Launch(list_work_tiles_kernel, (listed // spec.groups,), arguments, 1),
            Launch(kernel, (min(max_tiles, target.sm_count),), arguments),
            merge_launch(shared, target),
        ]
    return launches
