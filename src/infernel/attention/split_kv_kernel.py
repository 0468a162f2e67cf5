"""Split-KV, as in flash-decoding: where a tile's splits leave their parts, and the kernel that merges them."""

from typing import Any

import triton
import triton.language as tl

from infernel.attention.scheduler_device import Batch, divide_batch, locate, tile_extent
from infernel.attention.tile_device import QueryRows, Spec
from infernel.attention.tuning import SPLIT_MERGE, PortableConfig
from infernel.device.pdl import await_inputs
from infernel.device.softmax import LOWEST, SoftmaxState, absorb_parts, empty_state, log_sum_exp, normalised
from infernel.device.strided import Heads, Vector, head_pointers
from infernel.runtime.plan import Launch, Plan, clamp, next_power_of_2
from infernel.runtime.target import Target


@triton.jit
def store_result(
    out: Heads,
    lse: Heads,
    token: tl.tensor,
    head: tl.tensor,
    is_row: tl.tensor,
    state: SoftmaxState,
    first_column: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    column = first_column + tl.arange(0, state.acc.shape[1])
    tl.store(
        head_pointers(out, token, head, column),
        normalised(state),
        is_row[:, None] & (column < SPEC.value_size)[None, :],
    )
    if lse is not None:
        logs = log_sum_exp(state)
        tl.store(
            head_pointers(lse, token, head, tl.arange(0, 1)),
            logs[:, None],
            (is_row & (first_column == 0))[:, None],
        )


@triton.jit
def scratch_pointers(
    scratch: tl.tensor, item: tl.tensor, group: tl.tensor, row: tl.tensor, SPEC: tl.constexpr, SCHEDULE: tl.constexpr
) -> tl.tuple:
    """Where a split keeps a row's max, its sum and the first column of its result."""
    SCRATCH_ROWS: tl.constexpr = SCHEDULE.slots * SPEC.groups * SPEC.block_m
    index = (item * SPEC.groups + group) * SPEC.block_m + row
    return scratch + index, scratch + SCRATCH_ROWS + index, scratch + 2 * SCRATCH_ROWS + index * SPEC.value_columns


@triton.jit
def store_split(
    out: Heads,
    lse: Heads,
    scratch: tl.tensor,
    item: tl.tensor,
    group: tl.tensor,
    splits: tl.tensor,
    rows: QueryRows,
    state: SoftmaxState,
    SPEC: tl.constexpr,
    SCHEDULE: tl.constexpr,
) -> None:
    """Stores the result of a tile that is not split, or else leaves this split's part for the merge."""
    token, head, _, is_row = rows
    if splits == 1:
        store_result(out, lse, token, head, is_row, state, 0, SPEC)
    else:
        maxes, sums, parts = scratch_pointers(scratch, item, group, tl.arange(0, SPEC.block_m), SPEC, SCHEDULE)
        tl.store(maxes, state.row_max, is_row)
        tl.store(sums, state.row_sum, is_row)
        tl.store(parts[:, None] + tl.arange(0, SPEC.value_columns)[None, :], normalised(state), is_row[:, None])


@triton.jit
def _merge_rows(
    scratch: tl.tensor,
    splits: tl.tuple,
    row: tl.tensor,
    is_row: tl.tensor,
    column: tl.tensor,
    SPEC: tl.constexpr,
    SCHEDULE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> SoftmaxState:
    """A tile for each split. Summing one tile of them all would go through shared memory, with many bank conflicts."""
    first_item, count, group = splits
    row_max, row_sum, acc = empty_state(CONFIG.rows_at_once, column.shape[0])
    for first in range(0, count, CONFIG.splits_at_once):
        parts: tl.tuple = ()
        new_max = row_max
        for part in tl.static_range(CONFIG.splits_at_once):
            maxes, sums, results = scratch_pointers(scratch, first_item + first + part, group, row, SPEC, SCHEDULE)
            mask = is_row & (first + part < count)
            result = tl.load(results[:, None] + column[None, :], mask[:, None], 0.0)
            part_max = tl.load(maxes, mask, LOWEST)
            parts += ((part_max, tl.load(sums, mask, 0.0), result),)
            new_max = tl.maximum(new_max, part_max)
        rescale = tl.exp2(row_max - new_max)
        row_max, row_sum, acc = new_max, row_sum * rescale, acc * rescale[:, None]
        for part in tl.static_range(CONFIG.splits_at_once):
            part_max, part_sum, result = parts[part]
            weight = part_sum * tl.exp2(part_max - row_max)
            row_sum, acc = row_sum + weight, acc + weight[:, None] * result
    return SoftmaxState(row_max, row_sum, acc)


@triton.jit
def _merge_line(
    scratch: tl.tensor,
    splits: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    PARTS: tl.constexpr,
    SPEC: tl.constexpr,
    SCHEDULE: tl.constexpr,
) -> SoftmaxState:
    """Some columns of one row, from all splits at once."""
    first_item, count, group = splits
    part = tl.arange(0, PARTS)[:, None]
    maxes, sums, results = scratch_pointers(scratch, first_item + part, group, row[None, :], SPEC, SCHEDULE)
    mask = part < count
    lines = tl.load(results[:, :, None] + column[None, None, :], mask[:, :, None], 0.0)
    state = empty_state(1, column.shape[0])
    return absorb_parts(state, tl.load(maxes, mask, LOWEST), tl.load(sums, mask, 0.0), lines, 1.0)


@triton.jit
def _store_merged(
    out: Heads,
    lse: Heads,
    tile: tl.tuple,
    row: tl.tensor,
    state: SoftmaxState,
    first_column: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    first_row, first_pair, last_pair, group = tile
    pair = first_pair + row
    token, head = first_row + pair // SPEC.group_size, group * SPEC.group_size + pair % SPEC.group_size
    store_result(out, lse, token, head, pair < last_pair, state, first_column, SPEC)


@triton.jit(do_not_specialize=["first", "count"])
def merge_splits_kernel(
    seq_lens: Vector,
    query_starts: Vector,
    out: Heads,
    lse: Heads,
    scratch: tl.tensor,
    first: tl.int32,
    count: tl.int32,
    SPEC: tl.constexpr,
    SCHEDULE: tl.constexpr,
    CONFIG: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LINE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The programs of a tile's splits share out COLUMNS columns of its rows, and each merges all splits of its share.

    Latency limits it, so it goes by rows or by lines, whichever takes fewer trips to memory.
    """
    item, group = tl.program_id(0) // SPEC.groups, tl.program_id(0) % SPEC.groups
    # The lengths may be read early: the attention kernel had waited for them before it let this one start.
    sequence, tile, split, splits = locate(seq_lens, query_starts, first, count, item, SPEC, SCHEDULE)
    first_row, _, first_pair, last_pair = tile_extent(seq_lens, query_starts, sequence, tile, SPEC)
    await_inputs(PDL)
    if splits < 2:
        return
    LINES: tl.constexpr = COLUMNS // LINE
    rows, origin = last_pair - first_pair, tl.program_id(1) * COLUMNS
    parts, extent = (item - split, splits, group), (first_row, first_pair, last_pair, group)
    if splits * splits > CONFIG.splits_at_once * LINES * rows:
        for line in range(split, rows * LINES, splits):
            row, start = line // LINES + tl.arange(0, 1), origin + line % LINES * LINE
            merged_line = _merge_line(scratch, parts, row, start + tl.arange(0, LINE), PARTS, SPEC, SCHEDULE)
            _store_merged(out, lse, extent, row, merged_line, start, SPEC)
    else:
        for lead in range(split * CONFIG.rows_at_once, rows, splits * CONFIG.rows_at_once):
            some = lead + tl.arange(0, CONFIG.rows_at_once)
            state = _merge_rows(
                scratch, parts, some, some < rows, origin + tl.arange(0, COLUMNS), SPEC, SCHEDULE, CONFIG
            )
            _store_merged(out, lse, extent, some, state, origin, SPEC)


def merge_launch(shared: dict[str, Any], target: Target) -> Launch:
    """`shared` is from `divide_batch`."""
    spec, schedule, config = shared["SPEC"], shared["SCHEDULE"], SPLIT_MERGE[target]
    parts = next_power_of_2(min(schedule.slots, schedule.max_splits))
    columns = min(config.columns, spec.value_columns)
    line = min(columns, clamp(config.line_tile // parts, config.min_line, config.max_line))
    sizes = {"CONFIG": config, "PARTS": parts, "COLUMNS": columns, "LINE": line}
    return Launch(merge_splits_kernel, (schedule.slots * spec.groups, spec.value_columns // columns), shared | sizes)


def plan_split_kv(
    kernel: Any, inputs: dict[str, Any], call: Batch, spec: Spec, config: PortableConfig, target: Target
) -> Plan:
    """Runs `kernel` with a program for each work tile that there can be, and then the merge."""
    launches = []
    for shared, max_tiles in divide_batch(call, spec, config, config.programs_per_sm, target):
        attend = Launch(kernel, (max_tiles,), shared | inputs, config.num_warps, config.num_stages, config.options)
        launches += [attend, merge_launch(shared, target)]
    return launches
