"""ixformer's MLA cache write and cache gather."""

import math
from typing import Any

from torch import Tensor

from infernel import use_backend
from infernel.attention.mla.cache import gather_mla_cache, write_mla_cache
from infernel.compat import _vllm
from infernel.compat._names import own_names
from infernel.runtime.checks import INDICES, check_tensor, require, require_tensor

__all__ = [
    "ref_vllm_concat_and_cache_mla",
    "ref_vllm_concat_and_cache_mla_int8",
    "ref_vllm_gather_cache",
    "ref_vllm_gather_cache_int8",
    "vllm_concat_and_cache_mla",
    "vllm_concat_and_cache_mla_int8",
    "vllm_gather_cache",
    "vllm_gather_cache_int8",
]


@own_names
def vllm_concat_and_cache_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    scale: Tensor | float | None,
) -> None:
    """`write_mla_cache`. The last two arguments count only if they name an fp8 format for a cache of bytes."""
    require_tensor("kv_cache", kv_cache)
    fp8 = _vllm.FP8_FORMATS.get(kv_cache_dtype) if kv_cache.itemsize == 1 else None
    cache = kv_cache if fp8 is None else _vllm.typed("kv_cache", kv_cache, fp8)
    cache_scale = 1.0 if fp8 is None or scale is None else _vllm.scalar(scale)
    write_mla_cache(kv_c, first_head("k_pe", k_pe), cache, slot_mapping, cache_scale=cache_scale)


@own_names
def vllm_concat_and_cache_mla_int8(
    kv_c_int8: Tensor,
    kv_c_scale: Tensor,
    k_pe_int8: Tensor,
    k_pe_scale: Tensor,
    kv_cache: Tensor,
    kv_cache_scale: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    scale: Tensor | float | None,
) -> None:
    """`write_mla_cache` of int8 codes and their scales. As in the original, the last two arguments mean nothing."""
    require_tensor("k_pe_scale", k_pe_scale)
    rows = kv_c_int8, first_head("k_pe_int8", k_pe_int8), kv_cache, slot_mapping
    rope_scales = k_pe_scale[:, 0] if k_pe_scale.ndim == 2 else k_pe_scale
    write_mla_cache(*rows, slot_scales=kv_cache_scale, latent_scales=kv_c_scale, rope_scales=rope_scales)


@own_names
def vllm_gather_cache(
    src_cache: Tensor,
    dst: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    batch_size: int,
    seq_starts: Tensor | None = None,
) -> None:
    """`gather_mla_cache`, with each start rounded down to the start of its block."""
    require_tensor("src_cache", src_cache)
    require_tensor("dst", dst)
    check_tensor("dst", dst, src_cache.dtype)
    _gather(src_cache, dst, block_table, cu_seq_lens, batch_size, seq_starts)


@own_names
def vllm_gather_cache_int8(
    src_cache: Tensor,
    src_cache_scale: Tensor,
    kv_lora_rank: int,
    dst: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    batch_size: int,
    seq_starts: Tensor | None = None,
) -> None:
    """`vllm_gather_cache`, decoding an int8 cache."""
    require_tensor("src_cache", src_cache)
    require_tensor("dst", dst)
    batch = src_cache, dst, block_table, cu_seq_lens, batch_size, seq_starts
    _gather(*batch, slot_scales=src_cache_scale, latent_size=kv_lora_rank)


def ref_vllm_concat_and_cache_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    scale: Tensor | float | None,
) -> None:
    with use_backend("torch"):
        vllm_concat_and_cache_mla(kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, scale)


def ref_vllm_concat_and_cache_mla_int8(
    kv_c_int8: Tensor,
    kv_c_scale: Tensor,
    k_pe_int8: Tensor,
    k_pe_scale: Tensor,
    kv_cache: Tensor,
    kv_cache_scale: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    scale: Tensor | float | None,
) -> None:
    with use_backend("torch"):
        vllm_concat_and_cache_mla_int8(
            kv_c_int8, kv_c_scale, k_pe_int8, k_pe_scale, kv_cache, kv_cache_scale, slot_mapping, kv_cache_dtype, scale
        )


def ref_vllm_gather_cache(
    src_cache: Tensor,
    dst: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    batch_size: int,
    seq_starts: Tensor | None = None,
) -> None:
    with use_backend("torch"):
        vllm_gather_cache(src_cache, dst, block_table, cu_seq_lens, batch_size, seq_starts)


def ref_vllm_gather_cache_int8(
    src_cache: Tensor,
    src_cache_scale: Tensor,
    kv_lora_rank: int,
    dst: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    batch_size: int,
    seq_starts: Tensor | None = None,
) -> None:
    with use_backend("torch"):
        vllm_gather_cache_int8(
            src_cache, src_cache_scale, kv_lora_rank, dst, block_table, cu_seq_lens, batch_size, seq_starts
        )


def first_head(name: str, rope_key: Tensor) -> Tensor:
    """Rotary keys may come with a dimension of heads, which all hold the same."""
    require_tensor(name, rope_key)
    return rope_key[:, 0] if rope_key.ndim == 3 else rope_key


def _gather(
    cache: Tensor, dst: Tensor, table: Tensor, row_starts: Tensor, batch: int, starts: Tensor | None, **decoding: Any
) -> None:
    require(cache.ndim >= 2, "src_cache", "have shape [blocks, block_size, ...]", list(cache.shape))
    check_tensor("dst", dst, None, ["rows", *cache.shape[2:]])
    require(0 <= batch <= len(table), "batch_size", f"be from 0 to block_table's {len(table)} rows", batch)
    check_tensor("seq_starts", starts, INDICES, ["batch"])
    page_size, width = cache.shape[1], math.prod(cache.shape[2:])
    pages, rows = cache.view(*cache.shape[:2], width), dst.view(len(dst), width)
    key_starts = None if starts is None else starts[:batch] // page_size * page_size
    gather_mla_cache(pages, table[:batch], row_starts[: batch + 1], rows, key_starts=key_starts, **decoding)
