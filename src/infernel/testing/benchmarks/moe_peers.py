"""Other libraries' routers, sorts and GEMMs, called with the native ops' arguments."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from infernel.testing import peers
from infernel.testing.timing import Work


def sglang_softmax(logits: Tensor, weights: Tensor, ids: Tensor, **_: Any) -> Work:
    return partial(peers.sglang().topk_softmax, weights, ids, logits)


def vllm_softmax(logits: Tensor, weights: Tensor, ids: Tensor, **_: Any) -> Work:
    return partial(peers.vllm()._moe_C.topk_softmax, weights, ids, torch.empty_like(ids), logits, False, None)


def sglang_gate(logits: Tensor, bias: Tensor, groups: int, top_groups: int, top_k: int, **_: Any) -> Work:
    return partial(peers.sglang().moe_fused_gate, logits, bias, groups, top_groups, top_k)


def vllm_gate(logits: Tensor, bias: Tensor, groups: int, top_groups: int, top_k: int, **_: Any) -> Work:
    """The last argument asks for a sigmoid."""
    return partial(peers.vllm()._moe_C.grouped_topk, logits, groups, top_groups, top_k, True, 1.0, bias, 1)


def alignment_buffers(ids: Tensor, expert_count: int, block_size: int) -> list[Tensor]:
    """For the sorted pairs, the blocks' experts and the number of slots in use."""
    blocks = ids.numel() // block_size + expert_count + 2
    return [ids.new_zeros(size, dtype=torch.int32) for size in (blocks * block_size, blocks, 1)]


def vllm_alignment(ids: Tensor, expert_count: int, block_size: int) -> Work:
    align, buffers = peers.vllm()._moe_C.moe_align_block_size, alignment_buffers(ids, expert_count, block_size)
    return lambda: align(ids, expert_count, block_size, *buffers, None) or buffers


def sglang_alignment(ids: Tensor, expert_count: int, block_size: int) -> Work:
    """It counts the id -1 as one more expert."""
    align, buffers = peers.sglang().moe_align_block_size, alignment_buffers(ids, expert_count, block_size)
    sums = ids.new_zeros(expert_count + 2, dtype=torch.int32)
    return lambda: align(ids, expert_count + 1, block_size, *buffers, sums, True) or buffers


def sglang_gather(x: Tensor, index: Tensor, out: Tensor) -> Work:
    return partial(peers.sglang_ops().shuffle_rows.default, x, index, out)


def sglang_combine(x: Tensor, slots: Tensor, weights: Tensor, out: Tensor) -> Work:
    return partial(peers.sglang().apply_shuffle_mul_sum, x, out, slots.flatten(), weights.flatten().to(x.dtype))


def torch_grouped(x: Tensor, weight: Tensor, offsets: Tensor, out: Tensor) -> Work:
    return partial(torch._grouped_mm, x, weight.mT, offsets[1:].clone())


def deep_gemm(x: Tensor, weight: Tensor, offsets: Tensor, x_scales: Tensor, weight_scales: Tensor, out: Tensor) -> Work:
    """It needs each expert to have a multiple of 128 rows."""
    gemm = peers.deep_gemm().m_grouped_fp8_gemm_nt_contiguous
    experts = torch.arange(len(weight), device=x.device, dtype=torch.int32).repeat_interleave(offsets.diff())
    return partial(gemm, (x, x_scales), (weight, weight_scales), out, experts)


def vllm_layer(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor, **rest: Tensor) -> Work:
    """For weights in 16 bits, in fp8 with block scales, or in int8 with a scale for each channel."""
    configs, config = peers.vllm_moe("config"), None
    if gate_up.dtype == torch.int8:
        scales = rest["gate_up_scales"][..., None], rest["down_scales"][..., None]
        config = configs.int8_w8a8_moe_quant_config(
            *scales, None, None, per_act_token_quant=True, per_out_ch_quant=True
        )
    elif gate_up.dtype != x.dtype:
        config = configs.fp8_w8a8_moe_quant_config(rest["gate_up_scales"], rest["down_scales"], block_shape=[128, 128])
    return partial(peers.vllm_moe("fused_moe").fused_experts, x, gate_up, down, weights, ids, quant_config=config)


def vllm_gpt_oss(x: Tensor, gate_up: Tensor, down: Tensor, logits: Tensor, top_k: int, **rest: Tensor) -> Work:
    """OpenAI's `triton_kernels`, on weights that are swizzled as vLLM does while it loads them."""
    experts, oracle = peers.vllm_moe("experts.gpt_oss_triton_kernels_moe"), peers.vllm_moe("oracle.mxfp4")
    stored = [rest[f"{name}_{part}"].clone() for part in ("scales", "bias") for name in ("gate_up", "down")]
    gate_up, down, *scales_and_biases = oracle.convert_gpt_oss_weight_to_mxfp4_moe_kernel_format(
        oracle.Mxfp4MoeBackend.TRITON, torch.nn.Module(), gate_up.flatten(2), down.flatten(2), *stored
    )
    config = peers.vllm_moe("config").mxfp4_w4a16_moe_quant_config(*scales_and_biases)
    return partial(experts.triton_kernel_moe_forward, x, gate_up, down, logits, top_k, True, quant_config=config)
