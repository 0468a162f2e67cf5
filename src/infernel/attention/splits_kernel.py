"""Splits of an attention kernel's keys: their ranges, where they leave their parts, and the kernel that merges them."""

from typing import Any

import triton
import triton.language as tl

from infernel.attention.schedule_device import locate, tile_extent
from infernel.device.pdl import await_inputs
from infernel.device.softmax import LN_2, LOWEST, absorb_parts, empty_state, normalised
from infernel.device.strided import Heads, Vector, head_pointers
from infernel.runtime.plan import Launch, clamp, next_power_of_2

PROGRAM_COLUMNS = 128
# What a merging program loads at once: some rows of a few splits, or a line of one row of them all.
FEW_SPLITS, FEW_ROWS = tl.constexpr(4), tl.constexpr(8)
LINE_TILE, SHORTEST_LINE, LONGEST_LINE = 1024, 32, 64


@triton.jit
def store_result(
    out: Heads,
    lse: Heads,
    token: tl.tensor,
    head: tl.tensor,
    is_row: tl.tensor,
    state: tl.tuple,
    first_column: tl.tensor,
    S: tl.constexpr,
) -> None:
    column = first_column + tl.arange(0, state[2].shape[1])
    tl.store(
        head_pointers(out, token, head, column), normalised(state), is_row[:, None] & (column < S.value_size)[None, :]
    )
    if lse is not None:
        log_total = (state[0] + tl.log2(state[1])) * LN_2
        tl.store(
            head_pointers(lse, token, head, tl.arange(0, 1)),
            log_total[:, None],
            (is_row & (first_column == 0))[:, None],
        )


@triton.jit
def scratch_pointers(
    scratch: tl.tensor, item: tl.tensor, group: tl.tensor, row: tl.tensor, S: tl.constexpr, W: tl.constexpr
) -> tl.tuple:
    """Where a split keeps a row's peak, its total and the first column of its result."""
    SCRATCH_ROWS: tl.constexpr = W.slots * S.groups * S.rows
    index = (item * S.groups + group) * S.rows + row
    return scratch + index, scratch + SCRATCH_ROWS + index, scratch + 2 * SCRATCH_ROWS + index * S.value_columns


@triton.jit
def store_split(
    out: Heads,
    lse: Heads,
    scratch: tl.tensor,
    item: tl.tensor,
    group: tl.tensor,
    splits: tl.tensor,
    rows: tl.tuple,
    state: tl.tuple,
    S: tl.constexpr,
    W: tl.constexpr,
) -> None:
    """Stores the result of a tile that is not split, or else leaves this split's part for the merge."""
    token, head, _, is_row = rows
    if splits == 1:
        store_result(out, lse, token, head, is_row, state, 0, S)
    else:
        peaks, totals, parts = scratch_pointers(scratch, item, group, tl.arange(0, S.rows), S, W)
        tl.store(peaks, state[0], is_row)
        tl.store(totals, state[1], is_row)
        tl.store(parts[:, None] + tl.arange(0, S.value_columns)[None, :], normalised(state), is_row[:, None])


@triton.jit
def keys_of_split(start: tl.tensor, end: tl.tensor, split: tl.tensor, splits: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """A split's share of the keys from `start` to `end`, cut between steps."""
    first_step = start // S.keys
    steps = tl.maximum(tl.cdiv(end, S.keys) - first_step, 0)
    start = tl.maximum(start, (first_step + steps * split // splits) * S.keys)
    return start, tl.minimum(end, (first_step + steps * (split + 1) // splits) * S.keys)


@triton.jit
def _merge_rows(
    scratch: tl.tensor,
    splits: tl.tuple,
    row: tl.tensor,
    is_row: tl.tensor,
    column: tl.tensor,
    S: tl.constexpr,
    W: tl.constexpr,
) -> tl.tuple:
    """A tile for each split. Summing one tile of them all would go through shared memory, with many bank conflicts."""
    first_item, count, group = splits
    peak, total, mixed = empty_state(FEW_ROWS, column.shape[0])
    for first in range(0, count, FEW_SPLITS):
        parts: tl.tuple = ()
        new_peak = peak
        for part in tl.static_range(FEW_SPLITS):
            peaks, totals, results = scratch_pointers(scratch, first_item + first + part, group, row, S, W)
            mask = is_row & (first + part < count)
            result = tl.load(results[:, None] + column[None, :], mask[:, None], 0.0)
            parts += ((tl.load(peaks, mask, LOWEST), tl.load(totals, mask, 0.0), result),)
            new_peak = tl.maximum(new_peak, parts[part][0])
        decay = tl.exp2(peak - new_peak)
        peak, total, mixed = new_peak, total * decay, mixed * decay[:, None]
        for part in tl.static_range(FEW_SPLITS):
            weight = parts[part][1] * tl.exp2(parts[part][0] - peak)
            total, mixed = total + weight, mixed + weight[:, None] * parts[part][2]
    return peak, total, mixed


@triton.jit
def _merge_line(
    scratch: tl.tensor,
    splits: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    PARTS: tl.constexpr,
    S: tl.constexpr,
    W: tl.constexpr,
) -> tl.tuple:
    """Some columns of one row, from all splits at once."""
    first_item, count, group = splits
    part = tl.arange(0, PARTS)[:, None]
    peaks, totals, results = scratch_pointers(scratch, first_item + part, group, row[None, :], S, W)
    mask = part < count
    lines = tl.load(results[:, :, None] + column[None, None, :], mask[:, :, None], 0.0)
    state = empty_state(1, column.shape[0])
    return absorb_parts(state, tl.load(peaks, mask, LOWEST), tl.load(totals, mask, 0.0), lines, 1.0)


@triton.jit
def _store_merged(
    out: Heads, lse: Heads, tile: tl.tuple, row: tl.tensor, state: tl.tuple, first_column: tl.tensor, S: tl.constexpr
) -> None:
    first_row, first_pair, last_pair, group = tile
    pair = first_pair + row
    token, head = first_row + pair // S.group_size, group * S.group_size + pair % S.group_size
    store_result(out, lse, token, head, pair < last_pair, state, first_column, S)


@triton.jit(do_not_specialize=["first", "count"])
def merge_splits_kernel(
    seq_lens: Vector,
    query_starts: Vector,
    out: Heads,
    lse: Heads,
    scratch: tl.tensor,
    first: tl.int32,
    count: tl.int32,
    S: tl.constexpr,
    W: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LINE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The programs of a tile's splits share out COLUMNS columns of its rows, and each merges all splits of its share.

    Latency limits it, so it goes by rows or by lines, whichever takes fewer trips to memory.
    """
    item, group = tl.program_id(0) // S.groups, tl.program_id(0) % S.groups
    # The lengths may be read early: the attention kernel had waited for them before it let this one start.
    sequence, tile, split, splits = locate(seq_lens, query_starts, first, count, item, S, W)
    first_row, _, first_pair, last_pair = tile_extent(seq_lens, query_starts, sequence, tile, S)
    await_inputs(PDL)
    if splits < 2:
        return
    LINES: tl.constexpr = COLUMNS // LINE
    rows, origin = last_pair - first_pair, tl.program_id(1) * COLUMNS
    parts, extent = (item - split, splits, group), (first_row, first_pair, last_pair, group)
    if splits * splits > FEW_SPLITS * LINES * rows:
        for line in range(split, rows * LINES, splits):
            row, start = line // LINES + tl.arange(0, 1), origin + line % LINES * LINE
            _store_merged(
                out,
                lse,
                extent,
                row,
                _merge_line(scratch, parts, row, start + tl.arange(0, LINE), PARTS, S, W),
                start,
                S,
            )
    else:
        for lead in range(split * FEW_ROWS, rows, splits * FEW_ROWS):
            some = lead + tl.arange(0, FEW_ROWS)
            state = _merge_rows(scratch, parts, some, some < rows, origin + tl.arange(0, COLUMNS), S, W)
            _store_merged(out, lse, extent, some, state, origin, S)


def merge_launch(shared: dict[str, Any]) -> Launch:
    """`shared` is from `paged_kernel.divide_batch`."""
    spec, schedule = shared["S"], shared["W"]
    parts = next_power_of_2(min(schedule.slots, schedule.max_splits))
    columns = min(PROGRAM_COLUMNS, spec.value_columns)
    line = min(columns, clamp(LINE_TILE // parts, SHORTEST_LINE, LONGEST_LINE))
    sizes = {"PARTS": parts, "COLUMNS": columns, "LINE": line}
    return Launch(merge_splits_kernel, (schedule.slots * spec.groups, spec.value_columns // columns), shared | sizes)
