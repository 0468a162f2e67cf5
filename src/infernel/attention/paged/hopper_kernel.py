"""Paged attention on Hopper, in Gluon: FlashAttention 3's ping-pong of consumers, with a producer of pages."""

from dataclasses import dataclass, replace
from itertools import product
from math import gcd
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from infernel.attention.hopper_device import WARPGROUP_M, Outputs, misaligned, rows_of, slot_matrix
from infernel.attention.paged.call import PagedCall
from infernel.attention.paged.hopper_consumer_device import Scale, consumer
from infernel.attention.paged.hopper_producer_device import WORK_COPIES, SharedStorage, Source, producer
from infernel.attention.paged.portable_kernel import is_decode
from infernel.attention.paged.tuning import HOPPER_TUNING, PagedHopperConfig
from infernel.attention.split_kv_kernel import merge_listed
from infernel.attention.tile_device import Spec
from infernel.attention.work_list_device import FIELDS
from infernel.attention.work_list_kernel import list_work
from infernel.device.fp8 import fp8_as_bytes
from infernel.device.paged_cache import Geometry, geometry_of
from infernel.device.pdl import await_inputs
from infernel.device.pipeline import make_pipeline, make_tiles, make_vectors, tma_descriptor
from infernel.runtime.checks import FP8
from infernel.runtime.plan import Launch, Plan, next_power_of_2
from infernel.runtime.target import Feature, Target
from infernel.runtime.variants import Variant

# Shared memory for the barriers, the copies of work tiles and Triton's own needs.
SPARE_BYTES = 2048


@dataclass(frozen=True, kw_only=True)
class HopperSpec(Spec):
    key_part: int
    key_rest: int
    """The widths of a head's parts. The second may be 0."""
    value_part: int
    value_rest: int
    threads: int
    shifted: bool
    """Whether a sequence's keys may start anywhere in its blocks."""
    slope_stride: int | None
    sqrt_alibi: bool
    sink_stride: int | None
    has_key_scales: bool
    has_value_scales: bool
    may_be_negative: bool
    """The logits' scale."""
    query_to_fp16: bool
    box_rows: int | None
    """The keys that TMA loads at once, if it is used."""


@gluon.jit
def _make_parts(
    DTYPE: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, PART: gl.constexpr, REST: gl.constexpr
) -> gl.tuple:
    parts: gl.tuple = (make_tiles(DTYPE, (COUNT, ROWS, PART)),)
    if REST > 0:
        parts += (make_tiles(DTYPE, (COUNT, ROWS, REST)),)
    return parts


@gluon.jit(
    do_not_specialize=[
        *("query_stride", "out_stride", "lse_stride", "table_row_stride", "key_head_stride", "value_head_stride"),
        *("key_scales_by_sequence", "key_scales_by_head", "value_scales_by_sequence", "value_scales_by_head"),
    ]
)
def hopper_attention_kernel(
    query: gl.tensor,
    key_cache: gl.tensor,
    value_cache: gl.tensor,
    block_table: gl.tensor,
    alibi_slopes: gl.tensor,
    sinks: gl.tensor,
    key_scales: gl.tensor,
    value_scales: gl.tensor,
    out: gl.tensor,
    lse: gl.tensor,
    scratch: gl.tensor,
    work_list: gl.tensor,
    key_box: gl.tensor,
    key_rest_box: gl.tensor,
    value_box: gl.tensor,
    value_rest_box: gl.tensor,
    key_scale: gl.float32,
    value_scale: gl.float32,
    query_stride: gl.int64,
    out_stride: gl.int64,
    lse_stride: gl.int64,
    table_row_stride: gl.int64,
    key_head_stride: gl.int64,
    value_head_stride: gl.int64,
    key_scales_by_sequence: gl.int64,
    key_scales_by_head: gl.int64,
    value_scales_by_sequence: gl.int64,
    value_scales_by_head: gl.int64,
    SPEC: gl.constexpr,
    SIZE: gl.constexpr,
    CONFIG: gl.constexpr,
    KEYS: gl.constexpr,
    VALUES: gl.constexpr,
    HEAD_STRIDES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """A persistent program. Each of its work tiles is 64 (token, head) pairs for each consumer, over a range of keys.

    The tensor cores limit a wide tile, as long as each consumer's exponentials hide behind the others' GEMMs. The
    cache's bytes limit a narrow one, which only the first consumer attends.
    """
    IS_FP8: gl.constexpr = KEYS.fp8 is not None
    VALUE_TYPE: gl.constexpr = gl.float16 if IS_FP8 else out.dtype.element_ty
    KEY_TYPE: gl.constexpr = query.dtype.element_ty if query.dtype.element_ty.is_fp8() else VALUE_TYPE
    WIDENS_KEYS: gl.constexpr = IS_FP8 and not KEY_TYPE.is_fp8()
    TURNS: gl.constexpr = CONFIG.consumers * CONFIG.query_stages
    query_tiles = _make_parts(KEY_TYPE, TURNS, WARPGROUP_M, SPEC.key_part, SPEC.key_rest)
    key_tiles = _make_parts(KEY_TYPE, CONFIG.num_stages, SPEC.block_n, SPEC.key_part, SPEC.key_rest)
    value_tiles = _make_parts(VALUE_TYPE, CONFIG.num_stages, SPEC.block_n, SPEC.value_part, SPEC.value_rest)
    key_staging = _make_parts(gl.uint8, 1, SPEC.block_n, SPEC.key_part, SPEC.key_rest) if WIDENS_KEYS else ()
    value_staging = _make_parts(gl.uint8, 1, SPEC.block_n, SPEC.value_part, SPEC.value_rest) if IS_FP8 else ()
    key_boxes = () if key_box is None else (key_box,) if key_rest_box is None else (key_box, key_rest_box)
    value_boxes = () if value_box is None else (value_box,) if value_rest_box is None else (value_box, value_rest_box)
    # Each of the producer's threads commits its copies, and TMA is one more.
    COPIERS: gl.constexpr = 128 if key_box is None else 129
    shared = SharedStorage(
        make_pipeline(query_tiles, TURNS, CONSUMERS=1),
        make_pipeline(key_tiles, CONFIG.num_stages, 1 if WIDENS_KEYS else COPIERS, CONSUMERS=0),
        make_pipeline(value_tiles, CONFIG.num_stages, 1 if IS_FP8 else COPIERS, CONSUMERS=0),
        make_vectors(gl.int32, (WORK_COPIES * CONFIG.consumers, FIELDS)),
    )
    inputs = query, query_stride, block_table, table_row_stride
    key_source = Source(key_cache, key_head_stride, key_staging, key_boxes)
    value_source = Source(value_cache, value_head_stride, value_staging, value_boxes)
    keys = Scale(key_scale, key_scales, key_scales_by_sequence, key_scales_by_head)
    values = Scale(value_scale, value_scales, value_scales_by_sequence, value_scales_by_head)
    outputs = Outputs(out, out_stride, lse_stride, scratch)
    await_inputs(PDL)
    if CONFIG.consumers == 2:
        gl.warp_specialize(
            [
                (consumer, (shared, keys, values, alibi_slopes, sinks, outputs, lse, 0, SPEC, SIZE, HEAD_STRIDES)),
                (consumer, (shared, keys, values, alibi_slopes, sinks, outputs, lse, 1, SPEC, SIZE, HEAD_STRIDES)),
                (
                    producer,
                    (shared, key_source, value_source, inputs, work_list, SPEC, SIZE, KEYS, VALUES, HEAD_STRIDES),
                ),
            ],
            [4, 4],
            [CONFIG.consumer_registers, CONFIG.producer_registers],
        )
    else:
        gl.warp_specialize(
            [
                (consumer, (shared, keys, values, alibi_slopes, sinks, outputs, lse, 0, SPEC, SIZE, HEAD_STRIDES)),
                (consumer, (shared, keys, values, alibi_slopes, sinks, outputs, lse, 1, SPEC, SIZE, HEAD_STRIDES)),
                (consumer, (shared, keys, values, alibi_slopes, sinks, outputs, lse, 2, SPEC, SIZE, HEAD_STRIDES)),
                (
                    producer,
                    (shared, key_source, value_source, inputs, work_list, SPEC, SIZE, KEYS, VALUES, HEAD_STRIDES),
                ),
            ],
            [4, 4, 4],
            [CONFIG.consumer_registers, CONFIG.consumer_registers, CONFIG.producer_registers],
        )


def _declines(call: PagedCall, target: Target) -> str | None:
    for name in "sparsity", "tree_mask":
        if getattr(call, name) is not None:
            return f"it takes no {name}"
    for name in "key_cache", "value_cache":
        if getattr(call, name).ndim != 4:
            return f"{name} has its heads in chunks"
        if getattr(call, name).shape[3] > 256:
            return f"{name}'s heads are wider than one WGMMA, which is 256"
    if call.key_cache.dtype == torch.float8_e4m3fnuz:
        return "key_cache is in AMD's fp8"
    return (
        misaligned(2, out=call.out)
        or misaligned(call.query.itemsize, query=call.query)
        or misaligned(call.key_cache.itemsize, key_cache=call.key_cache, value_cache=call.value_cache)
    )


def _defers(call: PagedCall, target: Target) -> str | None:
    if target.batch_invariant or not is_decode(call, target):
        return None
    return "query has so few tokens that it is quicker not to list the work tiles"


def _parts(cache: Tensor) -> tuple[int, int]:
    """Two powers of two that hold a head, of at least the 32 bytes that WGMMA takes. The second may be 0."""
    size, least = int(cache.shape[3]), 32 // cache.itemsize
    whole = max(next_power_of_2(size), least)
    rest = max(next_power_of_2(size - whole // 2), least)
    return (whole // 2, rest) if rest < whole // 2 else (whole, 0)


def _shared_memory(call: PagedCall, config: PagedHopperConfig) -> int:
    keys, values = sum(_parts(call.key_cache)), sum(_parts(call.value_cache))
    staged = 0 if call.key_cache.itemsize == 2 else values + keys * (call.query.itemsize == 2)
    rows = config.consumers * config.query_stages * WARPGROUP_M.value + config.num_stages * config.block_n
    return rows * keys * call.query.itemsize + config.block_n * (config.num_stages * values * 2 + staged) + SPARE_BYTES


def _configure(call: PagedCall, target: Target) -> PagedHopperConfig:
    tuning, values = HOPPER_TUNING[target], sum(_parts(call.value_cache))
    config = tuning.usual if values <= 128 else tuning.wide_values
    if max(values, sum(_parts(call.key_cache))) <= 64 and call.key_cache.itemsize == 2:
        config = tuning.small_heads
    sizes = product((config.block_n, 64, 32), (config.num_stages, 2), (config.query_stages, 1))
    smaller = (replace(config, block_n=n, num_stages=stages, query_stages=queries) for n, stages, queries in sizes)
    return next(config for config in smaller if _shared_memory(call, config) <= target.shared_memory)


def _boxes(call: PagedCall, config: PagedHopperConfig) -> tuple[int | None, dict[str, Any]]:
    """The rows of a box, and the descriptors. TMA loads 16-bit caches that are packed, or have large pages."""
    caches = {"key": call.key_cache, "value": call.value_cache}
    boxes: dict[str, Any] = {f"{name}{part}_box": None for name in caches for part in ("", "_rest")}
    if call.block_table is None:
        rows = config.block_n if call.key_cache.shape[1] == 1 else 0
    else:
        rows = gcd(int(call.key_cache.shape[1]), config.block_n) if call.key_starts is None else 0
    if rows < config.min_box_rows or call.key_cache.itemsize != 2:
        return None, boxes
    found = {}
    for name, cache in caches.items():
        if (matrix := slot_matrix(cache)) is None or sum(_parts(cache)) != cache.shape[3]:
            return None, boxes
        for part, width in zip(("", "_rest"), filter(None, _parts(cache)), strict=False):
            found[f"{name}{part}_box"] = tma_descriptor(cache, *matrix, (rows, min(width, 64)))
    return rows, boxes | found


def _scale_arguments(name: str, scale: Tensor | float, number: float, unused: Tensor) -> dict[str, Any]:
    """The kernel multiplies a number by the element for a sequence and KV head, if there is a tensor."""
    strides: tuple[int, ...] = 0, 0
    if isinstance(scale, Tensor) and scale.numel() != 1:
        strides = (0, *scale.stride())[-2:]
    return {
        f"{name}_scale": number if isinstance(scale, Tensor) else number * scale,
        f"{name}_scales": scale if isinstance(scale, Tensor) else unused,
        f"{name}_scales_by_sequence": strides[0],
        f"{name}_scales_by_head": strides[1],
    }


def _geometry(cache: Tensor, target: Target) -> Geometry:
    """Without the strides that may follow the token count."""
    geometry = replace(geometry_of(cache, target), head_stride=0)
    return replace(geometry, slot_stride=0) if geometry.page_size == 1 else geometry


def _plan(call: PagedCall, target: Target, config: PagedHopperConfig) -> Plan:
    is_fp8, table = call.key_cache.dtype in FP8, call.block_table
    key_scale, value_scale = (call.key_scale, call.value_scale) if is_fp8 else (1.0, 1.0)
    (key_part, key_rest), (value_part, value_rest) = _parts(call.key_cache), _parts(call.value_cache)
    box_rows, boxes = _boxes(call, config)
    # A pointer that is never followed stands for an absent one, since a tuple within a tuple cannot hold None.
    inputs = {
        **rows_of(call),
        **boxes,
        **_scale_arguments("key", key_scale, call.logit_scale, call.out),
        **_scale_arguments("value", value_scale, 1.0, call.out),
        "key_cache": fp8_as_bytes(call.key_cache),
        "value_cache": fp8_as_bytes(call.value_cache),
        "key_head_stride": call.key_cache.stride(2) // (16 // call.key_cache.itemsize),
        "value_head_stride": call.value_cache.stride(2) // (16 // call.key_cache.itemsize),
        "block_table": call.out if table is None else table,
        "table_row_stride": 0 if table is None else table.stride(0),
        "alibi_slopes": call.alibi_slopes,
        "sinks": call.sinks,
        "KEYS": _geometry(call.key_cache, target),
        "VALUES": _geometry(call.value_cache, target),
        "CONFIG": config,
    }
    common = Spec(
        groups=call.head_groups,
        group_size=call.query.shape[1] // call.head_groups,
        block_m=config.consumers * WARPGROUP_M.value,
        block_n=config.block_n,
        key_columns=next_power_of_2(key_part + key_rest),
        value_columns=next_power_of_2(value_part + value_rest),
        value_size=call.value_cache.shape[3],
        table_stride=None if table is None else table.stride(1),
        lookahead=call.reach,
        softcap=call.softcap,
        window=call.window,
        segment=config.segment if target.batch_invariant else None,
    )
    inputs["SPEC"] = HopperSpec(
        **vars(common),
        key_part=key_part,
        key_rest=key_rest,
        value_part=value_part,
        value_rest=value_rest,
        threads=128 * (config.consumers + 1),
        shifted=call.key_starts is not None,
        slope_stride=None if call.alibi_slopes is None else call.alibi_slopes.stride(0),
        sqrt_alibi=call.sqrt_alibi,
        sink_stride=None if call.sinks is None else call.sinks.stride(0),
        has_key_scales=isinstance(key_scale, Tensor),
        has_value_scales=isinstance(value_scale, Tensor),
        may_be_negative=is_fp8 or call.logit_scale < 0,
        query_to_fp16=is_fp8 and call.query.dtype == torch.bfloat16,
        box_rows=box_rows,
    )
    launches = []
    for run in list_work(call, common, config.schedule, target.sm_count, call.key_starts):
        attend = Launch(hopper_attention_kernel, (target.sm_count,), run.shared | inputs)
        launches += [*run.listing, attend, merge_listed(call, run.shared, config.schedule, target, call.sinks)]
    return launches


HOPPER = Variant(
    name="hopper", needs=Feature.WGMMA, declines=_declines, defers=_defers, configure=_configure, plan=_plan
)
