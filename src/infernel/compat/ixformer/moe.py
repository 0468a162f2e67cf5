"""ixformer's mixture-of-experts calls."""

from torch import Tensor

from infernel import sort_by_expert, use_backend
from infernel.compat._names import own_names
from infernel.compat._routing import align_blocks, route_by_softmax
from infernel.moe.pair_matmul import run_pair_matmul
from infernel.runtime.checks import INDICES, check_tensor, require_tensor

__all__ = [
    "ref_vllm_invoke_fused_moe_kernel",
    "vllm_invoke_fused_moe_kernel",
    "vllm_moe_align_block_size",
    "vllm_moe_topk_softmax",
]


@own_names
def vllm_moe_topk_softmax(
    topk_weights: Tensor, topk_ids: Tensor, token_expert_indicies: Tensor, gating_output: Tensor
) -> None:
    """`route_tokens` by softmax, without renormalising."""
    route_by_softmax(topk_weights, topk_ids, token_expert_indicies, gating_output)


@own_names
def vllm_moe_align_block_size(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_pad: Tensor,
) -> None:
    """`sort_by_expert` into blocks. It fills every slot of `sorted_ids` that has no pair."""
    align_blocks(topk_ids, num_experts, block_size, sorted_ids, expert_ids, num_tokens_post_pad, True)


@own_names
def vllm_invoke_fused_moe_kernel(
    A: Tensor,
    B: Tensor,
    C: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    mul_routed_weight: bool,
    top_k: int,
    block_size_m: int,
    persistent: bool = False,
    w_scale: Tensor | None = None,
    a_scale: Tensor | None = None,
) -> Tensor:
    """One GEMM of `fused_moe`, into `C` in the order of the pairs. The shape of `A` says whether it has tokens."""
    require_tensor("B", B)
    check_tensor("B", B, None, ["E", "N", "K"])
    if B.is_floating_point():
        w_scale = a_scale = None
    else:
        if isinstance(w_scale, Tensor) and w_scale.numel() == B.shape[0] * B.shape[1]:
            w_scale = w_scale.reshape(B.shape[:2])
        if isinstance(a_scale, Tensor):
            a_scale = a_scale.flatten()
    if mul_routed_weight:
        require_tensor("topk_weight", topk_weight)
    blocks = sorted_token_ids, expert_ids, num_tokens_post_padded, block_size_m
    factors = topk_weight if mul_routed_weight else None
    run_pair_matmul(A, B, a_scale, w_scale, None, C, factors, *blocks, "", None, None, None, False)
    return C


@own_names
def ref_vllm_invoke_fused_moe_kernel(
    A: Tensor,
    B: Tensor,
    C: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    sorted_token_ids: Tensor | None,
    expert_ids: Tensor | None,
    num_tokens_post_padded: Tensor | None,
    mul_routed_weight: bool,
    top_k: int | None,
    block_size_m: int | None,
    persistent: bool = False,
    w_scale: Tensor | None = None,
    a_scale: Tensor | None = None,
) -> Tensor:
    """It goes by `topk_ids` alone, and gives zeros for a pair that has no expert."""
    for name, tensor in ("B", B), ("C", C), ("topk_ids", topk_ids):
        require_tensor(name, tensor)
    check_tensor("B", B, None, ["E", "N", "K"])
    check_tensor("topk_ids", topk_ids, INDICES, C.shape[:2])
    with use_backend("torch"):
        order = sort_by_expert(topk_ids, len(B))
        blocks = order.pairs, order.block_experts, order.offsets[-1:]
        vllm_invoke_fused_moe_kernel(
            A, B, C, topk_weight, topk_ids, *blocks, mul_routed_weight, 1, 1, False, w_scale, a_scale
        )
    return C.masked_fill_(order.slots[..., None] < 0, 0)
