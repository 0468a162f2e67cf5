"""The QK norm and rope of Qwen's attention layers as one launch, in place on their projection."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.utils.torch_utils import direct_register_custom_op

import infernel
from infernel.integrations.vllm.attention import Impl

# By name, since importing a model is slow.
LAYERS = {
    "vllm.model_executor.models.qwen3.Qwen3Attention",
    "vllm.model_executor.models.qwen3_moe.Qwen3MoeAttention",
    "vllm.model_executor.models.qwen3_next.Qwen3NextAttention",
}


def _split(qkv: Tensor, heads: int, kv_heads: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """By head. Qwen3-Next and Qwen3.5 keep a gate after each query."""
    query, key, value = qkv.split([qkv.shape[1] - 2 * kv_heads * size, kv_heads * size, kv_heads * size], 1)
    return query.unflatten(1, (heads, -1)), key.unflatten(1, (kv_heads, size)), value.unflatten(1, (kv_heads, size))


def _normalise_and_rotate(
    qkv: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    heads: int,
    kv_heads: int,
    eps: float,
    weight_offset: float,
    is_neox: bool,
    sections: list[int] | None,
    interleave_sections: bool,
) -> None:
    """An op of its own, because Inductor would copy the query and the key if it saw two views being written."""
    query, key, _ = _split(qkv, heads, kv_heads, size := query_weight.shape[0])
    infernel.apply_rope(
        *(query[..., :size], key, cos_sin, positions),
        interleaved=not is_neox,
        sections=sections,
        interleave_sections=interleave_sections,
        query_weight=query_weight,
        key_weight=key_weight,
        eps=eps,
        weight_offset=weight_offset,
    )


class FusedQkNorm(nn.Module):
    """A mixin that goes before the stock layer."""

    def forward(self: Any, positions: Tensor, hidden_states: Any) -> Tensor:
        qkv, _ = self.qkv_proj(hidden_states)
        rope, heads, size = self.rotary_emb, (self.num_heads, self.num_kv_heads), self.head_dim
        sections = getattr(rope, "mrope_section", None) if positions.ndim == 2 else None
        torch.ops.vllm.infernel_qk_norm_rope(
            *(qkv, positions if sections or positions.ndim == 1 else positions[0], rope.cos_sin_cache),
            *(self.q_norm.weight, self.k_norm.weight, *heads, self.q_norm.variance_epsilon),
            1.0 if isinstance(self.q_norm, GemmaRMSNorm) else 0.0,
            *(rope.is_neox_style, sections, sections is not None and rope.mrope_interleaved),
        )
        query, key, value = _split(qkv, *heads, size)
        if query.shape[2] == size:
            return self.o_proj(self.attn(query.flatten(1), key.flatten(1), value.flatten(1)))[0]
        out = self.attn(query[..., :size], key, value).unflatten(1, (-1, size)) * query[..., size:].sigmoid()
        return self.o_proj(out.flatten(1))[0]


@cache
def _fused(stock: type) -> type:
    return type(stock.__name__, (FusedQkNorm, stock), {})


def has_qk_norm(layer: Any) -> bool:
    return f"{type(layer).__module__}.{type(layer).__name__}" in LAYERS and hasattr(layer, "q_norm")


def why_stock(layer: Any) -> str | None:
    is_gated = getattr(layer, "attn_output_gate", False)
    if is_gated and not (isinstance(layer.attn.impl, Impl) and layer.attn.query_quant is None):
        return "its attention needs the queries apart from their gates"
    return None


def fuse(layer: nn.Module) -> None:
    stock: type = type(layer)
    layer.__class__ = _fused(stock)


def register() -> None:
    direct_register_custom_op("infernel_qk_norm_rope", _normalise_and_rotate, ["qkv"], lambda *_, **__: None)
