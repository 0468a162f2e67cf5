"""Samples of the GEMMs. Their results have a size of about 1."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from infernel.gemm.nvfp4 import nvfp4_matmul
from infernel.gemm.qserve import qserve_matmul
from infernel.gemm.scaled import block_scaled_matmul, scaled_matmul
from infernel.gemm.weight_only import awq_matmul, gptq_matmul
from infernel.quant.absmax import E4M3, E4M3_FNUZ
from infernel.quant.packing import swizzle_scales, swizzled_shape
from infernel.runtime.plan import ceil_div
from infernel.testing.entry import BF16, FP16, FP32, Arguments, Entry, Sample, Tolerance
from infernel.testing.inputs import Inputs
from infernel.testing.ops.quantizers import awq_weight, random_bits

Shape = tuple[int, int, int]
"""M, N and K."""

# One rounding of the result, and the error of a sum in fp32.
TOLERANCES = {
    torch.float16: Tolerance(5e-5, 2**-10),
    torch.bfloat16: Tolerance(5e-5, 2**-7),
    torch.float32: Tolerance(5e-5, 2e-6),
}


def random_codes(inputs: Inputs, dtype: torch.dtype, *shape: int, whole: bool = True) -> tuple[Tensor, float]:
    """Codes and their typical size. Sums of small whole numbers are exact in Hopper's short fp8 accumulator too."""
    if dtype == torch.int8:
        return random_bits(inputs, *shape, dtype=dtype), 74.0
    values = inputs.normal(*shape, std=2, dtype=torch.float32)
    return inputs.poisoned(*shape, dtype=dtype).copy_(values.round() if whole else values), 2.0


def _with_result(inputs: Inputs, shape: Sequence[int], bias: bool, **arguments: Any) -> Arguments:
    return {**arguments, **({"bias": inputs.normal(shape[-2])} if bias else {}), "out": inputs.poisoned(*shape[:-1])}


def scaled_gemm(
    inputs: Inputs, shape: Shape, dtype: torch.dtype = E4M3, bias: bool = False, whole: bool = True
) -> Arguments:
    m, n, k = shape
    (x, size), (weight, _) = (random_codes(inputs, dtype, rows, k, whole=whole) for rows in (m, n))
    x_scale = inputs.normal(m, std=1 / size, dtype=torch.float32)
    weight_scale = inputs.normal(n, std=k**-0.5 / size, dtype=torch.float32)
    return _with_result(inputs, shape, bias, x=x, weight=weight, x_scale=x_scale, weight_scale=weight_scale)


def _batched_views(inputs: Inputs) -> Arguments:
    return {
        "x": random_codes(inputs, E4M3, 19, 3, 80)[0].transpose(0, 1),
        "weight": random_codes(inputs, torch.float8_e5m2, 3, 80, 72)[0].mT,
        "x_scale": inputs.tensor(0.3, torch.float32),
        "weight_scale": inputs.tensor([0.1], torch.float32),
        "out": inputs.poisoned(19, 3, 75).transpose(0, 1)[..., 1:73],
    }


def block_scaled_gemm(
    inputs: Inputs, shape: Shape, bias: bool = False, whole: bool = True, dtype: torch.dtype = E4M3
) -> Arguments:
    m, n, k = shape
    x, weight = (random_codes(inputs, dtype, rows, k, whole=whole)[0] for rows in (m, n))
    blocks = ceil_div(k, 128)
    x_scales = inputs.normal(blocks, m, std=0.5, dtype=torch.float32).T
    weight_scales = inputs.normal(ceil_div(n, 128), blocks, std=0.5 * k**-0.5, dtype=torch.float32)
    return _with_result(inputs, shape, bias, x=x, weight=weight, x_scales=x_scales, weight_scales=weight_scales)


def nvfp4_scales(inputs: Inputs, rows: int, blocks: int) -> Tensor:
    """With NaN in the padding."""
    scales = swizzle_scales(inputs.normal(rows, blocks, dtype=torch.float32).abs().to(E4M3))
    is_real = swizzle_scales(torch.ones(rows, blocks, device=inputs.device).to(E4M3)).view(torch.uint8) != 0
    swizzled = inputs.poisoned(*swizzled_shape(rows, blocks), dtype=torch.uint8)
    return swizzled.copy_(scales.view(torch.uint8).where(is_real, 0x7F)).view(E4M3)


def nvfp4_gemm(inputs: Inputs, shape: Shape, bias: bool = False) -> Arguments:
    m, n, k = shape
    x, weight = (random_bits(inputs, rows, k // 2, dtype=torch.uint8) for rows in (m, n))
    x_scales, weight_scales = (nvfp4_scales(inputs, rows, k // 16) for rows in (m, n))
    scales = {"x_scales": x_scales, "weight_scales": weight_scales}
    alpha = inputs.tensor(0.1 * k**-0.5, torch.float32)
    return _with_result(inputs, shape, bias, x=x, weight=weight, **scales, alpha=alpha)


def gptq_gemm(
    inputs: Inputs, shape: Shape, bits: int = 4, group_size: int = 128, bias: bool = False, **options: Any
) -> Arguments:
    m, n, k = shape
    groups = ceil_div(k, group_size)
    if k % group_size or group_size.bit_count() > 1:
        options["group_size"] = group_size
    operands = {
        "x": inputs.normal(m, k),
        "weight": random_bits(inputs, k * bits // 32, n),
        "scales": inputs.normal(groups, n, std=2.5 * k**-0.5 / 2**bits),
        "zeros": random_bits(inputs, groups, n * bits // 32),
    }
    return _with_result(inputs, shape, bias, **operands, bits=bits, **options)


def _act_order(inputs: Inputs) -> Arguments:
    permutation = inputs.permutation(160, torch.int32)
    permutation[7], permutation[90] = -1, 160
    return gptq_gemm(inputs, (37, 72, 160), group_size=32, shuffled=True, permutation=permutation)


def _group_of_each_row(inputs: Inputs) -> Arguments:
    """A slice of an act-order layer keeps all its groups, so their number says nothing about their size."""
    groups = inputs.permutation(72, torch.int32) % 7
    groups[3], groups[40] = -1, 7
    return gptq_gemm(inputs, (3, 40, 72), group_size=11, groups=groups)


def _gptq_views(inputs: Inputs) -> Arguments:
    whole = gptq_gemm(inputs, (5, 48, 192), bits=8, group_size=192, zero_offset=0)
    views = {name: whole[name][:, 5:45] for name in ("weight", "scales", "out")}
    return whole | views | {"zeros": whole["zeros"][:, 1:11], "x": inputs.normal(192, 5).T}


def awq_gemm(inputs: Inputs, shape: Shape, group_size: int = 128, bias: bool = False) -> Arguments:
    m, n, k = shape
    weight = awq_weight(inputs, ceil_div(k, group_size) * group_size, n, group_size)
    if k % group_size or group_size.bit_count() > 1:
        weight |= {"weight": weight["weight"][:k], "group_size": group_size}
    return _with_result(inputs, shape, bias, x=inputs.normal(m, k), **weight)


def qserve_gemm(inputs: Inputs, shape: Shape, group_size: int | None = None) -> Arguments:
    m, n, k = shape
    operands = {
        "x": random_bits(inputs, m, k, dtype=torch.int8),
        "weight": random_bits(inputs, n, k // 2, dtype=torch.int8),
        "x_scale": inputs.normal(m, std=1 / 74),
        "weight_scale": inputs.normal(n, std=k**-0.5 / (74 if group_size else 9)),
    }
    if group_size is None:
        operands |= {"x_sum": inputs.normal(m), "weight_offset": inputs.normal(n)}
    else:
        for name in "group_scales", "group_zeros":
            operands[name] = random_bits(inputs, k // group_size, n, dtype=torch.int8)
    return _with_result(inputs, shape, False, **operands)


int8_gemm = partial(scaled_gemm, dtype=torch.int8)
shuffled_gemm = partial(gptq_gemm, shuffled=True)

ENTRIES = [
    Entry(
        "gemm",
        scaled_matmul,
        TOLERANCES,
        samples=[
            Sample("fp8", partial(scaled_gemm, shape=(150, 200, 400), bias=True), BF16, every_target=True),
            Sample("int8, split along K", partial(int8_gemm, shape=(3, 70, 2064), bias=True), FP16),
            Sample("int8, odd sizes", partial(int8_gemm, shape=(33, 9, 77)), FP32),
            Sample("a batch of views, mixed formats", _batched_views, FP16),
            Sample("no tokens", partial(scaled_gemm, shape=(0, 16, 32))),
            Sample("fnuz", partial(scaled_gemm, shape=(37, 72, 200), dtype=E4M3_FNUZ, whole=False), BF16),
            Sample("tiles that Hopper takes", partial(scaled_gemm, shape=(70, 256, 256)), BF16),
        ],
    ),
    Entry(
        "gemm",
        block_scaled_matmul,
        TOLERANCES,
        samples=[
            Sample("ragged blocks", partial(block_scaled_gemm, shape=(70, 200, 320)), BF16, every_target=True),
            Sample("split along K", partial(block_scaled_gemm, shape=(5, 320, 1152), bias=True), FP16),
            Sample("fnuz", partial(block_scaled_gemm, shape=(5, 136, 320), dtype=E4M3_FNUZ, whole=False), BF16),
            Sample("tiles that Hopper takes", partial(block_scaled_gemm, shape=(70, 256, 256)), BF16),
        ],
    ),
    Entry(
        "gemm",
        nvfp4_matmul,
        TOLERANCES,
        samples=[
            Sample("NaN in the padding", partial(nvfp4_gemm, shape=(5, 150, 336)), BF16, every_target=True),
            Sample("large M", partial(nvfp4_gemm, shape=(150, 40, 128), bias=True), FP32),
            Sample("small M, whole tiles", partial(nvfp4_gemm, shape=(3, 64, 256)), FP16, every_target=True),
            Sample("tiles that Hopper takes", partial(nvfp4_gemm, shape=(20, 256, 128)), BF16),
        ],
    ),
    Entry(
        "gemm",
        gptq_matmul,
        TOLERANCES,
        samples=[
            Sample("4 bits, shuffled", partial(shuffled_gemm, shape=(8, 136, 1152), bias=True), FP16 + BF16),
            Sample("4 bits, plain", partial(gptq_gemm, shape=(130, 136, 192), group_size=64), BF16),
            Sample("small M, whole tiles", partial(shuffled_gemm, shape=(3, 64, 256)), FP16, every_target=True),
            Sample("a short last group", partial(gptq_gemm, shape=(3, 40, 192)), FP16),
            Sample("act-order", _act_order, FP16),
            Sample("a group for each row", _group_of_each_row, FP16),
            Sample("2 bits", partial(shuffled_gemm, shape=(1, 80, 96), bits=2, group_size=48), BF16),
            Sample("3 bits", partial(shuffled_gemm, shape=(2, 96, 96), bits=3, group_size=32), FP16),
            Sample("8 bits, one group, views", _gptq_views, BF16),
            Sample("expanded first", partial(gptq_gemm, shape=(260, 32, 64), bits=3, group_size=32), BF16),
            Sample("tiles that Hopper takes", partial(shuffled_gemm, shape=(20, 256, 128)), BF16),
        ],
    ),
    Entry(
        "gemm",
        awq_matmul,
        TOLERANCES,
        samples=[
            Sample("small M", partial(awq_gemm, shape=(3, 72, 384), bias=True), FP16),
            Sample("large M", partial(awq_gemm, shape=(70, 136, 192), group_size=64), BF16),
            Sample("tiles that Hopper takes", partial(awq_gemm, shape=(20, 256, 128)), BF16),
        ],
    ),
    Entry(
        "gemm",
        qserve_matmul,
        TOLERANCES,
        samples=[
            Sample("per channel", partial(qserve_gemm, shape=(5, 96, 352)), FP16),
            Sample("per group", partial(qserve_gemm, shape=(70, 160, 384), group_size=128), FP16),
            Sample("small groups, split along K", partial(qserve_gemm, shape=(1, 32, 1056), group_size=96), BF16),
            Sample("tiles that Hopper takes", partial(qserve_gemm, shape=(20, 256, 128)), BF16),
        ],
    ),
]
