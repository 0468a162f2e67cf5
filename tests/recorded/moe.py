"""SGLang's and vLLM's binaries of routing, sorting, row movement and a grouped GEMM."""

from functools import partial

import torch

from infernel import route_tokens
from infernel.compat import ixformer
from infernel.compat import sgl_kernel as ours
from infernel.testing import peers
from infernel.testing.benchmarks import moe_peers
from infernel.testing.entry import EXACT, ONE_ROUNDING, Tolerance
from infernel.testing.ops import gemm
from infernel.testing.ops.moe_gemms import grouped_gemm
from infernel.testing.ops.moe_routing import random_ids
from recorded import Recording

# Ids are exact. Both sides compute exponentials approximately.
ROUTED = {torch.float32: Tolerance(0, 1e-5)}
# SGLang's gate rounds its scores to the dtype of the logits. In bf16 that changes its choices too.
GATED = {torch.float32: ROUTED, torch.float16: {torch.float32: Tolerance(0, 2**-10)}}


def recording(name, make, run, peer, own, tolerances=EXACT, dtype=torch.bfloat16):
    """`run` takes one side's function, and then the arguments."""
    return Recording(name, make, partial(run, peer), partial(run, own), ("result",), tolerances, dtype)


def call(function, **arguments):
    return function(*arguments.values())


def sglang(name):
    return lambda *arguments: getattr(peers.sglang(), name)(*arguments)


def logits(inputs, experts):
    values = inputs.normal(12, experts, std=2)
    # For other counts SGLang 0.4 takes another kernel, whose ties do not go to the lower id as they did in 0.1.
    if experts.bit_count() == 1:
        values[0], values[1] = 0.5, values[1].round()
    return {"logits": values}


def by_softmax(function, logits, *, has_places=False):
    weights, ids, places = (logits.new_zeros(12, 4, dtype=dtype) for dtype in (torch.float32, torch.int32, torch.int32))
    function(weights, ids, places, logits)
    return (weights, ids, places) if has_places else (weights, ids)


def sglang_softmax(weights, ids, places, logits):
    peers.sglang().topk_softmax(weights, ids, logits)


def vllm_softmax(*tensors):
    peers.vllm()._moe_C.topk_softmax(*tensors, False, None)


def gate(inputs, experts, groups, top_groups, top_k, shared):
    sizes = {"groups": groups, "top_groups": top_groups, "top_k": top_k, "shared": shared, "factor": 2.5}
    return {"logits": inputs.normal(24, experts), "bias": inputs.normal(experts, std=0.3), **sizes}


def by_id(function, logits, bias, groups, top_groups, top_k, shared, factor):
    """vLLM promises no order among a token's choices."""
    weights, ids = function(logits, groups, top_groups, top_k, factor, bias)
    ids, order = ids.int().sort(1)
    return weights.float().gather(1, order), ids


def vllm_gate(logits, groups, top_groups, top_k, factor, bias):
    return peers.vllm()._moe_C.grouped_topk(logits, groups, top_groups, top_k, True, factor, bias, 1)


def our_gate(logits, groups, top_groups, top_k, factor, bias):
    grouping = {"groups": groups, "top_groups": top_groups}
    return route_tokens(logits, top_k, scoring="sigmoid", renormalize=True, scale=factor, bias=bias, **grouping)


def choices(inputs, tokens, top_k, experts, used, **sizes):
    """Only the last `used` experts get tokens."""
    return {"ids": random_ids(inputs, tokens, top_k, used) + (experts - used), "experts": experts, **sizes}


def aligned(function, ids, experts, block_size):
    """The peers leave an expert's pairs in any order, so each run is sorted. Padding sorts last."""
    pairs, block_experts, total = moe_peers.alignment_buffers(ids, experts, block_size)
    function(ids, experts, block_size, pairs.fill_(ids.numel()), block_experts, total)
    block_experts = block_experts[: total.item() // block_size]
    keys = block_experts.repeat_interleave(block_size).long() * 2**32 + pairs[: total.item()]
    return (keys.sort().values % 2**32).int(), block_experts, total


def vllm_alignment(*arguments):
    peers.vllm()._moe_C.moe_align_block_size(*arguments, None)


def sglang_alignment(ids, experts, *arguments):
    """This release counts the id -1 as one more expert."""
    peers.sglang().moe_align_block_size(ids, experts + 1, *arguments, ids.new_zeros(experts + 2), False)


def our_alignment(ids, *arguments):
    ours.moe_align_block_size(ids, *arguments, ids.new_empty(0), ids.new_empty(0))


def prepared(function, ids, experts):
    """The permutations are compared through what does not depend on the order within an expert."""
    offsets, scale_offsets = (ids.new_zeros(experts + 1) for _ in range(2))
    shapes, (tokens, slots) = (
        [ids.new_zeros(experts, 3) for _ in range(2)],
        [ids.new_zeros(ids.numel()) for _ in range(2)],
    )
    function(ids, offsets, *shapes, tokens, slots, experts, 96, 256, scale_offsets)
    slot_experts = torch.bucketize(slots, offsets, right=True) - 1
    return offsets, scale_offsets, *shapes, tokens[slots], slot_experts, slots.sort().values


def shuffled(inputs):
    return {"x": inputs.normal(5, 64), "index": inputs.permutation(15, torch.int32) // 3, "shape": (15, 64)}


def sorted_rows(inputs):
    return {"x": inputs.normal(12, 512), "slots": inputs.permutation(12, torch.int32), "weights": inputs.normal(12)}


def combined(function, x, slots, weights):
    out = x.new_zeros(4, x.shape[1])
    function(x, out, slots, weights)
    return out


def block_scaled(inputs):
    arguments = grouped_gemm(inputs, "fp8 blocks", (16, 0, 32), 128, 256, spare=0)
    return arguments | {"x_scales": arguments["x_scales"].contiguous()}


def multiplied(function, x, x_scales, weight, weight_scales, offsets, out):
    experts, features, depth = weight.shape
    pointers = [x.new_zeros(experts, dtype=torch.int64) for _ in range(5)]
    strides = [x.new_full((experts,), stride, dtype=torch.int64) for stride in (depth, depth, features)]
    layouts = [offsets.new_zeros(experts, 5) for _ in range(2)]
    sizes = offsets.new_tensor([[count, features, depth] for count in offsets.diff().tolist()])
    operands, workspace = (x, weight.mT, x_scales, weight_scales.mT), x.new_zeros(2**24, dtype=torch.uint8)
    function(out, *pointers, *operands, *strides, *layouts, sizes, offsets[:-1], workspace)
    return out


def both(name, make, run, tolerances=EXACT, dtype=torch.bfloat16, case=""):
    return recording(name + case, make, run, sglang(name), getattr(ours, name), tolerances, dtype)


# Tokens, top_k, experts and the experts that get any.
ROUTINGS = {"few pairs": (9, 4, 60, 20), "many pairs": (300, 8, 256, 200), "one expert": (70, 1, 8, 1)}
# Experts, groups, top_groups, top_k and shared experts.
GATES = {torch.float32: (256, 8, 4, 8, 0), torch.float16: (128, 4, 2, 6, 2)}


def routing(case, **sizes):
    return lambda inputs: choices(inputs, *ROUTINGS[case], **sizes)


def gating(dtype):
    return lambda inputs: gate(inputs, *GATES[dtype])


RECORDINGS = [
    *(
        recording(f"{name}'s softmax, {count} experts", partial(logits, experts=count), *sides, ROUTED, torch.float32)
        for name, *sides in (
            ("SGLang", by_softmax, sglang_softmax, ours.topk_softmax),
            ("vLLM", partial(by_softmax, has_places=True), vllm_softmax, ixformer.vllm_moe_topk_softmax),
        )
        for count in (128, 60)
    ),
    *(both("moe_fused_gate", gating(dtype), call, GATED[dtype], dtype, f", {dtype}") for dtype in GATES),
    recording("vLLM's gate", gating(torch.float32), by_id, vllm_gate, our_gate, ROUTED, torch.float32),
    *(
        recording(f"{name}'s alignment, {case}", routing(case, block_size=16), aligned, peer, own)
        for name, peer, own in (
            ("vLLM", vllm_alignment, ixformer.vllm_moe_align_block_size),
            ("SGLang", sglang_alignment, our_alignment),
        )
        for case in ROUTINGS
    ),
    *(both("prepare_moe_input", routing(case), prepared, case=f", {case}") for case in ROUTINGS),
    both("shuffle_rows", shuffled, call),
    both("apply_shuffle_mul_sum", sorted_rows, combined, ONE_ROUNDING),
    both("fp8_blockwise_scaled_grouped_mm", block_scaled, multiplied, gemm.TOLERANCES),
]
