"""Rope, with any QK norm, and the cache write as one launch. It takes the place of vLLM's cache update."""

from typing import Any

from torch import Tensor
from vllm.config import CompilationMode, get_current_vllm_config_or_none
from vllm.model_executor.layers.attention.attention import Attention, get_attention_context
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

import infernel
from infernel.integrations.vllm.attention import ENCODERS, Impl
from infernel.integrations.vllm.opaque import opaque

UPDATE = "vllm::unified_kv_cache_update"


def mode_if_write_is_eager() -> Any:
    """The compilation mode, or None if Inductor gets the cache write: it would copy the query there and back."""
    config = get_current_vllm_config_or_none()
    if config is None:
        return None
    options = config.compilation_config
    is_split = UPDATE in (options.splitting_ops or ()) and not options.use_inductor_graph_partition
    is_eager = options.mode == CompilationMode.NONE or (options.mode == CompilationMode.VLLM_COMPILE and is_split)
    return options.mode if is_eager else None


def reads_only_the_cache(layer: Any) -> bool:
    """The fused launch leaves `key` as it was, so the layer's attention must not look at it."""
    return isinstance(layer, Attention) and isinstance(layer.impl, Impl) and layer.attn_type not in ENCODERS


@opaque("query", fake=lambda *arguments: None)
def rope_and_write(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layer_name: LayerNameType,
    cos_sin: Tensor,
    positions: Tensor | None,
    is_neox: bool,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    eps: float = 0.0,
    weight_offset: float = 0.0,
    sections: list[int] | None = None,
    interleave_sections: bool = False,
) -> None:
    metadata, layer, kv_cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    if metadata is None and slots is None:  # vLLM is measuring memory, and has no cache yet.
        return
    tokens = query.shape[0]
    if slots is not None and slots.shape[0] != tokens:  # The surplus is padding.
        tokens = min(tokens, slots.shape[0])
        query, key, value, slots = query[:tokens], key[:tokens], value[:tokens], slots[:tokens]
    if positions is not None and positions.shape[-1] != tokens:
        positions = positions[..., :tokens]
    options: dict[str, Any] = {
        "interleaved": not is_neox,
        "sections": sections,
        "interleave_sections": interleave_sections,
        "query_weight": query_weight,
        "eps": eps,
        "weight_offset": weight_offset,
    }
    if slots is None:
        infernel.apply_rope(query, None, cos_sin, positions, **options)
        return
    (keys, values), scales = layer.impl.caches(kv_cache), layer.impl.scales(layer)
    infernel.rope_and_write_cache(
        query, key, value, cos_sin, positions, keys, values, slots, key_weight=key_weight, **options, **scales
    )
