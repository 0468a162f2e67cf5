"""Split-KV, as in flash-decoding: where a tile's splits leave their parts, and the kernel that merges them."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from infernel.attention.scheduler_device import Batch, divide_batch, lay_out, piece_at, tile_extent
from infernel.attention.tile_device import QueryRows, Spec, tokens_and_heads
from infernel.attention.tuning import SPLIT_MERGE, ListConfig, PortableConfig
from infernel.attention.work_list_device import FIELDS, PART_COUNT, TILE_COUNTER, load_work_tile
from infernel.device.pdl import release_and_await
from infernel.device.softmax import (
    LOWEST,
    SoftmaxState,
    absorb_parts,
    empty_state,
    fold,
    log_sum_exp,
    normalised,
    sink_statistics,
)
from infernel.device.strided import Heads, Vector, head_pointers, heads_of, load_at, vector_of
from infernel.runtime.plan import Launch, Plan, ceil_div, clamp, next_power_of_2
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
def scratch_pointers(scratch: tl.tensor, row: tl.tensor, SPEC: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """Where a row of scratch has its max, its sum and the first column of its result."""
    return scratch + row, scratch + ROWS + row, scratch + 2 * ROWS + row * SPEC.value_columns


@triton.jit
def store_part(
    scratch: tl.tensor, part: tl.tensor, is_row: tl.tensor, state: SoftmaxState, SPEC: tl.constexpr, ROWS: tl.constexpr
) -> None:
    """Leaves a split's result for the merge."""
    maxes, sums, results = scratch_pointers(scratch, part + tl.arange(0, SPEC.block_m), SPEC, ROWS)
    tl.store(maxes, state.row_max, is_row)
    tl.store(sums, state.row_sum, is_row)
    tl.store(results[:, None] + tl.arange(0, SPEC.value_columns)[None, :], normalised(state), is_row[:, None])


@triton.jit
def store_split(
    out: Heads,
    lse: Heads,
    scratch: tl.tensor,
    part: tl.tensor,
    splits: tl.tensor,
    rows: QueryRows,
    state: SoftmaxState,
    SPEC: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Stores the result of a tile that is not split, or else its part."""
    if splits == 1:
        store_result(out, lse, rows.token, rows.head, rows.is_row, state, 0, SPEC)
    else:
        store_part(scratch, part, rows.is_row, state, SPEC, ROWS)


@triton.jit
def sink_state(sinks: Vector, head: tl.tensor, is_row: tl.tensor, COLUMNS: tl.constexpr) -> SoftmaxState:
    """What a result starts from. A split starts from nothing, and the merge adds the sinks."""
    state = empty_state(head.shape[0], COLUMNS)
    if sinks is not None:
        row_max, row_sum = sink_statistics(tl.where(is_row, load_at(sinks, head, is_row), float("-inf")))
        state = SoftmaxState(row_max, row_sum, state.acc)
    return state


class Parts(NamedTuple):
    """Of one tile."""

    scratch: tl.tensor
    first: tl.tensor
    stride: tl.tensor
    detour: tl.tensor
    """By which the first part lies further on. Like the two above, it is in rows of scratch."""
    count: tl.tensor


@triton.jit
def _row_of(parts: Parts, part: tl.tensor) -> tl.tensor:
    return parts.first + part * parts.stride + tl.where(part == 0, parts.detour, 0)


@triton.jit
def _merge_rows(
    state: SoftmaxState,
    parts: Parts,
    row: tl.tensor,
    is_row: tl.tensor,
    column: tl.tensor,
    SPEC: tl.constexpr,
    ROWS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> SoftmaxState:
    """A tile for each split. Summing one tile of them all would go through shared memory, with many bank conflicts."""
    for first in range(0, parts.count, CONFIG.splits_at_once):
        loaded: tl.tuple = ()
        for part in tl.static_range(CONFIG.splits_at_once):
            maxes, sums, results = scratch_pointers(parts.scratch, _row_of(parts, first + part) + row, SPEC, ROWS)
            mask = is_row & (first + part < parts.count)
            result = tl.load(results[:, None] + column[None, :], mask[:, None], 0.0)
            loaded += ((tl.load(maxes, mask, LOWEST), tl.load(sums, mask, 0.0), result),)
        for part in tl.static_range(CONFIG.splits_at_once):
            part_max, part_sum, result = loaded[part]
            state = fold(state, part_max, part_sum, result)
    return state


@triton.jit
def _merge_line(
    state: SoftmaxState,
    parts: Parts,
    row: tl.tensor,
    column: tl.tensor,
    PARTS: tl.constexpr,
    SPEC: tl.constexpr,
    ROWS: tl.constexpr,
) -> SoftmaxState:
    """Some columns of one row, from all splits at once."""
    part = tl.arange(0, PARTS)[:, None]
    maxes, sums, results = scratch_pointers(parts.scratch, _row_of(parts, part) + row[None, :], SPEC, ROWS)
    mask = part < parts.count
    lines = tl.load(results[:, :, None] + column[None, None, :], mask[:, :, None], 0.0)
    return absorb_parts(state, tl.load(maxes, mask, LOWEST), tl.load(sums, mask, 0.0), lines, 1.0)


@triton.jit
def _merge_share(
    out: Heads,
    lse: Heads,
    sinks: Vector,
    parts: Parts,
    tile: tl.tuple,
    share: tl.tensor,
    shares: tl.tensor,
    SPEC: tl.constexpr,
    ROWS: tl.constexpr,
    CONFIG: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """Programs share out some columns of a tile's rows, and each merges all splits of its share.

    Latency limits it, so it goes by rows or by lines, whichever takes fewer trips to memory. Only the first keeps the
    order that batch invariance needs.
    """
    LINES: tl.constexpr = SHAPE.columns // SHAPE.line
    first_row, first_pair, last_pair, group = tile
    rows, origin = last_pair - first_pair, tl.program_id(1) * SHAPE.columns
    if SPEC.segment is None and parts.count * shares > CONFIG.splits_at_once * LINES * rows:
        for line in range(share, rows * LINES, shares):
            row, start = line // LINES + tl.arange(0, 1), origin + line % LINES * SHAPE.line
            token, head = tokens_and_heads(first_row, first_pair + row, group, SPEC)
            one = sink_state(sinks, head, row < rows, SHAPE.line)
            one = _merge_line(one, parts, row, start + tl.arange(0, SHAPE.line), SHAPE.parts, SPEC, ROWS)
            store_result(out, lse, token, head, row < rows, one, start, SPEC)
    else:
        for lead in range(share * CONFIG.rows_at_once, rows, shares * CONFIG.rows_at_once):
            some, column = lead + tl.arange(0, CONFIG.rows_at_once), origin + tl.arange(0, SHAPE.columns)
            tokens, heads = tokens_and_heads(first_row, first_pair + some, group, SPEC)
            state = sink_state(sinks, heads, some < rows, SHAPE.columns)
            state = _merge_rows(state, parts, some, some < rows, column, SPEC, ROWS, CONFIG)
            store_result(out, lse, tokens, heads, some < rows, state, origin, SPEC)


@triton.jit(do_not_specialize=["first", "count"])
def merge_splits_kernel(
    seq_lens: Vector,
    query_starts: Vector,
    sinks: Vector,
    out: Heads,
    lse: Heads,
    scratch: tl.tensor,
    first: tl.int32,
    count: tl.int32,
    SPEC: tl.constexpr,
    SCHEDULE: tl.constexpr,
    CONFIG: tl.constexpr,
    SHAPE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program finds the tile that opens its span, and merges a share of that. Latency limits it."""
    item, group = tl.program_id(0) // SPEC.groups, tl.program_id(0) % SPEC.groups
    # The lengths may be read early: the attention kernel had waited for them before it let this one start.
    line = lay_out(seq_lens, query_starts, first, count, SPEC, SCHEDULE)
    place = item * line.span
    piece = piece_at(line, first, place, place + line.span)
    first_row, _, first_pair, last_pair = tile_extent(seq_lens, query_starts, piece.sequence, piece.tile, SPEC)
    # The spans before this one that the tile opens, and whether it begins within the one before those.
    share, within, shares = piece.low, tl.zeros_like(item), piece.width
    if line.span > 1:
        share, within = piece.low // line.span, (piece.low % line.span > 0).to(tl.int32)
        shares = share + tl.cdiv(piece.width - piece.low, line.span)
    release_and_await(PDL)
    if shares + within > 1:
        stride = tl.full((), SPEC.groups * SPEC.block_m, tl.int32)
        lead = tl.program_id(0) * SPEC.block_m - (share + within) * stride
        parts = Parts(scratch, lead, stride, within * SCHEDULE.spans * stride, shares + within)
        extent = first_row, first_pair, last_pair, group
        _merge_share(out, lse, sinks, parts, extent, share, shares, SPEC, SCHEDULE.scratch_rows, CONFIG, SHAPE)


@triton.jit
def merge_listed_splits_kernel(
    work_list: tl.tensor,
    sinks: Vector,
    out: Heads,
    lse: Heads,
    scratch: tl.tensor,
    SPEC: tl.constexpr,
    SIZE: tl.constexpr,
    CONFIG: tl.constexpr,
    SHAPE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program merges the shares of some of a work list's splits. Latency limits it."""
    # Likewise the list.
    count = tl.load(work_list + PART_COUNT)
    number = tl.load(work_list + FIELDS + tl.program_id(0), tl.program_id(0) < count, 0)
    release_and_await(PDL)
    tl.store(work_list + TILE_COUNTER, 0, tl.program_id(0) + tl.program_id(1) == 0)
    for index in range(tl.program_id(0), count, tl.num_programs(0)):
        work = load_work_tile(work_list, number, SIZE)
        number = tl.load(work_list + FIELDS + index + tl.num_programs(0), index + tl.num_programs(0) < count, 0)
        rows = work.last_pair - work.first_pair
        parts = Parts(scratch, work.part - work.split * rows, rows, 0, work.splits)
        extent = work.first_row, work.first_pair, work.last_pair, work.group
        _merge_share(out, lse, sinks, parts, extent, work.split, work.splits, SPEC, SIZE.scratch_rows, CONFIG, SHAPE)


@dataclass(frozen=True)
class MergeShape:
    parts: int
    columns: int
    """To a program."""
    line: int


def _merge_launch(kernel: Any, programs: int, most_splits: int, arguments: dict[str, Any], target: Target) -> Launch:
    config, parts, width = SPLIT_MERGE[target], next_power_of_2(most_splits), arguments["SPEC"].value_columns
    columns = min(config.columns, width)
    shape = MergeShape(parts, columns, min(columns, clamp(config.line_tile // parts, config.min_line, config.max_line)))
    return Launch(kernel, (programs, width // columns), arguments | {"CONFIG": config, "SHAPE": shape})


def merge_listed(
    call: Batch, shared: dict[str, Any], config: ListConfig, target: Target, sinks: Tensor | None = None
) -> Launch:
    """`shared` is from `list_work`."""
    merge = SPLIT_MERGE[target]
    # All are resident at once, so that finding nothing to merge takes no time.
    programs = target.sm_count * merge.programs_per_sm // ceil_div(shared["SPEC"].value_columns, merge.columns)
    programs = min(programs, shared["SIZE"].max_parts)
    arguments = shared | {"out": heads_of(call.out), "lse": heads_of(call.lse), "sinks": vector_of(sinks)}
    return _merge_launch(merge_listed_splits_kernel, programs, config.max_splits, arguments, target)


def plan_split_kv(
    kernel: Any, inputs: dict[str, Any], call: Batch, spec: Spec, config: PortableConfig, target: Target
) -> Plan:
    """Runs `kernel`, whose programs find their own work, and then the merge."""
    launches = []
    for shared, programs in divide_batch(call, spec, config, target):
        spans, merged = shared["SCHEDULE"].spans, shared | {"sinks": inputs.get("sinks")}
        merge = _merge_launch(merge_splits_kernel, spans * spec.groups, min(spans, config.max_splits), merged, target)
        launches += [
            Launch(kernel, (programs,), shared | inputs, config.num_warps, config.num_stages, config.options),
            # With small heads an SM has room for three programs, and an early start would give some SMs all three.
            replace(merge, releases_early=spec.key_columns >= 128),
        ]
    return launches
