"""The function for `ExpertsInterface`."""

from typing import Any

import torch
from torch import Tensor
from transformers import activations
from transformers.integrations import moe
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

import infernel
from infernel.integrations.transformers._refusals import refuse_gradients, unsupported

_ACTIVATIONS = {
    torch.nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
}


def _known_gate(module: Any) -> dict[str, Any] | None:
    """As options of `fused_moe`. A gate is known by its function, since other gates have the same attributes."""
    if not module.has_gate:
        return None
    gate = getattr(module._apply_gate, "__func__", None)
    if gate is GptOssExperts._apply_gate and module.alpha == 1.702:
        return {"activation": "swiglu_oai", "limit": module.limit, "interleaved": True}
    activation = _ACTIVATIONS.get(type(getattr(module, "act_fn", None)))
    is_plain = activation and module.is_concatenated and gate is moe._default_apply_gate
    return {"activation": activation} if is_plain else None


def experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """`fused_moe` for a gate that it has. Any other runs its own biases, gate and norm between two grouped GEMMs."""
    up_name = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = getattr(module, up_name), module.down_proj
    up_bias, down_bias = (
        (getattr(module, f"{up_name}_bias"), module.down_proj_bias) if module.has_bias else (None, None)
    )
    refuse_gradients(hidden_states, top_k_weights, up, down, up_bias, down_bias)
    if up.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise unsupported(f"experts in {up.dtype}", "experts_implementation")
    if module.is_transposed:
        up, down = up.mT, down.mT
    x, has_norm = hidden_states.to(up.dtype), getattr(module, "has_post_expert_norm", False)

    if (gate := _known_gate(module)) and not has_norm:
        options: dict[str, Any] = gate | {"gate_up_bias": up_bias, "down_bias": down_bias}
        return infernel.fused_moe(x, up, down, top_k_weights, top_k_index, **options).to(hidden_states.dtype)

    order = infernel.sort_by_expert(top_k_index, up.shape[0])
    # Slots that hold no pair, as on a rank with only some experts, are computed on whatever is there and never added.
    pairs = order.pairs.clamp(min=0)
    ids = top_k_index.flatten()[pairs].clamp(0, up.shape[0] - 1) if module.has_bias or has_norm else None
    rows = infernel.grouped_matmul(infernel.gather_rows(x, pairs // top_k_index.shape[1]), up, order.offsets)
    if up_bias is not None:
        rows += up_bias[ids]
    rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
    rows = infernel.grouped_matmul(rows.to(down.dtype), down, order.offsets)
    if down_bias is not None:
        rows += down_bias[ids]
    if has_norm:
        rows = module._apply_post_expert_norm(rows, ids)
    return infernel.combine_rows(rows, order.slots, top_k_weights).to(hidden_states.dtype)
