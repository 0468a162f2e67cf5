"""`sgl_kernel.moe`: routing, sorting, row movement and the grouped GEMMs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from infernel.compat._names import own_names
from infernel.compat._ops.local_activation import activate_local_rows
from infernel.compat._ops.local_scatter import scatter_local_rows
from infernel.compat._routing import align_blocks, route_by_softmax
from infernel.compat.sgl_kernel._ops import RAW
from infernel.gemm.common import result_for
from infernel.moe import nvfp4
from infernel.moe.grouped import run_grouped
from infernel.moe.route import check_counts, run_route
from infernel.moe.rows import combine_rows, run_combine
from infernel.moe.sort import run_sort
from infernel.runtime.checks import FP8, INDICES, check_tensor, require, require_integer, require_tensor
from infernel.runtime.plan import ceil_div

__all__ = [
    "apply_shuffle_mul_sum",
    "cutlass_fp4_group_mm",
    "ep_moe_post_reorder",
    "ep_moe_pre_reorder",
    "ep_moe_silu_and_mul",
    "fp8_blockwise_scaled_grouped_mm",
    "moe_align_block_size",
    "moe_fused_gate",
    "prepare_moe_input",
    "topk_softmax",
]

_LOCAL = "int start_expert_id, int end_expert_id"


@RAW.define(
    "topk_softmax(Tensor(a!) topk_weights, Tensor(b!) topk_indices, Tensor(c!) token_expert_indices, "
    "Tensor gating_output) -> ()"
)
@own_names
def topk_softmax(topk_weights: Tensor, topk_ids: Tensor, token_expert_indices: Tensor, gating_output: Tensor) -> None:
    """`route_tokens` by softmax, without renormalising."""
    route_by_softmax(topk_weights, topk_ids, token_expert_indices, gating_output)


def _gate_outputs(logits: Tensor, bias: Tensor, groups: int, top_groups: int, topk: int, *rest: float) -> list[Tensor]:
    return [logits.new_empty((*logits.shape[:1], topk), dtype=dtype) for dtype in (torch.float32, torch.int32)]


@RAW.define(
    "moe_fused_gate(Tensor input, Tensor bias, int num_expert_group, int topk_group, int topk, "
    "int num_fused_shared_experts, float routed_scaling_factor) -> Tensor[]",
    _gate_outputs,
)
@own_names
def moe_fused_gate(
    input_tensor: Tensor,
    bias: Tensor,
    num_expert_group: int,
    topk_group: int,
    topk: int,
    num_fused_shared_experts: int = 0,
    routed_scaling_factor: float = 0,
) -> list[Tensor]:
    """`route_tokens` as DeepSeek-V3 does it. `topk` includes the shared experts, whose weight undoes the factor."""
    require_tensor("input_tensor", input_tensor)
    require_integer("topk", topk)
    require_integer("num_fused_shared_experts", num_fused_shared_experts)
    routed = topk - num_fused_shared_experts
    check_counts(routed, num_fused_shared_experts)
    weights, ids = _gate_outputs(input_tensor, bias, num_expert_group, topk_group, topk)
    shared = num_fused_shared_experts, 1 / routed_scaling_factor if routed_scaling_factor > 0 else 1.0
    options = "sigmoid", True, 1.0, num_expert_group, topk_group
    run_route(input_tensor, bias, weights, ids, None, routed, *options, *shared, None)
    return [weights, ids]


@RAW.define(
    "moe_align_block_size(Tensor topk_ids, int num_experts, int block_size, Tensor(a!) sorted_token_ids, "
    "Tensor(b!) experts_ids, Tensor(c!) num_tokens_post_pad, Tensor token_cnts_buffer, Tensor cumsum_buffer, "
    "bool pad_sorted_token_ids) -> ()"
)
@own_names
def moe_align_block_size(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
    token_cnts_buffer: Tensor,
    cumsum_buffer: Tensor,
    pad_sorted_token_ids: bool = False,
) -> None:
    """`sort_by_expert` into blocks. The two buffers are not used."""
    # Later releases have one buffer fewer, and shift the ids. Their calls must not pass for this one.
    require_tensor("cumsum_buffer", cumsum_buffer)
    align_blocks(
        topk_ids, num_experts, block_size, sorted_token_ids, experts_ids, num_tokens_post_pad, pad_sorted_token_ids
    )


def _by_choice(name: str, table: Tensor, tokens: int, top_k: int) -> Tensor:
    """A value for each pair, flat or not, as `[tokens, top_k]`."""
    require_tensor(name, table)
    fits = table.shape in ((tokens * top_k,), (tokens, top_k))
    require(fits, name, f"have shape [{tokens * top_k}] or [{tokens}, {top_k}]", list(table.shape))
    return table.view(tokens, top_k)


def _shape_of(name: str, matrix: Tensor, *dimensions: int | str) -> torch.Size:
    require_tensor(name, matrix)
    check_tensor(name, matrix, None, dimensions)
    return matrix.shape


@own_names
def prepare_moe_input(
    topk_ids: Tensor,
    expert_offsets: Tensor,
    problem_sizes1: Tensor,
    problem_sizes2: Tensor,
    input_permutation: Tensor,
    output_permutation: Tensor,
    num_experts: int,
    n: int,
    k: int,
    blockscale_offsets: Tensor | None = None,
) -> None:
    """`sort_by_expert` without padding. `n` is the intermediate size, and `k` the hidden size."""
    slots = _by_choice("output_permutation", output_permutation, *_shape_of("topk_ids", topk_ids, "tokens", "top_k"))
    outputs = input_permutation, slots, expert_offsets, None, None, blockscale_offsets, problem_sizes1, problem_sizes2
    run_sort(topk_ids, *outputs, num_experts, 1, None, -1, False, True, k, n)


@RAW.define(
    "prepare_moe_input(Tensor topk_ids, Tensor(a!) expert_offsets, Tensor(b!)? blockscale_offsets, "
    "Tensor(c!) problem_sizes1, Tensor(d!) problem_sizes2, Tensor(e!) input_permutation, "
    "Tensor(f!) output_permutation, int num_experts, int n, int k) -> ()"
)
def _prepare_moe_input(topk_ids: Tensor, expert_offsets: Tensor, blockscale_offsets: Tensor | None, *rest: Any) -> None:
    arguments: tuple[Any, ...] = topk_ids, expert_offsets, *rest, blockscale_offsets
    prepare_moe_input(*arguments)


@own_names
def apply_shuffle_mul_sum(input: Tensor, output: Tensor, permutation: Tensor, factors: Tensor | None) -> Tensor:
    """`combine_rows`. Returns `output`."""
    tokens, _ = _shape_of("output", output, "tokens", "width")
    require_tensor("permutation", permutation)
    shape = tokens, permutation.numel() // max(tokens, 1)
    weights = None if factors is None else _by_choice("factors", factors, *shape)
    return combine_rows(input, _by_choice("permutation", permutation, *shape), weights, out=output)


@RAW.define("apply_shuffle_mul_sum(Tensor input, Tensor(a!) output, Tensor permutation, Tensor? factors) -> ()")
def _apply_shuffle_mul_sum(input: Tensor, output: Tensor, permutation: Tensor, factors: Tensor | None) -> None:
    apply_shuffle_mul_sum(input, output, permutation, factors)


def _local(start_expert_id: int, end_expert_id: int) -> tuple[int, int]:
    """The first local expert, and their number."""
    require_integer("start_expert_id", start_expert_id)
    require_integer("end_expert_id", end_expert_id)
    require(0 <= start_expert_id < 2**30, "start_expert_id", "be 0 or more, and below 2^30", start_expert_id)
    require(end_expert_id >= start_expert_id, "end_expert_id", f"be {start_expert_id} or more", end_expert_id)
    # The kernels compare ids in 32 bits.
    return start_expert_id, min(end_expert_id - start_expert_id + 1, 2**30)


@RAW.define(
    "ep_moe_pre_reorder(Tensor input, Tensor(a!) gateup_input, Tensor src2dst, Tensor topk_ids, Tensor? a1_scales, "
    f"{_LOCAL}, int topk, bool use_per_token_if_dynamic) -> ()"
)
@own_names
def ep_moe_pre_reorder(
    input_tensor: Tensor,
    gateup_input: Tensor,
    src2dst: Tensor,
    topk_ids: Tensor,
    a1_scales: Tensor | None,
    start_expert_id: int,
    end_expert_id: int,
    topk: int,
    use_per_token_if_dynamic: bool,
) -> None:
    """Copies each token to the sorted rows of its local experts, divided by its own scale or by the expert's."""
    slots = _by_choice("src2dst", src2dst, *_shape_of("topk_ids", topk_ids, "tokens", topk))
    local = _local(start_expert_id, end_expert_id)
    scatter_local_rows(input_tensor, slots, topk_ids, a1_scales, gateup_input, *local, use_per_token_if_dynamic)


@RAW.define(
    "ep_moe_silu_and_mul(Tensor gateup_output, Tensor(a!) down_input, Tensor reorder_topk_ids, Tensor? scales, "
    f"{_LOCAL}) -> ()"
)
@own_names
def ep_moe_silu_and_mul(
    gateup_output: Tensor,
    down_input: Tensor,
    reorder_topk_ids: Tensor,
    scales: Tensor | None,
    start_expert_id: int,
    end_expert_id: int,
) -> None:
    """SwiGLU on the rows of local experts, divided by the expert's scale."""
    activate_local_rows(gateup_output, reorder_topk_ids, scales, down_input, *_local(start_expert_id, end_expert_id))


@RAW.define(
    "ep_moe_post_reorder(Tensor down_output, Tensor(a!) output, Tensor src2dst, Tensor topk_ids, Tensor topk_weights, "
    f"{_LOCAL}, int topk) -> ()"
)
@own_names
def ep_moe_post_reorder(
    down_output: Tensor,
    output: Tensor,
    src2dst: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    start_expert_id: int,
    end_expert_id: int,
    topk: int,
) -> None:
    """`combine_rows` over the local experts."""
    slots = _by_choice("src2dst", src2dst, *_shape_of("topk_ids", topk_ids, "tokens", topk))
    run_combine(down_output, slots, topk_weights, topk_ids, output, *_local(start_expert_id, end_expert_id))


def _row_counts(problem_sizes: Tensor, experts: int) -> Tensor:
    require_tensor("problem_sizes", problem_sizes)
    check_tensor("problem_sizes", problem_sizes, INDICES, [experts, 3])
    return problem_sizes[:, 0]


@RAW.define(
    "fp8_blockwise_scaled_grouped_mm(Tensor(a!) output, Tensor a_ptrs, Tensor b_ptrs, Tensor out_ptrs, "
    "Tensor a_scales_ptrs, Tensor b_scales_ptrs, Tensor a, Tensor b, Tensor scales_a, Tensor scales_b, "
    "Tensor stride_a, Tensor stride_b, Tensor stride_c, Tensor layout_sfa, Tensor layout_sfb, Tensor problem_sizes, "
    "Tensor expert_offsets, Tensor workspace) -> ()"
)
@own_names
def fp8_blockwise_scaled_grouped_mm(
    output: Tensor,
    a_ptrs: Tensor,
    b_ptrs: Tensor,
    out_ptrs: Tensor,
    a_scales_ptrs: Tensor,
    b_scales_ptrs: Tensor,
    a: Tensor,
    b: Tensor,
    scales_a: Tensor,
    scales_b: Tensor,
    stride_a: Tensor,
    stride_b: Tensor,
    stride_c: Tensor,
    layout_sfa: Tensor,
    layout_sfb: Tensor,
    problem_sizes: Tensor,
    expert_offsets: Tensor,
    workspace: Tensor,
) -> None:
    """`grouped_matmul` with `b` and `scales_b` transposed. The strides and the scratch tensors are not used."""
    _, k = _shape_of("a", a, "T", "K")
    experts, _, n = _shape_of("b", b, "E", k, "N")
    check_tensor("b", b, FP8)
    _shape_of("scales_b", scales_b, experts, ceil_div(k, 128), ceil_div(n, 128))
    counts = _row_counts(problem_sizes, experts)
    run_grouped(a, b.mT, scales_a, scales_b.mT, None, output, expert_offsets, counts, None)


@RAW.define(
    "cutlass_fp4_group_mm(Tensor(a!) output, Tensor a, Tensor b, Tensor a_blockscale, Tensor b_blockscale, "
    "Tensor alphas, Tensor ab_strides, Tensor c_strides, Tensor problem_sizes, Tensor expert_offsets, "
    "Tensor sf_offsets) -> ()"
)
@own_names
def _cutlass_fp4_group_mm(
    output: Tensor,
    a_fp4: Tensor,
    b_fp4: Tensor,
    a_blockscale: Tensor,
    b_blockscale: Tensor,
    alphas: Tensor,
    ab_strides: Tensor | None,
    c_strides: Tensor | None,
    problem_sizes: Tensor,
    expert_offsets: Tensor,
    blockscale_offsets: Tensor,
) -> None:
    counts = _row_counts(problem_sizes, _shape_of("b_fp4", b_fp4, "E", "N", "K / 2")[0])
    nvfp4.run_matmul(
        a_fp4, b_fp4, a_blockscale, b_blockscale, alphas, expert_offsets, counts, blockscale_offsets, output
    )


@own_names
def cutlass_fp4_group_mm(
    a_fp4: Tensor,
    b_fp4: Tensor,
    a_blockscale: Tensor,
    b_blockscale: Tensor,
    alphas: Tensor,
    out_dtype: torch.dtype,
    device: torch.device | str,
    params: Mapping[str, Tensor],
) -> Tensor:
    """`grouped_nvfp4_matmul`. The result is on the device of `a_fp4`, and the strides in `params` are not used."""
    keys = "problem_sizes", "expert_offsets", "blockscale_offsets"
    require(all(key in params for key in keys), "params", f"have the keys {', '.join(keys)}", list(params))
    output = result_for(a_fp4, b_fp4, out_dtype, None)
    operands = a_fp4, b_fp4, a_blockscale, b_blockscale, alphas
    _cutlass_fp4_group_mm(output, *operands, None, None, *[params[key] for key in keys])
    return output
