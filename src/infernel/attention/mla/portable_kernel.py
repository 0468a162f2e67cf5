"""The MLA kernel."""

from dataclasses import dataclass

import triton
import triton.language as tl

from infernel.attention.mla.cache_device import Pages, page_pointers, pages_of
from infernel.attention.mla.op import MlaAttention
from infernel.attention.mla.pairs_device import Codes, codes_of, load_pairs, split_pairs
from infernel.attention.mla.tiling import choose_tiling
from infernel.attention.paged.portable_kernel import divide_batch, prefetch_metadata
from infernel.attention.paged.tile_device import Spec, fp16_factors, keys_of_step, load_block_ids
from infernel.attention.paged.tiling import MIN_DOT
from infernel.attention.schedule_device import locate, tile_extent
from infernel.attention.splits_kernel import keys_of_split, merge_launch, store_split
from infernel.device.axes import Axes, loose_axes_of, pointer_at, stride_of
from infernel.device.pdl import await_inputs
from infernel.device.scalars import read_scalar, scalar_argument
from infernel.device.softmax import LOG2_E, absorb_keys, capped, empty_state
from infernel.device.strided import Heads, Vector, head_pointers, heads_of, load_at
from infernel.runtime.plan import Launch, Plan, next_power_of_2
from infernel.runtime.target import Target


@dataclass(frozen=True)
class MlaSpec(Spec):
    """The latents are the values, so `key_columns` counts the rotary keys alone."""

    rope_size: int = 0
    rope_offset: int = 0
    codes: Codes | None = None


@triton.jit
def _load_query(query: Heads, rows: tl.tuple, SIZE: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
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
def _cap_and_mask(logits: tl.tensor, limits: tl.tuple, step: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """`limits` is the last key that each row sees, and the end of the keys that all rows see."""
    last_key, shared_end = limits
    if S.softcap is not None:
        logits = capped(logits, S.softcap)
    # The branch also hides from Triton that one product feeds the next. It would lay all warps along the rows,
    # and with 64 rows its two warpgroups would compute the same logits.
    if (step + 1) * S.keys > shared_end:
        logits = tl.where(tl.arange(0, S.keys)[None, :] <= (last_key - step * S.keys)[:, None], logits, float("-inf"))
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
    S: tl.constexpr,
) -> tl.tuple:
    PAGE_SIZE: tl.constexpr = cache.layout.page_size
    _, _, _, start, end, _ = keys
    state = empty_state(S.rows, S.value_columns)
    next_ids = load_block_ids(keys, start // S.keys, PAGE_SIZE, S)
    for step in range(start // S.keys, tl.cdiv(end, S.keys)):
        index, _key, _page, slot = keys_of_step(keys, step, PAGE_SIZE, S)
        where = next_ids, slot, index < end
        next_ids = load_block_ids(keys, step + 1, PAGE_SIZE, S)
        latents = _load_columns(cache, where, 0, S.value_size, S.value_columns)
        rope_keys = _load_columns(rope_cache, where, S.rope_offset, S.rope_size, S.key_columns)
        logits = tl.dot(rope_query, tl.trans(rope_keys), input_precision="ieee") * gain[:, None]
        logits += tl.dot(query, tl.trans(latents), input_precision="ieee") * gain[:, None]
        logits = _cap_and_mask(logits, limits, step, S)
        state = absorb_keys(state, logits, tl.full((S.rows,), 1.0, tl.float32), latents)
    return state


@triton.jit
def _even_and_odd(query: tl.tensor, factor: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """Sums, not `tl.split`: if Triton can trace an operand to an 8-bit load, it stops pipelining the latents."""
    pairs = (query.to(tl.float32) * factor[:, None]).reshape(query.shape[0], query.shape[1] // 2, 2)
    is_odd = (tl.arange(0, 2) == 1)[None, None, :]
    return tl.sum(tl.where(is_odd, 0.0, pairs), 2).to(DTYPE), tl.sum(tl.where(is_odd, pairs, 0.0), 2).to(DTYPE)


@triton.jit
def _score_pairs(query: tl.tuple, pairs: tl.tensor, C: tl.constexpr) -> tl.tensor:
    even, odd = split_pairs(tl.trans(pairs), C)
    scores = tl.dot(query[0], even.to(query[0].dtype), input_precision="ieee")
    return tl.dot(query[1], odd.to(query[1].dtype), scores, input_precision="ieee")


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
    S: tl.constexpr,
) -> tl.tuple:
    """Like `_attend_floats` for an 8-bit cache, with products in DTYPE."""
    PAGE_SIZE: tl.constexpr = cache.layout.page_size
    _, _, _, start, end, _ = keys
    factor = tl.full((S.rows,), 1.0, tl.float32)
    if query.dtype == tl.bfloat16:
        largest = tl.maximum(tl.max(tl.abs(query.to(tl.float32)), 1), tl.max(tl.abs(rope_query.to(tl.float32)), 1))
        factor, inverse = fp16_factors(largest)
        gain *= inverse
    halves, rope_halves = _even_and_odd(query, factor, DTYPE), _even_and_odd(rope_query, factor, DTYPE)
    peak, total, mixed_even = empty_state(S.rows, S.value_columns // 2)
    mixed_odd = mixed_even
    next_ids = load_block_ids(keys, start // S.keys, PAGE_SIZE, S)
    for step in range(start // S.keys, tl.cdiv(end, S.keys)):
        index, _key, _page, slot = keys_of_step(keys, step, PAGE_SIZE, S)
        where = next_ids, slot, index < end
        next_ids = load_block_ids(keys, step + 1, PAGE_SIZE, S)
        latents = load_pairs(cache, where, 0, S.value_size, S.value_columns, S.codes)
        rope_keys = load_pairs(rope_cache, where, S.rope_offset, S.rope_size, S.key_columns, S.codes)
        scores, rope_scores = _score_pairs(halves, latents, S.codes), _score_pairs(rope_halves, rope_keys, S.codes)
        if slot_scales is not None:
            pointers = pointer_at(slot_scales, (where[0], slot))
            latent_scale = tl.load(pointers, where[2], 0.0)[None, :]
            scores *= latent_scale
            rope_scores *= tl.load(pointers + stride_of(slot_scales, 2), where[2], 0.0)[None, :]
        logits = _cap_and_mask((scores + rope_scores) * gain[:, None], limits, step, S)
        # A latent's scale joins its weight. Counting it in the peak keeps that product inside fp16's range.
        heights = logits if slot_scales is None else logits + tl.log2(tl.maximum(tl.abs(latent_scale), 2.0**-64))
        new_peak = tl.maximum(peak, tl.max(heights, 1))
        weights, decay = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        if slot_scales is not None:
            weights *= latent_scale
        even, odd = split_pairs(latents, S.codes)
        mixed_even = tl.dot(weights.to(DTYPE), even.to(DTYPE), mixed_even * decay[:, None], input_precision="ieee")
        mixed_odd = tl.dot(weights.to(DTYPE), odd.to(DTYPE), mixed_odd * decay[:, None], input_precision="ieee")
    return peak, total, tl.interleave(mixed_even, mixed_odd)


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
    S: tl.constexpr,
    W: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program attends a tile of (token, head) pairs over one split of the keys, and loads each row once.

    With few heads the cache's bytes limit it; with 128, the tensor cores.
    """
    if PDL:
        prefetch_metadata(seq_lens, block_table, first, count, table_row_stride, capacity // cache.layout.page_size, S)
    await_inputs(PDL)
    item = tl.program_id(0)
    sequence, tile, split, splits = locate(seq_lens, query_starts, first, count, item, S, W)
    if splits == 0:
        return
    first_row, first_position, first_pair, last_pair = tile_extent(seq_lens, query_starts, sequence, tile, S)
    pair = first_pair + tl.arange(0, S.rows)
    token, head, is_row = first_row + pair // S.group_size, pair % S.group_size, pair < last_pair
    position = first_position + pair // S.group_size
    rows = token, head, position, is_row
    if S.lookahead > 0:
        end = load_at(seq_lens, sequence, sequence >= 0).to(tl.int32)
    else:
        end = first_position + (last_pair - 1) // S.group_size + 1
    start, end = keys_of_split(0, tl.minimum(tl.maximum(end, 0), capacity), split, splits, S)
    keys = block_table + sequence * table_row_stride, start, start, start, end, ()
    shared_end = first_position + first_pair // S.group_size + 1 + S.lookahead
    limits = tl.minimum(position + S.lookahead, end - 1), tl.minimum(shared_end, end)

    latent_tile = _load_query(query, rows, S.value_size, S.value_columns)
    rope_tile = _load_query(rope_query, rows, S.rope_size, S.key_columns)
    gain = tl.full((S.rows,), scale, tl.float32) * LOG2_E
    if S.codes is None:
        state = _attend_floats(latent_tile, rope_tile, gain, limits, cache, rope_cache, keys, S)
    else:
        common_scale = read_scalar(cache_scale[0], cache_scale[1])
        if query_scales is not None:
            gain *= _load_query(query_scales, rows, 1, 1).reshape(S.rows)
        DTYPE: tl.constexpr = tl.float32 if out.pointer.dtype.element_ty == tl.float32 else tl.float16
        peak, total, mixed = _attend_codes(
            latent_tile, rope_tile, gain * common_scale, limits, cache, rope_cache, slot_scales, keys, DTYPE, S
        )
        state = peak, total, mixed * common_scale
    store_split(out, lse, scratch, item, 0, splits, rows, state, S, W)


def plan(call: MlaAttention, target: Target) -> Plan:
    if not call.query.numel() or not call.seq_lens.shape[0]:
        return []
    _, heads, latent_size = call.query.shape
    rope_size, rope_cache = call.rope_query.shape[2], call.cache if call.rope_cache is None else call.rope_cache
    tiling, codes = choose_tiling(call, target), codes_of([call.cache, rope_cache], [latent_size, rope_size], target)
    narrowest = 2 * MIN_DOT if codes else MIN_DOT
    spec = MlaSpec(
        groups=1,
        group_size=heads,
        groups_per_kv_head=1,
        rows=tiling.rows,
        keys=tiling.keys,
        key_columns=max(next_power_of_2(rope_size), narrowest),
        value_columns=max(next_power_of_2(latent_size), narrowest),
        value_size=latent_size,
        table_stride=call.block_table.stride(1),
        lookahead=call.lookahead,
        softcap=call.softcap,
        rope_size=rope_size,
        rope_offset=latent_size if call.rope_cache is None else 0,
        codes=codes,
    )
    inputs = {
        "query": heads_of(call.query),
        "rope_query": heads_of(call.rope_query),
        "query_scales": heads_of(call.query_scales),
        "cache": pages_of(call.cache),
        "rope_cache": pages_of(rope_cache),
        "slot_scales": loose_axes_of(call.slot_scales),
        "cache_scale": scalar_argument(call.cache_scale if codes and codes.fp8 else 1.0),
        "scale": call.scale,
        "block_table": call.block_table,
        "table_row_stride": call.block_table.stride(0),
        "capacity": min(call.capacity, 2**30),
    }
    launches: Plan = []
    for shared, programs in divide_batch(call, spec, tiling, target):
        if tiling.gluon:
            from infernel.attention.mla import hopper_kernel

            launches += hopper_kernel.plan(call, shared | inputs, programs, target)
        else:
            how = tiling.warps, tiling.stages, tiling.options
            launches.append(Launch(mla_attention_kernel, (programs,), shared | inputs, *how))
        launches.append(merge_launch(shared))
    return launches
