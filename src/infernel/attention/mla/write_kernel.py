"""The kernel that writes an MLA cache."""

import triton
import triton.language as tl

from infernel.attention.mla.cache import WriteLastTokens, WriteMlaCache
from infernel.attention.mla.cache_device import Pages, find_block, page_pointers, pages_of
from infernel.attention.mla.tuning import WRITE, CopyConfig
from infernel.device.axes import Axes, loose_axes_of, pointer_at, stride_of
from infernel.device.fp8 import encode_fp8, fp8_format
from infernel.device.pdl import await_inputs
from infernel.device.scalars import read_scalar, scalar_argument
from infernel.device.slots import load_slots
from infernel.device.strided import (
    Rows,
    Vector,
    load_at,
    row_pointers,
    rows_of,
    vector_of,
)
from infernel.runtime.plan import Launch, Plan, ceil_div, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


@triton.jit(do_not_specialize=["tokens", "table_columns", "blocks"])
def write_mla_cache_kernel(
    latent: Rows,
    rope_key: Rows,
    cache: Pages,
    slots: Vector,
    block_table: Axes,
    cache_scale: tl.tuple,
    slot_scales: Axes,
    latent_scales: Vector,
    rope_scales: Vector,
    tokens: tl.int64,
    table_columns: tl.int32,
    blocks: tl.int64,
    FP8: tl.constexpr,
    LATENT_SIZE: tl.constexpr,
    LATENT_COLUMNS: tl.constexpr,
    ROPE_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program stores ROWS tokens. Memory bandwidth limits it.

    With a block table, `slots` holds sequence lengths instead, and each token is the last of its sequence.
    """
    await_inputs(PDL)
    LAYOUT: tl.constexpr = cache.layout
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    is_token = token < tokens
    latent_column, rope_column = tl.arange(0, LATENT_COLUMNS), tl.arange(0, ROPE_COLUMNS)
    in_latent, in_rope = (latent_column < LATENT_SIZE)[None, :], (rope_column < LAYOUT.width - LATENT_SIZE)[None, :]
    latents = tl.load(row_pointers(latent, token, latent_column), is_token[:, None] & in_latent)
    rope_keys = tl.load(row_pointers(rope_key, token, rope_column), is_token[:, None] & in_rope)
    if block_table is None:
        place, stored = load_slots(slots, token, is_token, blocks.to(tl.int64) * LAYOUT.page_size)
        block = place // LAYOUT.page_size
    else:
        place = load_at(slots, token, is_token) - 1
        block, stored = find_block(block_table, token, place, is_token, (table_columns, blocks), LAYOUT)
    slot = place % LAYOUT.page_size
    if FP8 is not None:
        scale = read_scalar(cache_scale[0], cache_scale[1])
        latents, rope_keys = encode_fp8(latents, scale, FP8), encode_fp8(rope_keys, scale, FP8)
    tl.store(page_pointers(cache, block, slot, latent_column), latents, stored[:, None] & in_latent)
    tl.store(page_pointers(cache, block, slot, LATENT_SIZE + rope_column), rope_keys, stored[:, None] & in_rope)
    if slot_scales is not None:
        pointers = pointer_at(slot_scales, (block, slot))
        tl.store(pointers, load_at(latent_scales, token, is_token), stored)
        tl.store(pointers + stride_of(slot_scales, 2), load_at(rope_scales, token, is_token), stored)


def _plan(call: WriteMlaCache, target: Target, config: CopyConfig) -> Plan:
    block_table = call.block_table if isinstance(call, WriteLastTokens) else None
    latent_columns = next_power_of_2(call.latent.shape[1])
    rows = max(1, config.tile // latent_columns)
    arguments = {
        "latent": rows_of(call.latent),
        "rope_key": rows_of(call.rope_key),
        "cache": pages_of(call.cache),
        "slots": vector_of(call.slots),
        "block_table": loose_axes_of(block_table),
        "cache_scale": scalar_argument(call.cache_scale),
        "slot_scales": loose_axes_of(call.slot_scales),
        "latent_scales": vector_of(call.latent_scales),
        "rope_scales": vector_of(call.rope_scales),
        "tokens": call.slots.shape[0],
        "table_columns": 0 if block_table is None else block_table.shape[1],
        "blocks": call.cache.shape[0],
        "FP8": fp8_format(call.cache.dtype, target),
        "LATENT_SIZE": call.latent.shape[1],
        "LATENT_COLUMNS": latent_columns,
        "ROPE_COLUMNS": next_power_of_2(call.rope_key.shape[1]),
        "ROWS": rows,
    }
    return [Launch(write_mla_cache_kernel, (ceil_div(call.slots.shape[0], rows),), arguments, config.num_warps)]


PORTABLE = Variant(name="portable", configure=WRITE, plan=_plan)
