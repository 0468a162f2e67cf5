"""A layer of experts, chained from the compatibility calls as each engine does it.

Each function takes `x`, the two stacks of matrices, and the routing's weights and ids. Run as a script, this compiles
their kernels for one GPU: the catalogue lacks the forms that only these calls have.
"""

import sys
from functools import partial

import torch

import infernel
from infernel.compat import ixformer, sgl_kernel
from infernel.testing.inputs import Inputs
from infernel.testing.ops.moe_gemms import layer

E4M3 = torch.float8_e4m3fn


def dirty(like, *shape, dtype=None):
    return Inputs(like.device, like.dtype).poisoned(*shape, dtype=dtype)


def block_aligned(x, gate_up, down, weights, ids, *, int8=False, product=ixformer.vllm_invoke_fused_moe_kernel):
    experts, block_size = len(down), 8
    blocks = dirty(ids, ids.numel() + experts * (block_size - 1)), dirty(ids, ids.numel() + experts), dirty(ids, 1)
    ixformer.vllm_moe_align_block_size(ids, experts, block_size, *blocks)

    def multiply(rows, matrices, is_last):
        out, scales = x.new_zeros(*ids.shape, matrices.shape[1]), {}
        if int8:
            (rows, scales["a_scale"]), (matrices, scales["w_scale"]) = (
                infernel.quantize(item, torch.int8) for item in (rows, matrices)
            )
        top_k = 1 if is_last else ids.shape[1]
        return product(rows, matrices, out, weights, ids, *blocks, is_last, top_k, block_size, **scales)

    return multiply(sgl_kernel.silu_and_mul(multiply(x, gate_up, False).flatten(0, 1)), down, True).sum(1)


def prepared(ids, down):
    """Offsets, both products' sizes, both permutations, and the scales' offsets."""
    experts, hidden, width = down.shape
    shapes = [(experts + 1,), (experts, 3), (experts, 3), (ids.numel(),), (ids.numel(),), (experts + 1,)]
    *outputs, scale_offsets = (dirty(ids, *shape) for shape in shapes)
    sgl_kernel.prepare_moe_input(ids, *outputs, experts, width, hidden, scale_offsets)
    return *outputs, scale_offsets


def fp8_grouped(x, gate_up, down, weights, ids):
    offsets, first_sizes, second_sizes, tokens, slots, _ = prepared(ids, down)

    def multiply(codes, scales, matrices, sizes):
        blocks = matrices.float().unflatten(1, (-1, 128)).unflatten(3, (-1, 128))
        block_scales = blocks.abs().amax((2, 4)) / 448
        stored = (blocks / block_scales[:, :, None, :, None]).clamp(-448, 448).to(E4M3).view(matrices.shape)
        out, unused = dirty(x, len(codes), matrices.shape[1]), [dirty(ids, 1)] * 5
        operands = codes, stored.mT, scales, block_scales.mT
        sgl_kernel.fp8_blockwise_scaled_grouped_mm(out, *unused, *operands, *unused, sizes, offsets[:-1], unused[0])
        return out

    quantize = partial(infernel.quantize, group_size=128)
    rows = (sgl_kernel.shuffle_rows(item, tokens, (len(tokens), item.shape[1])) for item in quantize(x))
    hidden = sgl_kernel.silu_and_mul(multiply(*rows, gate_up, first_sizes))
    results = multiply(*quantize(hidden), down, second_sizes)
    return sgl_kernel.apply_shuffle_mul_sum(results, dirty(x, *x.shape), slots, weights)


def nvfp4_grouped(x, gate_up, down, weights, ids):
    offsets, first_sizes, second_sizes, tokens, slots, scale_offsets = prepared(ids, down)
    gains = 20 * torch.arange(1.0, len(down) + 1, device=x.device)

    def multiply(rows, index, matrices, sizes):
        codes, scales = sgl_kernel.scaled_fp4_experts_quant(rows, gains, offsets, scale_offsets, ids.shape[1], index)
        stored, block_scales = (
            item.unflatten(0, (len(matrices), -1)) for item in infernel.quantize_nvfp4(matrices.flatten(0, 1), 1000.0)
        )
        params = {"problem_sizes": sizes, "expert_offsets": offsets[:-1], "blockscale_offsets": scale_offsets[:-1]}
        alphas = 1 / (1000 * gains)
        return sgl_kernel.cutlass_fp4_group_mm(codes, stored, scales, block_scales, alphas, x.dtype, x.device, params)

    results = multiply(sgl_kernel.silu_and_mul(multiply(x, tokens, gate_up, first_sizes)), None, down, second_sizes)
    results = sgl_kernel.shuffle_rows(results, slots, results.shape)
    return (results.view(*ids.shape, -1) * weights[..., None]).sum(1)


def expert_parallel(x, gate_up, down, weights, ids):
    """The sum over two ranks. The first product's rows are in fp8, and both products' are scaled."""
    sorted_ids, order = ids.flatten().sort(stable=True)
    slots, top_k, total = order.argsort().int(), ids.shape[1], 0
    offsets = (ids.flatten() < torch.arange(len(down) + 1, device=x.device)[:, None]).sum(1)
    for first, last in (0, 1), (2, len(down) - 1):
        own, bounds = slice(first, last + 1), offsets[first : last + 2]
        scales = 0.5 ** torch.arange(1.0, last - first + 2, device=x.device)
        matrices = [(stack[own] * scales[:, None, None]).to(x.dtype) for stack in (gate_up, down)]
        rows, hidden = dirty(x, len(slots), x.shape[1], dtype=E4M3), dirty(x, len(slots), down.shape[2])
        sgl_kernel.ep_moe_pre_reorder(x, rows, slots, ids, scales, first, last, top_k, False)
        products = infernel.grouped_matmul(rows.to(x.dtype), matrices[0], bounds)
        sgl_kernel.ep_moe_silu_and_mul(products, hidden, sorted_ids, scales, first, last)
        results = infernel.grouped_matmul(hidden, matrices[1], bounds, out=dirty(x, *rows.shape))
        out = dirty(x, *x.shape)
        sgl_kernel.ep_moe_post_reorder(results, out, slots, ids, weights, first, last, top_k)
        total = total + out
    return total


def operands(inputs):
    arguments = layer(inputs, "float", 6, 2, (4, 128, 128))
    return [arguments[name] for name in ("x", "gate_up", "down", "weights", "ids")]


LAYERS = {
    "block-aligned": block_aligned,
    "block-aligned, int8": partial(block_aligned, int8=True),
    "fp8": fp8_grouped,
    "NVFP4": nvfp4_grouped,
    "expert-parallel": expert_parallel,
}

if __name__ == "__main__":
    from infernel.testing.cross_compile import TARGETS, compile_for

    gpu = TARGETS[sys.argv[1]]
    for name, function in LAYERS.items():
        kernels = compile_for(gpu, partial(function, *operands(Inputs("meta", torch.bfloat16))))
        assert 0 < max(kernel.metadata.shared for kernel in kernels) <= gpu.shared_memory, name
