"""The calls of ColossalAI's `inference_ops_cuda` extension."""

from typing import Any

import torch
from torch import Tensor

import infernel
from infernel.compat import _vllm
from infernel.compat._names import own_names
from infernel.compat._ops import extended
from infernel.compat._ops.cos_sin import gather_cos_sin
from infernel.runtime.checks import FLOATS, check_tensor, require, require_tensor

__all__ = [
    "context_kv_cache_memcpy",
    "convert_fp8",
    "decode_kv_cache_memcpy",
    "flash_decoding_attention",
    "fused_add_rms_layernorm",
    "get_cos_and_sin",
    "rms_layernorm",
    "rotary_embedding",
    "rotary_embedding_and_cache_copy",
    "silu_and_mul",
]

_FP8 = torch.float8_e5m2
_FP8_STORAGE = (torch.uint8, _FP8)


@own_names
def flash_decoding_attention(
    out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    context_lens: Tensor,
    block_tables: Tensor,
    block_size: int,
    max_context_len: int,
    tmp_out: Tensor | None,
    tmp_out_lse: Tensor | None,
    alibi_slopes: Tensor | None,
    scale: float,
    *later_form: Any,
) -> None:
    """`paged_attention` on SPLIT keys and HND values. The workspaces and the maximum length are not needed.

    ColossalAI's later form has a third workspace before `alibi_slopes`, and is told apart by its 13 arguments.
    """
    if len(later_form) > 1:
        raise TypeError(f"flash_decoding_attention takes 12 or 13 arguments, got {12 + len(later_form)}")
    last: tuple[Any, ...] = alibi_slopes, scale, *later_form
    slopes, scale = last[-2:]
    keys, values = _caches(key_cache, value_cache)
    _vllm.check_geometry(values, None, block_size)
    out = _vllm.as_heads("out", out, values.shape[3])
    infernel.paged_attention(query, keys, values, block_tables, context_lens, scale=scale, alibi_slopes=slopes, out=out)


@own_names
def decode_kv_cache_memcpy(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, sequence_lengths: Tensor, block_tables: Tensor
) -> None:
    """`write_cache` of each sequence's last token."""
    extended.write_cache(
        key, value, *_caches(key_cache, value_cache), **_sequences("key", key, sequence_lengths, block_tables)
    )


@own_names
def context_kv_cache_memcpy(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    sequence_lengths: Tensor,
    cu_seqlens: Tensor,
    block_tables: Tensor,
    max_seq_len_in_batch: int | Tensor,
) -> None:
    """`write_cache` of whole prompts."""
    require_tensor("cu_seqlens", cu_seqlens)
    extended.write_cache(
        key,
        value,
        *_caches(key_cache, value_cache),
        **_sequences("block_tables", block_tables, sequence_lengths, block_tables),
        prompt_starts=cu_seqlens,
        max_length=int(max_seq_len_in_batch),
    )


@own_names
def convert_fp8(input: Tensor, output: Tensor) -> None:
    """`convert_fp8` to or from unscaled e5m2, with the input first."""
    require_tensor("input", input)
    require_tensor("output", output)
    values, codes = (input, output) if input.dtype in FLOATS else (output, input)
    if values.dtype not in FLOATS or codes.dtype not in _FP8_STORAGE:
        raise RuntimeError(
            f"input and output must be one uint8 and one float tensor, got {input.dtype}, {output.dtype}"
        )
    if input.shape != output.shape:
        raise RuntimeError(f"output must have input's shape {list(input.shape)}, got {list(output.shape)}")
    source, target = (input, output.view(_FP8)) if values is input else (input.view(_FP8), output)
    infernel.convert_fp8(source, target.dtype, out=target)


@own_names
def rms_layernorm(out: Tensor, input: Tensor, weight: Tensor, epsilon: float) -> None:
    """`rms_norm`, with the output first."""
    require_tensor("out", out)
    infernel.rms_norm(input, weight, epsilon, out=out)


@own_names
def fused_add_rms_layernorm(input: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> None:
    """`rms_norm` with a residual, over `input`."""
    require_tensor("residual", residual)
    infernel.rms_norm(input, weight, epsilon, residual=residual, out=input)


@own_names
def silu_and_mul(ins: Tensor) -> Tensor:
    """`gated_activation` of the two halves of the first dimension, which is dropped if it is 2."""
    require_tensor("ins", ins)
    require(ins.ndim and len(ins) % 2 == 0, "ins", "have an even first dimension", list(ins.shape))
    half = len(ins) // 2
    return infernel.gated_activation(ins[:half], ins[half:]).squeeze(0)


@own_names
def rotary_embedding(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, high_precision: bool | None) -> None:
    """`apply_rope` with a row of `cos` and `sin` for each token. The arithmetic is always fp32."""
    infernel.apply_rope(query, key, _angles(query, cos, sin), None)


@own_names
def rotary_embedding_and_cache_copy(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos: Tensor,
    sin: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    sequence_lengths: Tensor,
    block_tables: Tensor,
    high_precision: bool | None,
) -> None:
    """`rope_and_write_cache` of each sequence's last token."""
    angles, caches = _angles(query, cos, sin), _caches(key_cache, value_cache)
    sequences = _sequences("query", query, sequence_lengths, block_tables)
    extended.rope_and_write_cache(query, key, value, angles, None, *caches, **sequences)


@own_names
def get_cos_and_sin(
    cos_cache: Tensor,
    sin_cache: Tensor,
    cos: Tensor,
    sin: Tensor,
    sequence_lengths: Tensor,
    max_seq_len_in_batch: int | Tensor,
    is_prompts: bool,
) -> None:
    """`gather_cos_sin`. The maximum length is not needed."""
    gather_cos_sin(cos_cache, sin_cache, sequence_lengths, cos, sin, prompts=is_prompts)


def _caches(key_cache: Tensor, value_cache: Tensor) -> tuple[Tensor, Tensor]:
    require_tensor("key_cache", key_cache)
    fp8 = _FP8 if key_cache.dtype in _FP8_STORAGE else None
    return _vllm.split("key_cache", key_cache, fp8), _vllm.hnd("value_cache", value_cache, fp8)


def _sequences(name: str, batch: Tensor, sequence_lengths: Tensor, block_tables: Tensor) -> dict[str, Any]:
    """The native keywords, for as many sequences as `batch` has rows."""
    require_tensor(name, batch)
    require(batch.ndim, name, "have a row for each sequence", "a scalar")
    return {
        "seq_lens": _first_rows("sequence_lengths", sequence_lengths, len(batch)),
        "block_table": _first_rows("block_tables", block_tables, len(batch)),
    }


def _first_rows(name: str, tensor: Tensor, count: int) -> Tensor:
    require_tensor(name, tensor)
    require(tensor.ndim and len(tensor) >= count, name, f"have a row for each of {count} sequences", list(tensor.shape))
    return tensor if len(tensor) == count else tensor[:count]


def _angles(query: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The columns that are read: callers may pass more than half a head of them."""
    require_tensor("query", query)
    check_tensor("query", query, FLOATS, ["tokens", "heads", "head_size"])
    half, odd = divmod(query.shape[2], 2)
    require(not odd, "query", "have an even head size", query.shape[2])
    for name, table in ("cos", cos), ("sin", sin):
        require_tensor(name, table)
        fits = table.ndim == 2 and len(table) >= len(query) and table.shape[1] >= half
        require(fits, name, f"have shape [{len(query)}, {half}] or larger", list(table.shape))
    if cos.shape == sin.shape and cos.shape[1] == half:
        return cos, sin
    return cos[: len(query), :half], sin[: len(query), :half]
