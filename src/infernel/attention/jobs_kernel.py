"""Lists a batch's work for Hopper's attention kernels, whose programs draw job after job from the list.

A job is one of `schedule_device`'s items for one KV head, and its split results go to the same scratch.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from infernel.attention.schedule_device import locate, tile_extent
from infernel.attention.splits_kernel import keys_of_split
from infernel.device.pdl import await_inputs
from infernel.device.strided import Vector, follows_tokens, load_at
from infernel.runtime.plan import Launch, Plan
from infernel.runtime.target import Target
from infernel.runtime.view import Scratch

# The int32s that describe a job. TAG is twice its number, plus 1 if it is a split. LAST_PAIR is 0 if there is no job.
TAG, SEQUENCE, FIRST_ROW, FIRST_POSITION, FIRST_PAIR, LAST_PAIR, START, END, FIELDS = map(tl.constexpr, range(9))


@dataclass(frozen=True)
class HeadStrides:
    """From `row_strides`."""

    query: int | None
    out: int | None
    lse: int | None


def row_strides(tensor: Tensor | None, unit: int) -> tuple[int, int | None]:
    """For `jobs_device.rows_at`: the token stride in multiples of `unit`, and the head stride to compile in.

    A head stride that follows the token count is None, and rides in the upper 32 bits of the first.
    """
    token_stride, head_stride = (0, 0) if tensor is None else tensor.stride()[:2]
    if follows_tokens(head_stride, token_stride) and head_stride // unit < 2**31:
        return (head_stride // unit << 32) | token_stride // unit, None
    return token_stride // unit, head_stride


@triton.jit(do_not_specialize=["first", "count", "capacity"])
def list_jobs_kernel(
    seq_lens: Vector,
    query_starts: Vector,
    jobs: tl.tensor,
    tickets: tl.tensor,
    first: tl.int32,
    count: tl.int32,
    capacity: tl.int32,
    S: tl.constexpr,
    W: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program describes an item's jobs, one for each KV head. Latency limits it."""
    await_inputs(PDL)
    item = tl.program_id(0)
    sequence, tile, split, splits = locate(seq_lens, query_starts, first, count, item, S, W)
    first_row, first_position, first_pair, last_pair = tile_extent(seq_lens, query_starts, sequence, tile, S)
    if S.lookahead > 0:
        capacity = tl.minimum(capacity, load_at(seq_lens, sequence, sequence >= 0).to(tl.int32))
    end = tl.minimum(tl.maximum(first_position + (last_pair - 1) // S.group_size + (1 + S.lookahead), 0), capacity)
    start, end = keys_of_split(0, end, split, tl.maximum(splits, 1), S)
    group = tl.arange(0, triton.next_power_of_2(S.groups))
    job = item * S.groups + group
    tag, last_pair = 2 * job + (splits > 1), tl.where(splits > 0, last_pair, 0)
    fields = tag, sequence, first_row, first_position, first_pair, last_pair, start, end
    for field in tl.static_range(FIELDS):
        tl.store(jobs + job * FIELDS + field, fields[field], group < S.groups)
    tl.store(tickets, 0, item == 0)


def plan_jobs(kernel: Any, arguments: dict[str, Any], call: Any, most_jobs: int, target: Target) -> Plan:
    """Lists the jobs, then runs `kernel` on them."""
    groups = arguments["S"].groups
    # One item more than there can be, so that the list ends in a job with no rows.
    items = most_jobs // groups + 1
    query, out, lse = row_strides(call.query, 8), row_strides(call.out, 8), row_strides(call.lse, 1)
    arguments = arguments | {
        "jobs": Scratch(items * groups * FIELDS.value, torch.int32),
        "tickets": Scratch(1, torch.int32),
        "last_job": items * groups - 1,
        "query": call.query,
        "query_stride": query[0],
        "out": call.out,
        "out_stride": out[0],
        "lse": call.lse,
        "lse_stride": lse[0],
        "HEAD_STRIDES": HeadStrides(query[1], out[1], lse[1]),
    }
    return [
        Launch(list_jobs_kernel, (items,), arguments, 1),
        Launch(kernel, (min(most_jobs, target.sm_count),), arguments),
    ]
