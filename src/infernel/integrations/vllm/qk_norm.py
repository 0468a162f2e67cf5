"""The QK norm and rope of Qwen's attention layers as one launch with the cache write, in place on the projection."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.utils.torch_utils import _encode_layer_name, direct_register_custom_op

import infernel
from infernel.integrations.vllm.attention import Impl
from infernel.integrations.vllm.rope_and_write import mode_if_write_is_eager, reads_only_the_cache, rope_and_write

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
        positions = positions if sections or positions.ndim == 1 else positions[0]
        weights, eps = (self.q_norm.weight, self.k_norm.weight), self.q_norm.variance_epsilon
        offset = 1.0 if isinstance(self.q_norm, GemmaRMSNorm) else 0.0
        axes = sections, sections is not None and rope.mrope_interleaved
        gated, key, value = _split(qkv, *heads, size)
        query = gated if gated.shape[2] == size else gated[..., :size]
        if self.is_write_eager and _writes_our_cache(self.attn):
            out, name = query.new_empty(query.shape), _encode_layer_name(self.attn.layer_name)
            rope_and_write(
                query, key, value, name, rope.cos_sin_cache, positions, rope.is_neox_style, *weights, eps, offset, *axes
            )
            torch.ops.vllm.unified_attention_with_output(query, key, value, out, name)
        else:
            torch.ops.vllm.infernel_qk_norm_rope(
                qkv, positions, rope.cos_sin_cache, *weights, *heads, eps, offset, rope.is_neox_style, *axes
            )
            out = self.attn(*((x.flatten(1) if query is gated else x) for x in (query, key, value)))
        if query is not gated:
            out = out.view(query.shape) * gated[..., size:].sigmoid()
        return self.o_proj(out.flatten(1))[0]


def _writes_our_cache(attention: Any) -> bool:
    is_plain = type(attention) is Attention and reads_only_the_cache(attention)
    return is_plain and attention.kv_sharing_target_layer_name is None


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


def fuse(layer: Any) -> None:
    stock: type = type(layer)
    layer.__class__ = _fused(stock)
    layer.is_write_eager = mode_if_write_is_eager() is not None


def register() -> None:
    direct_register_custom_op("infernel_qk_norm_rope", _normalise_and_rotate, ["qkv"], lambda *_, **__: None)
