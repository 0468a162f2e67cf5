"""The MLA kernel for any GPU."""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from infernel.attention.limits import MAX_KEYS
from infernel.attention.mla.cache_device import Pages, page_pointers, pages_of
from infernel.attention.mla.op import MlaAttention
from infernel.attention.mla.pairs_device import load_pairs, split_pairs
from infernel.attention.mla.spec import spec_of
from infernel.attention.mla.tuning import PORTABLE_TUNING
from infernel.attention.scheduler_device import (
    Piece,
    keys_of_piece,
    lay_out,
    mean_queries,
    own_span,
    piece_at,
    prefetch_metadata,
    scratch_row,
    tile_extent,
)
from infernel.attention.split_kv_kernel import plan_split_kv, store_split
from infernel.attention.tile_device import QueryRows, fp16_factors, load_block_ids, locate_keys
from infernel.attention.tuning import MIN_DOT, PortableConfig
from infernel.device.axes import Axes, loose_axes_of, pointer_at, stride_of
from infernel.device.pdl import await_inputs
from infernel.device.scalars import read_scalar, scalar_argument
from infernel.device.softmax import LOG2_E, SoftmaxState, absorb_keys, capped, empty_state
from infernel.device.strided import Heads, Vector, head_pointers, heads_of, load_at
from infernel.runtime.plan import Plan, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


@triton.jit
def _load_query(query: Heads, rows: QueryRows, SIZE: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    token, head, _, is_row = rows
    column = tl.arange(0, COLUMNS)
    return tl.load(head_pointers(query, token, head, column), is_row[:, None] & (column < SIZE)[None, :], 0)


@triton.jit
def _load_columns(
    pages: Pages, where: tl.tuple, FIRST: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Zeros for unused keys: their slots may hold NaN, which a weight of zero would not cancel."""
    block, slot, used = where
    column = tl.arange(0, COLUMNS)
    return tl.load(page_pointers(pages, block, slot, FIRST + column), used[:, None] & (column < SIZE)[None, :], 0)


@triton.jit
def _cap_and_mask(logits: tl.tensor, limits: tl.tuple, step: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """`limits` is the last key that each row sees, and the end of the keys that all rows see."""
    last_key, shared_end = limits
    if SPEC.softcap is not None:
        logits = capped(logits, SPEC.softcap)
    # The branch also hides from Triton that one GEMM feeds the next. It would lay all warps along the rows,
    # and with 64 rows its two warpgroups would compute the same logits.
    if (step + 1) * SPEC.block_n > shared_end:
        logits = tl.where(
            tl.arange(0, SPEC.block_n)[None, :] <= (last_key - step * SPEC.block_n)[:, None], logits, float("-inf")
        )
    return logits


@triton.jit
def _attend_floats(
    query: tl.tensor,
    rope_query: tl.tensor,
    gain: tl.tensor,
    limits: tl.tuple,
    cache: Pages,
    rope_cache: Pages,
    keys: tl.tuple,
    SPEC: tl.constexpr,
) -> SoftmaxState:
    PAGE_SIZE: tl.constexpr = cache.layout.page_size
    pages, start, end = keys
    state = empty_state(SPEC.block_m, SPEC.value_columns)
    next_ids = load_block_ids(pages, start, end, start // SPEC.block_n, PAGE_SIZE, SPEC)
    for step in range(start // SPEC.block_n, tl.cdiv(end, SPEC.block_n)):
        key, _page, slot = locate_keys(step, PAGE_SIZE, SPEC)
        where = next_ids, slot, key < end
        next_ids = load_block_ids(pages, start, end, step + 1, PAGE_SIZE, SPEC)
        latents = _load_columns(cache, where, 0, SPEC.value_size, SPEC.value_columns)
        rope_keys = _load_columns(rope_cache, where, SPEC.rope_offset, SPEC.rope_size, SPEC.key_columns)
        logits = tl.dot(rope_query, tl.trans(rope_keys), input_precision="ieee") * gain[:, None]
        logits += tl.dot(query, tl.trans(latents), input_precision="ieee") * gain[:, None]
        logits = _cap_and_mask(logits, limits, step, SPEC)
        state = absorb_keys(state, logits, tl.full((SPEC.block_m,), 1.0, tl.float32), latents)
    return state


@triton.jit
def _even_and_odd(query: tl.tensor, factor: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """Sums, not `tl.split`: if Triton can trace an operand to an 8-bit load, it stops pipelining the latents."""
    pairs = (query.to(tl.float32) * factor[:, None]).reshape(query.shape[0], query.shape[1] // 2, 2)
    is_odd = (tl.arange(0, 2) == 1)[None, None, :]
    return tl.sum(tl.where(is_odd, 0.0, pairs), 2).to(DTYPE), tl.sum(tl.where(is_odd, pairs, 0.0), 2).to(DTYPE)


@triton.jit
def _score_pairs(query: tl.tuple, pairs: tl.tensor, CODES: tl.constexpr) -> tl.tensor:
    even_query, odd_query = query
    even, odd = split_pairs(tl.trans(pairs), CODES)
    scores = tl.dot(even_query, even.to(even_query.dtype), input_precision="ieee")
    return tl.dot(odd_query, odd.to(odd_query.dtype), scores, input_precision="ieee")


@triton.jit
def _attend_codes(
    query: tl.tensor,
    rope_query: tl.tensor,
    gain: tl.tensor,
    limits: tl.tuple,
    cache: Pages,
    rope_cache: Pages,
    slot_scales: Axes,
    keys: tl.tuple,
    DTYPE: tl.constexpr,
    SPEC: tl.constexpr,
) -> SoftmaxState:
    """Like `_attend_floats` for an 8-bit cache, with GEMMs in DTYPE."""
    PAGE_SIZE: tl.constexpr = cache.layout.page_size
    pages, start, end = keys
    factor = tl.full((SPEC.block_m,), 1.0, tl.float32)
    if query.dtype == tl.bfloat16:
        largest = tl.maximum(tl.max(tl.abs(query.to(tl.float32)), 1), tl.max(tl.abs(rope_query.to(tl.float32)), 1))
        factor, inverse = fp16_factors(largest)
        gain *= inverse
    halves, rope_halves = _even_and_odd(query, factor, DTYPE), _even_and_odd(rope_query, factor, DTYPE)
    row_max, row_sum, acc_even = empty_state(SPEC.block_m, SPEC.value_columns // 2)
    acc_odd = acc_even
    next_ids = load_block_ids(pages, start, end, start // SPEC.block_n, PAGE_SIZE, SPEC)
    for step in range(start // SPEC.block_n, tl.cdiv(end, SPEC.block_n)):
        key, _page, slot = locate_keys(step, PAGE_SIZE, SPEC)
        where = next_ids, slot, key < end
        next_ids = load_block_ids(pages, start, end, step + 1, PAGE_SIZE, SPEC)
        latents = load_pairs(cache, where, 0, SPEC.value_size, SPEC.value_columns, SPEC.codes)
        rope_keys = load_pairs(rope_cache, where, SPEC.rope_offset, SPEC.rope_size, SPEC.key_columns, SPEC.codes)
        scores, rope_scores = (
            _score_pairs(halves, latents, SPEC.codes),
            _score_pairs(rope_halves, rope_keys, SPEC.codes),
        )
        if slot_scales is not None:
            block, _slot, used = where
            pointers = pointer_at(slot_scales, (block, slot))
            latent_scale = tl.load(pointers, used, 0.0)[None, :]
            scores *= latent_scale
            rope_scores *= tl.load(pointers + stride_of(slot_scales, 2), used, 0.0)[None, :]
        logits = _cap_and_mask((scores + rope_scores) * gain[:, None], limits, step, SPEC)
        # A latent's scale joins its weight. Counting it in the max keeps that product inside fp16's range.
        heights = logits if slot_scales is None else logits + tl.log2(tl.maximum(tl.abs(latent_scale), 2.0**-64))
        new_max = tl.maximum(row_max, tl.max(heights, 1))
        weights, rescale = tl.exp2(logits - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
        if slot_scales is not None:
            weights *= latent_scale
        even, odd = split_pairs(latents, SPEC.codes)
        acc_even = tl.dot(weights.to(DTYPE), even.to(DTYPE), acc_even * rescale[:, None], input_precision="ieee")
        acc_odd = tl.dot(weights.to(DTYPE), odd.to(DTYPE), acc_odd * rescale[:, None], input_precision="ieee")
    return SoftmaxState(row_max, row_sum, tl.interleave(acc_even, acc_odd))


@triton.jit
def _attend(
    query: Heads,
    rope_query: Heads,
    query_scales: Heads,
    cache: Pages,
    rope_cache: Pages,
    slot_scales: Axes,
    cache_scale: tl.tuple,
    scale: tl.tensor,
    rows: QueryRows,
    keys: tl.tuple,
    limits: tl.tuple,
    DTYPE: tl.constexpr,
    SPEC: tl.constexpr,
) -> SoftmaxState:
    """DTYPE is that of the GEMMs with an 8-bit cache."""
    latent_tile = _load_query(query, rows, SPEC.value_size, SPEC.value_columns)
    rope_tile = _load_query(rope_query, rows, SPEC.rope_size, SPEC.key_columns)
    gain = tl.full((SPEC.block_m,), scale, tl.float32) * LOG2_E
    if SPEC.codes is None:
        state = _attend_floats(latent_tile, rope_tile, gain, limits, cache, rope_cache, keys, SPEC)
    else:
        common_scale = read_scalar(cache_scale[0], cache_scale[1])
        if query_scales is not None:
            gain *= _load_query(query_scales, rows, 1, 1).reshape(SPEC.block_m)
        row_max, row_sum, acc = _attend_codes(
            latent_tile, rope_tile, gain * common_scale, limits, cache, rope_cache, slot_scales, keys, DTYPE, SPEC
        )
        state = SoftmaxState(row_max, row_sum, acc * common_scale)
    return state


@triton.jit
def _work_of(
    piece: Piece,
    seq_lens: Vector,
    query_starts: Vector,
    block_table: tl.tensor,
    table_row_stride: tl.tensor,
    capacity: tl.tensor,
    SPEC: tl.constexpr,
    IS_STREAMED: tl.constexpr,
) -> tl.tuple:
    """Its rows, keys and limits, as `_attend` takes them, and its splits."""
    sequence = piece.sequence
    first_row, first_position, first_pair, last_pair = tile_extent(seq_lens, query_starts, sequence, piece.tile, SPEC)
    pair = first_pair + tl.arange(0, SPEC.block_m)
    position = first_position + pair // SPEC.group_size
    rows = QueryRows(first_row + pair // SPEC.group_size, pair % SPEC.group_size, position, pair < last_pair)
    if SPEC.lookahead > 0:
        end = load_at(seq_lens, sequence, sequence >= 0).to(tl.int32)
    else:
        end = first_position + (last_pair - 1) // SPEC.group_size + 1
    start, end, splits = keys_of_piece(0, tl.minimum(tl.maximum(end, 0), capacity), piece, SPEC, IS_STREAMED)
    shared_end = first_position + first_pair // SPEC.group_size + 1 + SPEC.lookahead
    limits = tl.minimum(position + SPEC.lookahead, end - 1), tl.minimum(shared_end, end)
    return rows, (block_table + sequence * table_row_stride, start, end), limits, splits


@triton.jit(do_not_specialize=["first", "count", "table_row_stride", "capacity"])
def mla_attention_kernel(
    query: Heads,
    rope_query: Heads,
    query_scales: Heads,
    cache: Pages,
    rope_cache: Pages,
    slot_scales: Axes,
    cache_scale: tl.tuple,
    scale: tl.float32,
    block_table: tl.tensor,
    seq_lens: Vector,
    query_starts: Vector,
    out: Heads,
    lse: Heads,
    scratch: tl.tensor,
    first: tl.int32,
    count: tl.int32,
    table_row_stride: tl.int64,
    capacity: tl.int32,
    SPEC: tl.constexpr,
    SCHEDULE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program attends the pieces of its span, each a tile of (token, head) pairs over some keys, loaded once.

    With few heads the cache's bytes limit it; with 128, the tensor cores.
    """
    if PDL:
        prefetch_metadata(
            seq_lens, block_table, first, count, table_row_stride, capacity // cache.layout.page_size, SPEC
        )
    await_inputs(PDL)
    line = lay_out(seq_lens, query_starts, first, count, SPEC, SCHEDULE)
    for IS_STREAMED in tl.static_range(2 if SCHEDULE.streams else 1):
        if (line.span > 1) == IS_STREAMED:
            place, stop, pieces = own_span(line, SPEC, IS_STREAMED)
            for turn in tl.range(pieces, disable_licm=True):
                piece, part = piece_at(line, first, place, stop), scratch_row(turn, SPEC, SCHEDULE)
                place += piece.high - piece.low
                if piece.width > 0:
                    rows, keys, limits, splits = _work_of(
                        piece, seq_lens, query_starts, block_table, table_row_stride, capacity, SPEC, IS_STREAMED
                    )
                    state = _attend(
                        query, rope_query, query_scales, cache, rope_cache, slot_scales, cache_scale, scale, rows, keys,
                        limits, tl.float32 if out.pointer.dtype.element_ty == tl.float32 else tl.float16, SPEC,
                    )  # fmt: skip
                    store_split(out, lse, scratch, part, splits, rows, state, SPEC, SCHEDULE.scratch_rows)


def _configure(call: MlaAttention, target: Target) -> PortableConfig:
    """The tuned config for this kind of call, shrunk to the target's shared memory."""
    tuning, is_8_bits = PORTABLE_TUNING[target], call.cache.itemsize == 1
    rows = target.planned_count(mean_queries(call), 1) * call.query.shape[1]
    if call.out.dtype == torch.float32:
        config = tuning.fp32
    elif rows <= tuning.few_heads.block_m:
        config = tuning.few_heads_8_bits if is_8_bits else tuning.few_heads
    else:
        config = tuning.many_heads if is_8_bits or rows <= tuning.many_heads.block_m else tuning.most_heads_16_bits
    while _shared_memory(call, config) > target.shared_memory:
        if config.block_n > MIN_DOT:
            config = replace(config, block_n=config.block_n // 2)
        elif config.num_stages > 1:
            config = replace(config, num_stages=config.num_stages - 1)
        else:
            break
    return config


def _shared_memory(call: MlaAttention, config: PortableConfig) -> int:
    """An upper bound. Only WGMMA, which takes 64 rows, needs a buffer for every stage."""
    width = sum(max(next_power_of_2(query.shape[2]), 2 * MIN_DOT) for query in (call.query, call.rope_query))
    buffers = config.num_stages if config.block_m == 64 else max(1, config.num_stages - 1)
    return (buffers * config.block_n * call.cache.itemsize + config.block_m * call.out.itemsize) * width + 8192


def _plan(call: MlaAttention, target: Target, config: PortableConfig) -> Plan:
    spec = spec_of(call, config.block_m, config.block_n, target)
    inputs = {
        "query": heads_of(call.query),
        "rope_query": heads_of(call.rope_query),
        "query_scales": heads_of(call.query_scales),
        "cache": pages_of(call.cache),
        "rope_cache": pages_of(call.rope_keys),
        "slot_scales": loose_axes_of(call.slot_scales),
        "cache_scale": scalar_argument(call.cache_scale if spec.codes and spec.codes.fp8 else 1.0),
        "scale": call.scale,
        "block_table": call.block_table,
        "table_row_stride": call.block_table.stride(0),
        "capacity": min(call.capacity, MAX_KEYS),
    }
    return plan_split_kv(mla_attention_kernel, inputs, call, spec, config, target)


PORTABLE = Variant(name="portable", configure=_configure, plan=_plan)
