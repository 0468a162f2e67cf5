"""The kernels of partitioned attention."""

import triton
import triton.language as tl

from infernel.attention.paged.mainloop_device import KeyRange, attend, inputs_of, spec_of
from infernel.attention.paged.portable_kernel import configure
from infernel.attention.paged.sparsity_device import count_visible_before, visible_blocks
from infernel.attention.paged.tuning import PagedConfig
from infernel.attention.split_kv_kernel import store_result
from infernel.attention.tile_device import QueryRows
from infernel.compat._ops.partitioned import PARTITION_SIZE, PartitionedAttention
from infernel.compat._ops.tuning import MERGE
from infernel.device.paged_cache import Cache
from infernel.device.pdl import await_inputs
from infernel.device.softmax import LN_2, LOG2_E, LOWEST, absorb_parts, empty_state, normalised
from infernel.device.strided import Heads, Vector, heads_of, load_at, vector_of
from infernel.runtime.plan import Launch, Plan, ceil_div
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant

PARTITION = tl.constexpr(PARTITION_SIZE)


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
    SPEC: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program attends the query heads that share a KV head over one partition. The cache's bytes limit it."""
    await_inputs(PDL)
    group, item = tl.program_id(0) % SPEC.groups, tl.program_id(0) // SPEC.groups
    sequence, partition = item // partitions, item % partitions
    length = load_at(seq_lens, sequence, sequence >= 0).to(tl.int32)
    start = partition * PARTITION
    if start >= length:
        return
    end = tl.minimum(tl.minimum(start + PARTITION, length), capacity)
    blocks = ()
    if SPEC.pattern is not None:
        blocks = visible_blocks(length, group, SPEC.pattern)
        start, end = count_visible_before(start, blocks, SPEC.pattern), count_visible_before(end, blocks, SPEC.pattern)
    member = tl.program_id(1) * SPEC.block_m + tl.arange(0, SPEC.block_m)
    is_row, head = member < SPEC.group_size, group * SPEC.group_size + member
    rows = QueryRows(tl.zeros_like(member) + sequence, head, tl.zeros_like(member) + length - 1, is_row)
    pages = block_table + sequence * table_row_stride
    keys = KeyRange(pages, 0, group // SPEC.groups_per_kv_head, start, end, blocks)
    state = attend(query, key_cache, value_cache, alibi_slopes, sinks, scale, rows, keys, (start, end), (), False, SPEC)
    index = (sequence.to(tl.int64) * SPEC.groups * SPEC.group_size + head) * partitions + partition
    tl.store(max_logits + index, tl.where(state.row_sum == 0, LOWEST, state.row_max * LN_2), is_row)
    tl.store(exp_sums + index, state.row_sum, is_row)
    column = tl.arange(0, SPEC.value_columns)[None, :]
    tl.store(
        partial_out + index[:, None] * SPEC.value_size + column,
        normalised(state),
        is_row[:, None] & (column < SPEC.value_size),
    )


@triton.jit(do_not_specialize=["partitions"])
def merge_partitions_kernel(
    seq_lens: Vector,
    max_logits: tl.tensor,
    exp_sums: tl.tensor,
    partial_out: tl.tensor,
    out: Heads,
    partitions: tl.int32,
    SPEC: tl.constexpr,
    PARTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program merges the partitions of one query head. Latency limits it."""
    await_inputs(PDL)
    HEADS: tl.constexpr = SPEC.groups * SPEC.group_size
    sequence = tl.program_id(0) // HEADS
    used = tl.minimum(tl.cdiv(load_at(seq_lens, sequence, sequence >= 0).to(tl.int32), PARTITION), partitions)
    column = tl.arange(0, SPEC.value_columns)[None, None, :]
    state = empty_state(1, SPEC.value_columns)
    for first in range(0, used, PARTS):
        partition = first + tl.arange(0, PARTS)[:, None]
        index, mask = tl.program_id(0).to(tl.int64) * partitions + partition, partition < used
        parts = tl.load(
            partial_out + index[:, :, None] * SPEC.value_size + column,
            mask[:, :, None] & (column < SPEC.value_size),
            0.0,
        )
        maxes, sums = tl.load(max_logits + index, mask, LOWEST), tl.load(exp_sums + index, mask, 0.0)
        state = absorb_parts(state, maxes, sums, parts.to(tl.float32), LOG2_E)
    row = tl.program_id(0) + tl.arange(0, 1)
    store_result(out, None, row // HEADS, row % HEADS, row >= 0, state, 0, SPEC)


def _plan(call: PartitionedAttention, target: Target, config: PagedConfig) -> Plan:
    sequences, heads, partitions = call.max_logits.shape
    inputs, spec, merge = inputs_of(call.whole(), target), spec_of(call.whole(), config), MERGE[target]
    shared = {
        "seq_lens": vector_of(call.seq_lens),
        "max_logits": call.max_logits,
        "exp_sums": call.exp_sums,
        "partial_out": call.partial_out,
        "partitions": partitions,
        "SPEC": spec,
    }
    grid = sequences * partitions * spec.groups, ceil_div(spec.group_size, spec.block_m)
    merged = shared | {"out": heads_of(call.out), "PARTS": merge.partitions}
    return [
        Launch(attend_partition_kernel, grid, shared | inputs, config.num_warps, config.num_stages, config.options),
        Launch(merge_partitions_kernel, (sequences * heads,), merged, merge.num_warps),
    ]


PORTABLE = Variant(name="portable", configure=lambda call, target: configure(call.whole(), target), plan=_plan)
