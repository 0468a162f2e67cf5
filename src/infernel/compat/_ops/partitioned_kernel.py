"""The kernels of partitioned attention."""

import triton
import triton.language as tl

from infernel.attention.paged.sparsity_device import count_visible_before, visible_blocks
from infernel.attention.paged.tile_device import attend, specify
from infernel.attention.splits_kernel import store_result
from infernel.compat._ops.partitioned import PARTITION_SIZE, PartitionedAttention
from infernel.device.paged_cache import Cache
from infernel.device.pdl import await_inputs
from infernel.device.softmax import LN_2, LOG2_E, LOWEST, absorb_parts, empty_state, normalised
from infernel.device.strided import Heads, Vector, heads_of, load_at, vector_of
from infernel.runtime.plan import Launch, Plan, ceil_div
from infernel.runtime.target import Target

PARTITION = tl.constexpr(PARTITION_SIZE)
# Partitions that the merge loads at once.
MERGE_TILE = 16


@triton.jit(do_not_specialize=["partitions", "table_row_stride", "capacity"])
def attend_partition_kernel(
    query: Heads,
    key_cache: Cache,
    value_cache: Cache,
    alibi_slopes: Vector,
    sinks: Vector,
    scale: tl.float32,
    block_table: tl.tensor,
    seq_lens: Vector,
    max_logits: tl.tensor,
    exp_sums: tl.tensor,
    partial_out: tl.tensor,
    partitions: tl.int32,
    table_row_stride: tl.int64,
    capacity: tl.int32,
    S: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program attends the query heads that share a KV head over one partition. The cache's bytes limit it."""
    await_inputs(PDL)
    group, item = tl.program_id(0) % S.groups, tl.program_id(0) // S.groups
    sequence, partition = item // partitions, item % partitions
    length = load_at(seq_lens, sequence, sequence >= 0).to(tl.int32)
    start = partition * PARTITION
    if start >= length:
        return
    end = tl.minimum(tl.minimum(start + PARTITION, length), capacity)
    blocks = ()
    if S.pattern is not None:
        blocks = visible_blocks(length, group, S.pattern)
        start, end = count_visible_before(start, blocks, S.pattern), count_visible_before(end, blocks, S.pattern)
    member = tl.program_id(1) * S.rows + tl.arange(0, S.rows)
    is_row, head = member < S.group_size, group * S.group_size + member
    rows = tl.zeros_like(member) + sequence, head, tl.zeros_like(member) + length - 1, is_row
    pages = block_table + sequence * table_row_stride
    state = attend(
        query,
        key_cache,
        value_cache,
        alibi_slopes,
        sinks,
        scale,
        pages,
        0,
        group,
        rows,
        start,
        end,
        start,
        end,
        blocks,
        (),
        False,
        S,
    )
    index = (sequence.to(tl.int64) * S.groups * S.group_size + head) * partitions + partition
    tl.store(max_logits + index, tl.where(state[1] == 0, LOWEST, state[0] * LN_2), is_row)
    tl.store(exp_sums + index, state[1], is_row)
    column = tl.arange(0, S.value_columns)[None, :]
    tl.store(
        partial_out + index[:, None] * S.value_size + column,
        normalised(state),
        is_row[:, None] & (column < S.value_size),
    )


@triton.jit(do_not_specialize=["partitions"])
def merge_partitions_kernel(
    seq_lens: Vector,
    max_logits: tl.tensor,
    exp_sums: tl.tensor,
    partial_out: tl.tensor,
    out: Heads,
    partitions: tl.int32,
    S: tl.constexpr,
    PARTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program merges the partitions of one query head. Latency limits it."""
    await_inputs(PDL)
    HEADS: tl.constexpr = S.groups * S.group_size
    sequence = tl.program_id(0) // HEADS
    used = tl.minimum(tl.cdiv(load_at(seq_lens, sequence, sequence >= 0).to(tl.int32), PARTITION), partitions)
    column = tl.arange(0, S.value_columns)[None, None, :]
    state = empty_state(1, S.value_columns)
    for first in range(0, used, PARTS):
        partition = first + tl.arange(0, PARTS)[:, None]
        index, mask = tl.program_id(0).to(tl.int64) * partitions + partition, partition < used
        parts = tl.load(
            partial_out + index[:, :, None] * S.value_size + column, mask[:, :, None] & (column < S.value_size), 0.0
        )
        peaks, totals = tl.load(max_logits + index, mask, LOWEST), tl.load(exp_sums + index, mask, 0.0)
        state = absorb_parts(state, peaks, totals, parts.to(tl.float32), LOG2_E)
    row = tl.program_id(0) + tl.arange(0, 1)
    store_result(out, None, row // HEADS, row % HEADS, row >= 0, state, 0, S)


def plan(call: PartitionedAttention, target: Target) -> Plan:
    sequences, heads, partitions = call.max_logits.shape
    if not sequences:
        return []
    inputs, spec, tiling = specify(call.whole(), target)
    shared = {
        "seq_lens": vector_of(call.seq_lens),
        "max_logits": call.max_logits,
        "exp_sums": call.exp_sums,
        "partial_out": call.partial_out,
        "partitions": partitions,
        "S": spec,
    }
    grid = sequences * partitions * spec.groups, ceil_div(spec.group_size, spec.rows)
    return [
        Launch(attend_partition_kernel, grid, shared | inputs, tiling.warps, tiling.stages, tiling.options),
        Launch(
            merge_partitions_kernel, (sequences * heads,), shared | {"out": heads_of(call.out), "PARTS": MERGE_TILE}, 2
        ),
    ]
