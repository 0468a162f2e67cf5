"""Rope. The ops work in place; their references leave `query` and `key` alone and return new ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import infernel
from infernel.compat import _vllm
from infernel.compat._names import own_names
from infernel.compat._ops import extended
from infernel.runtime.checks import FLOATS, check_tensor, require, require_tensor

__all__ = [
    "ref_vllm_batched_rotary_embedding",
    "ref_vllm_rotary_embedding",
    "ref_vllm_rotary_embedding_phi",
    "ref_vllm_rotary_embedding_with_key_layer_norm",
    "vllm_batched_rotary_embedding",
    "vllm_rotary_embedding",
    "vllm_rotary_embedding_phi",
    "vllm_rotary_embedding_with_key_layer_norm",
]


@own_names
def vllm_rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox_style: bool = True
) -> None:
    """`apply_rope`."""
    _rotate(positions, query, key, head_size, cos_sin_cache, interleaved=not is_neox_style)


@own_names
def vllm_batched_rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox_style: bool,
    rotary_dim: int,
    offsets: Tensor,
) -> None:
    """`apply_rope` with `offsets` into stacked tables."""
    require_tensor("cos_sin_cache", cos_sin_cache)
    check_tensor("cos_sin_cache", cos_sin_cache, FLOATS, ["max_positions", "rotary_dim"])
    require(rotary_dim == cos_sin_cache.shape[1], "rotary_dim", f"be the table's {cos_sin_cache.shape[1]}", rotary_dim)
    _rotate(positions, query, key, head_size, cos_sin_cache, interleaved=not is_neox_style, offsets=_flat(offsets))


@own_names
def vllm_rotary_embedding_phi(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    long_offset: Tensor | None,
    k: int,
    offsets: Tensor | None = None,
) -> None:
    """`apply_rope` with a long-context table from row `k` on."""
    shifts: dict[str, Any] = {"long_start": k, "long_offset": _flat(long_offset), "offsets": _flat(offsets)}
    _rotate(positions, query, key, head_size, cos_sin_cache, **shifts)


@own_names
def vllm_rotary_embedding_with_key_layer_norm(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    weight: Tensor,
    bias: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    key_out: Tensor | None = None,
    eps: float = 1e-5,
    is_neox_style: bool = True,
) -> tuple[Tensor, Tensor]:
    """`apply_rope` with a layer norm after it on each key head. It returns the tensors that it wrote."""
    require_tensor("weight", weight)
    norm = {"norm_weight": weight, "norm_bias": bias, "eps": eps}
    _rotate(positions, query, key, head_size, cos_sin_cache, key_out, interleaved=not is_neox_style, **norm)
    return query, key if key_out is None else key_out


@own_names
def ref_vllm_rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox_style: bool = True
) -> tuple[Tensor, Tensor]:
    """`vllm_rotary_embedding` in PyTorch, on copies."""
    return _on_copies(vllm_rotary_embedding, positions, query, key, head_size, cos_sin_cache, is_neox_style)


@own_names
def ref_vllm_batched_rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox_style: bool,
    rotary_dim: int,
    offsets: Tensor,
) -> tuple[Tensor, Tensor]:
    """`vllm_batched_rotary_embedding` in PyTorch, on copies."""
    return _on_copies(
        vllm_batched_rotary_embedding,
        positions,
        query,
        key,
        head_size,
        cos_sin_cache,
        is_neox_style,
        rotary_dim,
        offsets,
    )


@own_names
def ref_vllm_rotary_embedding_phi(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    long_offset: Tensor | None,
    k: int,
    offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`vllm_rotary_embedding_phi` in PyTorch, on copies."""
    return _on_copies(
        vllm_rotary_embedding_phi, positions, query, key, head_size, cos_sin_cache, long_offset, k, offsets
    )


@own_names
def ref_vllm_rotary_embedding_with_key_layer_norm(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    weight: Tensor,
    bias: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    key_out: Tensor | None = None,
    eps: float = 1e-5,
    is_neox_style: bool = True,
) -> tuple[Tensor, Tensor]:
    """`vllm_rotary_embedding_with_key_layer_norm` in PyTorch, on copies. Without `key_out` the key comes back 3-D."""
    arguments = weight, bias, head_size, cos_sin_cache, key_out, eps, is_neox_style
    query, key = _on_copies(vllm_rotary_embedding_with_key_layer_norm, positions, query, key, *arguments)
    return query, _vllm.as_heads("key", key, head_size, positions.ndim) if key_out is None else key_out


def _rotate(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    key_out: Tensor | None = None,
    **options: Any,
) -> None:
    require_tensor("positions", positions)
    require(positions.ndim in (1, 2), "positions", "have shape [tokens] or [batch, length]", list(positions.shape))
    query = _vllm.as_heads("query", query, head_size, positions.ndim)
    key, key_out = (
        None if x is None else _vllm.as_heads(name, x, head_size, positions.ndim)
        for name, x in (("key", key), ("key_out", key_out))
    )
    extended.apply_rope(query, key, cos_sin_cache, _flat(positions), key_out=key_out, **options)


def _flat(per_token: Tensor | None) -> Tensor | None:
    return per_token.flatten() if isinstance(per_token, Tensor) and per_token.ndim > 1 else per_token


def _on_copies(
    rotate: Callable[..., object], positions: Tensor, query: Tensor, key: Tensor, *arguments: Any
) -> tuple[Tensor, Tensor]:
    require_tensor("query", query)
    require_tensor("key", key)
    query, key = (x.clone(memory_format=torch.contiguous_format) for x in (query, key))
    with infernel.use_backend("torch"):
        rotate(positions, query, key, *arguments)
    return query, key
