"""Rope, as a provider of vLLM's IR ops."""

from typing import Any

from torch import Tensor
from vllm import ir
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding, RotaryEmbeddingBase

import infernel
from infernel.integrations.vllm.families import Coverage


def _serves_query(positions: Tensor, query: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool) -> bool:
    return positions.ndim == 1 and cos_sin_cache.ndim == 2


def _serves(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> bool:
    return _serves_query(positions, query, head_size, cos_sin_cache, is_neox) and key.dtype == query.dtype


def _heads(x: Tensor, head_size: int) -> Tensor:
    return x.view(x.shape[0], -1, head_size)


def _rotate_query(positions: Tensor, query: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool) -> Tensor:
    infernel.apply_rope(
        _heads(query, head_size), None, cos_sin_cache, positions[: query.shape[0]], interleaved=not is_neox
    )
    return query


def _rotate(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> tuple[Tensor, Tensor]:
    heads = _heads(query, head_size), _heads(key, head_size)
    infernel.apply_rope(*heads, cos_sin_cache, positions[: query.shape[0]], interleaved=not is_neox)
    return query, key


def register() -> None:
    ir.ops.rotary_embedding.register_impl("infernel", supports_args=_serves, inplace=True)(_rotate)
    ir.ops.rotary_embedding_query_only.register_impl("infernel", supports_args=_serves_query, inplace=True)(
        _rotate_query
    )


def describe(module: Any) -> Coverage | None:
    if not isinstance(module, RotaryEmbeddingBase):
        is_transformers = type(module).__module__.startswith("transformers.") and "Rotary" in type(module).__name__
        return Coverage("rope", "the model is Transformers' own, which has no hook for it") if is_transformers else None
    if type(module).forward_native is not RotaryEmbedding.forward_native or module.use_flashinfer:
        return Coverage("rope", f"{type(module).__name__} does not use vLLM's IR op")
    first = ir.ops.rotary_embedding.get_priority()[0]
    return Coverage("rope", None if first == "infernel" else f"--ir-op-priority puts {first} first")
