"""vLLM's paged attention and cache ops, as the Hugging Face `paged_attention` kernel package exports them."""

import math
from typing import Any

import torch
from torch import Tensor

import infernel
from infernel.compat import _vllm
from infernel.compat._names import own_names
from infernel.compat._ops.partitioned import PARTITION_SIZE, partitioned_attention
from infernel.compat._raw import RawOps
from infernel.compat.paged_attention import _attributes
from infernel.compat.paged_attention import platforms as platforms
from infernel.runtime.checks import FLOATS, FP8, check_tensor, require, require_tensor
from infernel.runtime.plan import ceil_div

__all__ = [
    "convert_fp8",
    "copy_blocks",
    "ops",
    "paged_attention_v1",
    "paged_attention_v2",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "swap_blocks",
]

_RAW = RawOps("infernel_paged_attention")
ops = _RAW.ops
for _schema, _query in (
    ("get_device_attribute(int attribute, int device_id) -> int", _attributes.get_device_attribute),
    ("get_max_shared_memory_per_block_device_attribute(int device_id) -> int", _attributes.get_max_shared_memory),
):
    _RAW.define(_schema, fake=_query)(_query)

_DECODE = (
    "Tensor query, Tensor key_cache, Tensor value_cache, int num_kv_heads, float scale, Tensor block_tables, "
    "Tensor seq_lens, int block_size, int max_seq_len, Tensor? alibi_slopes, str kv_cache_dtype, Tensor k_scale, "
    "Tensor v_scale, int tp_rank, int blocksparse_local_blocks, int blocksparse_vert_stride, "
    "int blocksparse_block_size, int blocksparse_head_sliding_step"
)
_WRITE = (
    "Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slot_mapping, "
    "str kv_cache_dtype, Tensor k_scale, Tensor v_scale"
)


@_RAW.define(f"paged_attention_v1(Tensor(a!) out, {_DECODE}) -> ()")
@own_names
def paged_attention_v1(
    out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    seq_lens: Tensor,
    block_size: int,
    max_seq_len: int,
    alibi_slopes: Tensor | None,
    kv_cache_dtype: str,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
    tp_rank: int = 0,
    blocksparse_local_blocks: int = 0,
    blocksparse_vert_stride: int = 0,
    blocksparse_block_size: int = 64,
    blocksparse_head_sliding_step: int = 0,
) -> None:
    """`paged_attention` on SPLIT keys and TRANSPOSED values. `max_seq_len` is not needed."""
    pattern = blocksparse_block_size, blocksparse_local_blocks, blocksparse_vert_stride, blocksparse_head_sliding_step
    caches, options = _decode_arguments(
        key_cache, value_cache, num_kv_heads, block_size, kv_cache_dtype, k_scale, v_scale, (*pattern, tp_rank)
    )
    require_tensor("out", out)
    infernel.paged_attention(
        query, *caches, block_tables, seq_lens, scale=scale, alibi_slopes=alibi_slopes, out=out, **options
    )


@_RAW.define(
    f"paged_attention_v2(Tensor(a!) out, Tensor(b!) exp_sums, Tensor(c!) max_logits, Tensor(d!) tmp_out, "
    f"{_DECODE}) -> ()"
)
@own_names
def paged_attention_v2(
    out: Tensor,
    exp_sum: Tensor,
    max_logits: Tensor,
    tmp_out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    seq_lens: Tensor,
    block_size: int,
    max_seq_len: int,
    alibi_slopes: Tensor | None,
    kv_cache_dtype: str,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
    tp_rank: int = 0,
    blocksparse_local_blocks: int = 0,
    blocksparse_vert_stride: int = 0,
    blocksparse_block_size: int = 64,
    blocksparse_head_sliding_step: int = 0,
) -> None:
    """`partitioned_attention`. The three workspaces may be any contiguous buffers that are large enough."""
    pattern = blocksparse_block_size, blocksparse_local_blocks, blocksparse_vert_stride, blocksparse_head_sliding_step
    caches, options = _decode_arguments(
        key_cache, value_cache, num_kv_heads, block_size, kv_cache_dtype, k_scale, v_scale, (*pattern, tp_rank)
    )
    require_tensor("query", query)
    check_tensor("query", query, FLOATS, ["sequences", "heads", "head_size"])
    require(max_seq_len >= 0, "max_seq_len", "be 0 or more", max_seq_len)
    shape = *query.shape[:2], ceil_div(max_seq_len, PARTITION_SIZE)
    workspaces = (
        _workspace("max_logits", max_logits, torch.float32, shape),
        _workspace("exp_sum", exp_sum, torch.float32, shape),
        _workspace("tmp_out", tmp_out, query.dtype, (*shape, query.shape[2])),
    )
    partitioned_attention(
        query, *caches, block_tables, seq_lens, *workspaces, out, scale=scale, alibi_slopes=alibi_slopes, **options
    )


@_RAW.define(f"reshape_and_cache({_WRITE}) -> ()")
@own_names
def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
) -> None:
    """`write_cache` into SPLIT keys and TRANSPOSED values."""
    fp8 = _vllm.fp8_dtype("kv_cache_dtype", kv_cache_dtype)
    caches = _vllm.split_and_transposed(key_cache, value_cache, fp8)
    infernel.write_cache(key, value, *caches, slot_mapping, **_vllm.scales(fp8, k_scale, v_scale))


@_RAW.define(f"reshape_and_cache_flash({_WRITE}) -> ()")
@own_names
def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
) -> None:
    """`write_cache` into NHD caches."""
    fp8 = _vllm.fp8_dtype("kv_cache_dtype", kv_cache_dtype)
    caches = _vllm.typed("key_cache", key_cache, fp8), _vllm.typed("value_cache", value_cache, fp8)
    infernel.write_cache(key, value, *caches, slot_mapping, **_vllm.scales(fp8, k_scale, v_scale))


@_RAW.define("copy_blocks(Tensor(a!)[] key_caches, Tensor(b!)[] value_caches, Tensor block_mapping) -> ()")
@own_names
def copy_blocks(key_caches: list[Tensor], value_caches: list[Tensor], block_mapping: Tensor) -> None:
    """`copy_blocks` within each layer's caches, for the `(source, destination)` rows of the mapping."""
    layers = len(key_caches)
    require(len(value_caches) == layers, "value_caches", f"have the {layers} layers of key_caches", len(value_caches))
    caches = [*key_caches, *value_caches]
    infernel.copy_blocks(caches, caches, *_vllm.id_columns("block_mapping", block_mapping))


@_RAW.define("swap_blocks(Tensor src, Tensor(a!) dst, Tensor block_mapping) -> ()")
@own_names
def swap_blocks(src: Tensor, dst: Tensor, block_mapping: Tensor) -> None:
    """`copy_blocks` from `src` to `dst`. It goes one way, despite the name."""
    infernel.copy_blocks([src], [dst], *_vllm.id_columns("block_mapping", block_mapping))


@_RAW.define("convert_fp8(Tensor(a!) dst_cache, Tensor src_cache, float scale, str kv_cache_dtype) -> ()")
@own_names
def convert_fp8(output: Tensor, input: Tensor, scale: Tensor | float = 1.0, kv_dtype: str = "fp8") -> None:
    """`convert_fp8`, with the output first. Elements pair up in flat order if the shapes differ."""
    require_tensor("output", output)
    require_tensor("input", input)
    codes = output if input.dtype in FLOATS else input
    fp8 = _vllm.fp8_dtype("kv_dtype", kv_dtype) or (codes.dtype if codes.dtype in FP8 else torch.float8_e4m3fn)
    require(output.numel() == input.numel(), "output", f"have input's {input.numel()} elements", output.numel())
    if input.dtype in FLOATS:
        output = _vllm.typed("output", output, fp8)
    else:
        input = _vllm.typed("input", input, fp8)
    infernel.convert_fp8(input.reshape(output.shape), output.dtype, _vllm.scalar(scale), out=output)


def _decode_arguments(
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    block_size: int,
    kv_cache_dtype: str,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
    pattern: tuple[int, ...],
) -> tuple[tuple[Tensor, Tensor], dict[str, Any]]:
    fp8 = _vllm.fp8_dtype("kv_cache_dtype", kv_cache_dtype)
    caches = _vllm.split_and_transposed(key_cache, value_cache, fp8)
    _vllm.check_geometry(caches[1], num_kv_heads, block_size)
    sparsity = infernel.BlockSparsity(*pattern)
    return caches, {"sparsity": sparsity if sparsity.stride > 1 else None, **_vllm.scales(fp8, k_scale, v_scale)}


def _workspace(name: str, buffer: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    require_tensor(name, buffer)
    check_tensor(name, buffer, dtype)
    require(buffer.is_contiguous(), name, "be contiguous", f"strides {buffer.stride()}")
    count = math.prod(shape)
    require(buffer.numel() >= count, name, f"have room for {list(shape)}", f"shape {list(buffer.shape)}")
    return buffer if buffer.shape == shape else buffer.view(-1)[:count].view(shape)
