"""The choice of each token's experts."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter

import infernel
from infernel.integrations.vllm.families import Coverage
from infernel.integrations.vllm.rehearsal import is_rehearsing

# Stock's routers have these only if they use them.
UNSERVED = {
    "_hash_indices_table": "it routes by a hash",
    "bias_vl": "image tokens have a bias of their own",
    "custom_routing_function": "the model has its own function",
}


def _options(router: Any) -> dict[str, Any]:
    groups = getattr(router, "num_expert_group", None) or 1
    return {
        "scoring": router.scoring_func,
        "renormalize": router.renormalize,
        "scale": getattr(router, "routed_scaling_factor", 1.0),
        "bias": getattr(router, "e_score_correction_bias", None),
        "groups": groups,
        "top_groups": getattr(router, "topk_group", None) or groups,
    }


def _why_stock(router: Any) -> str | None:
    options, experts = _options(router), router.global_num_experts
    if options["scoring"] not in ("softmax", "sigmoid"):
        return f"it scores by {options['scoring']}"
    if getattr(router, "num_fused_shared_experts", 0):
        return "the shared experts are among the routed ones"
    if experts % options["groups"] or experts <= options["groups"] or router.eplb_state is not None:
        return "its groups are uneven, or experts are being rebalanced"
    if options["top_groups"] < options["groups"] and options["bias"] is None:
        return "it ranks a group by its best expert"
    return next((reason for name, reason in UNSERVED.items() if getattr(router, name, None) is not None), None)


class Router(FusedMoERouter):
    """It goes before one of stock's routers, and leaves to that what it cannot serve."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.why_stock = _why_stock(self)

    @property
    def masks_padding(self) -> bool:
        return bool(self.why_stock) and super().masks_padding

    def _compute_routing(
        self, hidden_states: Tensor, router_logits: Tensor, indices_type: torch.dtype | None, **options: Any
    ) -> tuple[Tensor, Tensor]:
        if self.why_stock:
            return super()._compute_routing(hidden_states, router_logits, indices_type, **options)
        # The tokens that pad a batch to its graph's size would each wake more experts.
        padding = get_moe_padding_mask(router_logits.shape[0])
        weights, ids = infernel.route_tokens(router_logits, self.top_k, padding=padding, **_options(self))
        # In a rehearsal they hold garbage, which stock's experts would follow.
        return weights, ids.zero_() if is_rehearsing() else ids


def register() -> None:
    for stock in FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter, CPURouter:
        PluggableLayer.register_oot(type(f"Infernel{stock.__name__}", (Router, stock), {}), name=stock.__name__)


def describe(module: Any) -> Coverage | None:
    if not isinstance(module, FusedMoERouter):
        return None
    return Coverage("router", getattr(module, "why_stock", f"infernel has no {type(module).__name__}"))
