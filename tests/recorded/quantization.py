"""SGLang's and vLLM's binaries of the quantizers and the quantized GEMMs, beside the compatibility calls."""

from functools import partial

import torch

from infernel.compat.ixformer import quantization as ixformer
from infernel.compat.sgl_kernel import gemm as ours
from infernel.quant.absmax import E4M3, RANGES, quantize
from infernel.testing import peers
from infernel.testing.benchmarks import quantizers as quantizer_peers
from infernel.testing.entry import EXACT, Tolerance
from infernel.testing.ops import gemm, quantizers
from recorded import Recording

# The peers divide approximately: scales within 2 ulp, and codes within one step. int8 codes are compared as fp16.
QUANTIZED = {torch.float32: Tolerance(0, 2**-22), E4M3: Tolerance(2**-9, 2**-3), torch.float16: Tolerance(1, 0)}
# vLLM adds up in fp16.
HALF_SUMS = {torch.float16: Tolerance(2e-2, 1e-2)}


def rows(inputs):
    return {"x": inputs.normal(6, 512)}


def quantizer(name, peer, own, groups=1, dtype=E4M3, scale_rows=6):
    """`peer` and `own` take the input, the codes and the scales."""

    def run(function, x):
        codes, scales = torch.empty_like(x, dtype=dtype), torch.zeros(groups, scale_rows, device=x.device).T
        function(x, codes, scales if groups > 1 else scales.view(-1)[:, None])
        return codes if dtype == E4M3 else codes.half(), scales

    return Recording(name, rows, partial(run, peer), partial(run, own), ("result",), QUANTIZED)


def sglang_quantizer(x, codes, scales, group_size=None):
    quantizer_peers.sglang_quantizer(x, codes, scales, group_size)()


def in_groups(function, x, codes, scales):
    function(x, codes, scales, 128, 1e-10, *RANGES[codes.dtype])


def exponent_bytes(function, x):
    words = torch.zeros(1, 8, dtype=torch.int32, device=x.device).T[:6]
    codes = torch.empty_like(x, dtype=E4M3)
    function(x, codes, words, 128, 1e-10, -448.0, 448.0, True)
    return codes, words


def sglang_second_group_quantizer(*arguments):
    """The first stores a negative exponent one too high, so that its codes and scales give twice the input."""
    peers.sglang_ops().sgl_per_token_group_quant_8bit_v2(*arguments, False, None)


def sglang(name, make, tolerances=gemm.TOLERANCES):
    def peer(**arguments):
        return getattr(peers.sglang(), name)(**arguments)

    return Recording(name, make, peer, getattr(ours, name), ("result",), tolerances, torch.float16)


def awq(inputs):
    return dict(zip(("qweight", "scales", "qzeros"), quantizers.awq_weight(inputs, 64, 128, 32).values(), strict=True))


def scaled(inputs, dtype):
    x, weight, x_scale, weight_scale, bias, _ = gemm.scaled_gemm(inputs, (17, 64, 128), dtype, bias=True).values()
    scales = {"scales_a": x_scale, "scales_b": weight_scale}
    return {"mat_a": x, "mat_b": weight.T, **scales, "out_dtype": torch.float16, "bias": bias}


def blockwise(inputs):
    x, weight, x_scales, weight_scales, _ = gemm.block_scaled_gemm(inputs, (8, 256, 256)).values()
    scales = {"scales_a": x_scales, "scales_b": weight_scales.T}
    return {"mat_a": x, "mat_b": weight.T, **scales, "out_dtype": torch.float16}


def batched(inputs):
    a, b = (inputs.normal(2, rows, 64, std=2).round().to(E4M3) for rows in (16, 32))
    scales = {"A_scale": inputs.tensor(0.3, torch.float32), "B_scale": inputs.tensor(0.1, torch.float32)}
    return {"A": a, "B": b.mT, **scales, "dtype": torch.float16}


def qserve(inputs, group_size):
    x, weight, x_scale, weight_scale, first, second, _ = gemm.qserve_gemm(inputs, (5, 128, 256), group_size).values()
    # A checkpoint's group scales are at most 16. Above that, SGLang carries from one weight into the next.
    scheme = {"scales_i8": (first & 15) + 1, "zeros": second} if group_size else {"a_ssums": first, "w_szs": second}
    return {"in_feats": x, "kernel": weight, "wscales": weight_scale, "ascales": x_scale, **scheme}


def gptq(inputs, bits, act_order, shuffled):
    x, weight, scales, zeros, *_ = gemm.gptq_gemm(inputs, (3, 128, 128), bits, 32).values()
    g_idx = inputs.permutation(128 if act_order else 0, torch.int32) // (1 if shuffled else 32)
    return {
        "x": x,
        "weight": weight,
        "zeros": zeros,
        "scales": scales,
        "g_idx": g_idx,
        "shuffled": shuffled,
        "bits": bits,
    }


def vllm_gptq(x, weight, zeros, scales, g_idx, shuffled, bits):
    ops = peers.vllm()._C
    # vLLM takes a null address to mean that there is no index.
    index = g_idx if g_idx.numel() else g_idx.new_empty(0)
    if shuffled:
        ops.gptq_shuffle(weight, index, bits)
    return ops.gptq_gemm(x, weight, zeros, scales, index, shuffled, False, bits)


def our_gptq(x, weight, zeros, scales, g_idx, shuffled, bits):
    if shuffled:
        ixformer.vllm_gptq_shuffle(weight, g_idx, bits)
    return ixformer.gptq_gemm(x, weight, zeros, scales, g_idx, shuffled, bits)


RECORDINGS = [
    quantizer("fp8 per token", sglang_quantizer, ours.sgl_per_token_quant_fp8),
    *(
        quantizer(f"{name} per group", partial(sglang_quantizer, group_size=128), partial(in_groups, own), 4, dtype)
        for name, own, dtype in (
            ("fp8", ours.sgl_per_token_group_quant_fp8, E4M3),
            ("int8", ours.sgl_per_token_group_quant_int8, torch.int8),
        )
    ),
    quantizer(
        "int8 per token",
        lambda *tensors: quantizer_peers.vllm_quantizer(*tensors)(),
        lambda x, codes, scales: quantize(x, torch.int8, out=codes, scales=scales),
        dtype=torch.int8,
    ),
    quantizer(
        "fp8 per tensor",
        lambda x, codes, scale: quantizer_peers.vllm_per_tensor(x, scale.view(1), True, codes)(),
        partial(ours.sgl_per_tensor_quant_fp8, is_static=False),
        scale_rows=1,
    ),
    Recording(
        "ue8m0 scales",
        rows,
        partial(exponent_bytes, sglang_second_group_quantizer),
        partial(exponent_bytes, ours.sgl_per_token_group_quant_fp8),
        ("result",),
        QUANTIZED,
    ),
    sglang("awq_dequantize", awq, EXACT),
    sglang("int8_scaled_mm", partial(scaled, dtype=torch.int8)),
    sglang("fp8_scaled_mm", partial(scaled, dtype=E4M3)),
    sglang("fp8_blockwise_scaled_mm", blockwise),
    sglang("bmm_fp8", batched),
    sglang("qserve_w4a8_per_chn_gemm", partial(qserve, group_size=None)),
    sglang("qserve_w4a8_per_group_gemm", partial(qserve, group_size=128)),
    *(
        Recording(
            f"GPTQ, {bits} bits{', act-order' * act_order}{', shuffled' * shuffled}",
            partial(gptq, bits=bits, act_order=act_order, shuffled=shuffled),
            vllm_gptq,
            our_gptq,
            ("result", "weight") if shuffled else ("result",),
            HALF_SUMS,
            torch.float16,
        )
        for bits, act_order, shuffled in (
            *((bits, True, True) for bits in (2, 3, 4, 8)),
            (4, False, True),
            (3, True, False),
            (4, True, False),
        )
    ),
]
