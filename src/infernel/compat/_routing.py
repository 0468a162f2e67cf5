"""vLLM's routing and alignment, which SGLang and ixformer both took over."""

from torch import Tensor

from infernel.moe.route import run_route
from infernel.moe.sort import run_sort
from infernel.runtime.checks import check_tensor, require, require_tensor


def route_by_softmax(topk_weights: Tensor, ids: Tensor, places: Tensor, gating_output: Tensor) -> None:
    """`route_tokens` without renormalising. The outputs' width is `top_k`."""
    require_tensor("topk_weights", topk_weights)
    require_tensor("gating_output", gating_output)
    check_tensor("topk_weights", topk_weights, None, ["tokens", "top_k"])
    logits = gating_output.flatten(0, -2) if gating_output.ndim > 2 else gating_output
    check_tensor("gating_output", logits, None, ["tokens", "experts"])
    top_k, experts = topk_weights.shape[1], logits.shape[1]
    require(0 < top_k <= experts, "topk_weights", f"have from 1 to {experts} columns", top_k)
    run_route(logits, None, topk_weights, ids, places, top_k, "softmax", False, 1.0, 1, 1, 0, 1.0, None)


def align_blocks(
    topk_ids: Tensor, experts: int, block_size: int, pairs: Tensor, block_experts: Tensor, total: Tensor, pads: bool
) -> None:
    """`sort_by_expert`, where the number of pairs marks a slot that has none."""
    require_tensor("topk_ids", topk_ids)
    outputs = pairs, None, None, block_experts, total, None, None, None
    run_sort(topk_ids, *outputs, experts, block_size, None, topk_ids.numel() if pads else None, False, False, 0, 0)
