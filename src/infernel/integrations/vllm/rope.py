"""Rope, as a provider of vLLM's IR ops, and M-RoPE."""

from types import MethodType
from typing import Any

from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook
from vllm import ir
from vllm.config import CompilationMode
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding, RotaryEmbeddingBase
from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb
from vllm.model_executor.layers.rotary_embedding.deepseek_scaling_rope import DeepseekScalingRotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

import infernel
from infernel.integrations.vllm import qk_norm
from infernel.integrations.vllm.families import Coverage, chosen_families
from infernel.integrations.vllm.rope_and_write import mode_if_write_is_eager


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


class DeepseekRope(DeepseekScalingRotaryEmbedding):
    """Its YaRN is all in the table, yet stock's does not use the IR op."""

    def forward(self, positions: Tensor, query: Tensor, key: Tensor, offsets: Tensor | None = None) -> Any:
        positions = positions if offsets is None else positions + offsets
        return ir.ops.rotary_embedding(positions, query, key, self.head_size, self.cos_sin_cache, self.is_neox_style)


def _rotate_sections(
    rope: MRotaryEmbedding, positions: Tensor, query: Tensor, key: Tensor, offsets: None = None
) -> tuple[Tensor, Tensor]:
    """Text alone has one position for each token."""
    sections = rope.mrope_section if positions.ndim == 2 else None
    infernel.apply_rope(
        *(_heads(query, rope.head_size), _heads(key, rope.head_size), rope.cos_sin_cache, positions),
        interleaved=not rope.is_neox_style,
        sections=sections,
        interleave_sections=sections is not None and rope.mrope_interleaved,
    )
    return query, key


def _is_plain(rope: Any) -> bool:
    return type(rope).forward_native is RotaryEmbedding.forward_native and not rope.use_flashinfer


def _is_transformers(rope: Any) -> bool:
    return type(rope).__module__.startswith("transformers.") and "Rotary" in type(rope).__name__


def _why_unfused(layer: Any) -> str | None:
    rope = layer.rotary_emb
    if not (_is_plain(rope) or type(rope) is MRotaryEmbedding):
        return f"its rope is a {type(rope).__name__}"
    return qk_norm.why_stock(layer)


def _adopt(parent: Any, name: str, module: Any) -> None:
    """Called as a module is given to its parent.

    vLLM has no hook for an attention layer, and some models drop their own fusions for a subclass of M-RoPE's.
    """
    if type(module) is MRotaryEmbedding:
        module._forward_method = MethodType(_rotate_sections, module)
    elif qk_norm.has_qk_norm(module) and not _why_unfused(module):
        qk_norm.fuse(module)
    elif _is_transformers(module):
        module.is_traced = mode_if_write_is_eager() == CompilationMode.VLLM_COMPILE


def register() -> None:
    qk_norm.register()
    register_module_module_registration_hook(_adopt)
    CustomOp.register_oot(DeepseekRope, name="DeepseekScalingRotaryEmbedding")
    ir.ops.rotary_embedding.register_impl("infernel", supports_args=_serves, inplace=True)(_rotate)
    ir.ops.rotary_embedding_query_only.register_impl("infernel", supports_args=_serves_query, inplace=True)(
        _rotate_query
    )


def describe(module: Any) -> Coverage | None:
    if isinstance(module, qk_norm.FusedQkNorm):
        return Coverage("QK norm fused with rope")
    if qk_norm.has_qk_norm(module):
        return Coverage("QK norm fused with rope", _why_unfused(module))
    if type(module) is MRotaryEmbedding:
        return Coverage("M-RoPE")
    if not isinstance(module, RotaryEmbeddingBase):
        if isinstance(getattr(module, "apply_rotary_emb", None), ApplyRotaryEmb):
            return Coverage("rope in a tower", "the model applies the angles by itself")
        if not _is_transformers(module):
            return None
        if getattr(module, "is_traced", False) and "attention" in chosen_families():
            return Coverage("Transformers' rope, where it fuses with the cache write")
        return Coverage("rope", "Transformers' own is replaced only in a piecewise graph, before our attention")
    if not (_is_plain(module) or isinstance(module, DeepseekRope)):
        return Coverage("rope", f"{type(module).__name__} does not use vLLM's IR op")
    first = ir.ops.rotary_embedding.get_priority()[0]
    return Coverage("rope", None if first == "infernel" else f"--ir-op-priority puts {first} first")
