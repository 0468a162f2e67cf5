"""Samples of the fused GEMMs. Their sums are exact, so that the rounding between the two steps cannot differ."""

from functools import partial
from typing import Any

import torch

from infernel.fused.ops import matmul_and_activation, matmul_and_rms_norm, matmul_and_rope
from infernel.quant.absmax import E4M3
from infernel.runtime.plan import ceil_div
from infernel.testing.entry import BF16, FP16, ONE_ROUNDING, Arguments, Entry, Sample
from infernel.testing.inputs import Inputs
from infernel.testing.ops.cache import VLLM_LAYOUT, cache_write
from infernel.testing.ops.gemm import Shape, random_codes
from infernel.testing.ops.quantizers import ONE_STEP, random_bits

HALVES = FP16 + BF16


def _powers_of_two(inputs: Inputs, *shape: int, around: float, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    exponents = inputs.normal(*shape, dtype=torch.float32).round().clamp(-1, 1) + torch.tensor(around).log2().round()
    return inputs.poisoned(*shape, dtype=dtype).copy_(exponents.exp2())


def projection(inputs: Inputs, shape: Shape, kind: str = "float", bias: bool = False) -> Arguments:
    """Whole numbers, and scales that are powers of two. The results have a size of about 1."""
    m, n, k = shape
    scales, unit = partial(_powers_of_two, inputs), k**-0.5
    operands: Arguments = {"bias": inputs.normal(n).mul_(8).round_().div_(8)} if bias else {}
    if kind == "4 bits":
        operands |= {"weight": random_bits(inputs, k // 8, n), "weight_zeros": random_bits(inputs, k // 128, n // 8)}
        operands["weight_scale"] = scales(k // 128, n, around=unit / 16, dtype=inputs.dtype)
        return operands | {"x": random_codes(inputs, inputs.dtype, m, k)[0]}
    dtype = {"float": inputs.dtype, "int8": torch.int8}.get(kind, E4M3)
    (x, size), (weight, _) = (random_codes(inputs, dtype, rows, k) for rows in (m, n))
    operands |= {"x": x, "weight": weight}
    if kind == "float":
        weight *= scales(n, 1, around=unit / 4)
        return operands
    if kind == "fp8 blocks":
        operands |= {"x_scale": scales(m, k // 128, around=0.5), "group_size": 128}
        return operands | {"weight_scale": scales(ceil_div(n, 128), k // 128, around=unit / 2)}
    return operands | {"x_scale": scales(m, around=1 / size), "weight_scale": scales(n, around=unit / size)}


def gated_projection(inputs: Inputs, shape: Shape, activation: str = "silu", **form: Any) -> Arguments:
    out = inputs.poisoned(shape[0], shape[1] // 2)
    return projection(inputs, shape, **form) | {"activation": activation, "out": out}


def normed_projection(inputs: Inputs, shape: Shape, groups: int = 0, offset: float = 0.0, **form: Any) -> Arguments:
    """With `groups`, its result is quantized."""
    m, n, _ = shape
    norm = {"residual": inputs.normal(m, n), "norm_weight": inputs.normal(n), "weight_offset": offset}
    norm["out"] = inputs.poisoned(m, n, dtype=E4M3 if groups else None)
    if groups:
        norm["out_scale"] = inputs.poisoned(groups, m, dtype=torch.float32).T
    return projection(inputs, shape, **form) | norm


def _sum_apart(inputs: Inputs, shape: Shape, **options: Any) -> Arguments:
    return normed_projection(inputs, shape, **options) | {"residual_out": inputs.poisoned(*shape[:2])}


def rotated_projection(
    inputs: Inputs,
    tokens: int,
    k: int,
    heads: tuple[int, int, int] = (3, 2, 64),
    rotary_size: int | None = None,
    kind: str = "float",
    interleaved: bool = False,
    **write: Any,
) -> Arguments:
    """`heads` are the queries, the keys and their size. The table holds sixteenths, so that keys are exact too."""
    queries, keys, size = heads
    arguments = cache_write(inputs, tokens, (tokens // 4 + 2, 8, keys, size), **write)
    del arguments["key"], arguments["value"]
    arguments |= projection(inputs, (tokens, (queries + 2 * keys) * size, k), kind, bias=kind != "float")
    table = inputs.normal(90, rotary_size or size, std=8).round_().div_(16)
    arguments |= {"cos_sin": table, "positions": inputs.permutation(90 * tokens)[:tokens] % 90}
    return arguments | {"interleaved": interleaved, "out": inputs.poisoned(tokens, queries, size)}


ENTRIES = [
    Entry(
        "fused",
        matmul_and_activation,
        ONE_ROUNDING,
        samples=[
            Sample("a ragged tile", partial(gated_projection, shape=(19, 202, 200), bias=True), HALVES, True),
            Sample("fp8, GELU", partial(gated_projection, shape=(3, 192, 272), activation="gelu", kind="fp8"), BF16),
            Sample("int8, several waves", partial(gated_projection, shape=(2, 8600, 48), kind="int8"), FP16),
            Sample("many tokens", partial(gated_projection, shape=(70, 96, 128)), BF16),
            Sample("4 bits", partial(gated_projection, shape=(5, 128, 256), kind="4 bits"), FP16),
            Sample("no tokens", partial(gated_projection, shape=(0, 16, 32)), BF16),
        ],
    ),
    Entry(
        "fused",
        matmul_and_rms_norm,
        ONE_STEP,
        samples=[
            Sample("K is split", partial(normed_projection, shape=(5, 150, 1040), bias=True), HALVES, True),
            Sample("int8, then fp8", partial(_sum_apart, shape=(3, 72, 2064), groups=1, kind="int8"), BF16),
            Sample("block scales", partial(normed_projection, shape=(4, 384, 1024), groups=3, kind="fp8 blocks"), BF16),
            Sample("4 bits, Gemma", partial(normed_projection, shape=(20, 128, 2048), offset=1.0, kind="4 bits"), FP16),
            Sample("K is whole", partial(normed_projection, shape=(37, 96, 128), groups=2), BF16),
            Sample("K is whole, the sum apart", partial(_sum_apart, shape=(3, 40, 72)), FP16),
            Sample("no tokens", partial(normed_projection, shape=(0, 16, 32)), BF16),
        ],
    ),
    Entry(
        "fused",
        matmul_and_rope,
        ONE_ROUNDING,
        samples=[
            Sample("NeoX", partial(rotated_projection, tokens=19, k=200, heads=(3, 2, 128)), HALVES, True),
            Sample(
                "GPT-J, fp8 throughout",
                partial(
                    rotated_projection, tokens=5, k=144, kind="fp8", interleaved=True, fp8=E4M3, layouts=VLLM_LAYOUT
                ),
                BF16,
            ),
            Sample("part of each head", partial(rotated_projection, tokens=6, k=64, rotary_size=24), FP16),
            Sample("many tokens, 4 bits", partial(rotated_projection, tokens=40, k=128, kind="4 bits"), BF16),
            Sample("no tokens", partial(rotated_projection, tokens=0, k=32), BF16),
        ],
    ),
]
