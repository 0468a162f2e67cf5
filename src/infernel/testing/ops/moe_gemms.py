"""Samples of the experts' GEMMs, and of the whole layer. Their results have a size of about 1."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from infernel import fused_moe, grouped_matmul, grouped_nvfp4_matmul, grouped_quantize_nvfp4
from infernel.moe.nvfp4 import scales_shape
from infernel.quant.absmax import E4M3, E4M3_FNUZ
from infernel.runtime.plan import ceil_div
from infernel.testing.entry import BF16, EXACT, FP16, FP32, Arguments, Entry, Sample, Tolerance
from infernel.testing.inputs import Inputs
from infernel.testing.ops.gemm import TOLERANCES, nvfp4_scales, random_codes
from infernel.testing.ops.moe_routing import random_ids
from infernel.testing.ops.quantizers import random_bits

# The activation is rounded, and in bf16 each expert's result, so a last place may differ besides the sum's own.
LAYER_TOLERANCES = {
    torch.float16: Tolerance(2**-10, 2**-10),
    torch.bfloat16: Tolerance(2**-7, 2**-7),
    torch.float32: TOLERANCES[torch.float32],
}
CODE_TYPES = {"int8": torch.int8, "fp8": E4M3, "fp8 blocks": E4M3, "fnuz": E4M3_FNUZ, "fnuz blocks": E4M3_FNUZ}


def expert_weights(inputs: Inputs, name: str, kind: str, experts: int, n: int, k: int, whole: bool = True) -> Arguments:
    """Each weight has a size of about `k ** -0.5`."""
    size = k**-0.5
    if kind == "float":
        return {name: inputs.normal(experts, n, k, std=size)}
    if kind == "4 bits":
        groups = k // (128 if k % 128 == 0 else 32)
        return {
            name: random_bits(inputs, experts, k // 8, n),
            f"{name}_scales": inputs.normal(experts, groups, n, std=size / 6.5),
            f"{name}_zeros": random_bits(inputs, experts, groups, n // 8),
        }
    if kind == "MXFP4":
        exponents = inputs.normal(experts, n, k // 32, dtype=torch.float32).clamp(-2, 1) + 127 + math.log2(size / 3)
        codes = random_bits(inputs, experts, n, k // 32, 16, dtype=torch.uint8)
        return {name: codes, f"{name}_scales": exponents.round().to(torch.uint8)}
    codes, typical = random_codes(inputs, CODE_TYPES[kind], experts, n, k, whole=whole)
    shape = (ceil_div(n, 128), ceil_div(k, 128)) if kind.endswith("blocks") else (n,)
    return {name: codes, f"{name}_scales": inputs.normal(experts, *shape, std=size / typical, dtype=torch.float32)}


def _offsets(inputs: Inputs, counts: Sequence[int], spare: int) -> tuple[Tensor, int]:
    """And the number of rows, of which `spare` at each end belong to no expert."""
    return inputs.tensor([*accumulate(counts, initial=spare)]), sum(counts) + 2 * spare


def grouped_gemm(
    inputs: Inputs, kind: str, counts: Sequence[int], n: int, k: int, spare: int = 2, whole: bool = True
) -> Arguments:
    offsets, rows = _offsets(inputs, counts, spare)
    if kind in CODE_TYPES:
        x, typical = random_codes(inputs, CODE_TYPES[kind], rows, k, whole=whole)
        shape = (ceil_div(k, 128), rows) if kind.endswith("blocks") else (1, rows)
        activations = {"x": x, "x_scales": inputs.normal(*shape, std=1 / typical, dtype=torch.float32).T}
    else:
        activations = {"x": inputs.normal(rows, k)}
    weight = expert_weights(inputs, "weight", kind, len(counts), n, k, whole)
    return {**activations, **weight, "offsets": offsets, "out": inputs.poisoned(rows, n)}


def _grouped_views(inputs: Inputs) -> Arguments:
    return {
        "x": inputs.normal(45, 21).T,
        "weight": inputs.normal(45, 3, 19, std=0.15).permute(1, 2, 0),
        "offsets": inputs.tensor([-5, 0, 2, 0, 20, 0, 2**40], torch.int64)[::2],
        "out": inputs.poisoned(21, 22)[:, 1:20],
    }


def nvfp4_rows(inputs: Inputs, counts: Sequence[int], width: int, spare: int = 2) -> Arguments:
    offsets, rows = _offsets(inputs, counts, spare)
    return {
        "x": inputs.normal(rows, width),
        "global_scales": inputs.normal(len(counts), dtype=torch.float32).exp() * 200,
        "offsets": offsets,
        "out": inputs.poisoned(rows, width // 2, dtype=torch.uint8),
        "scales": inputs.poisoned(*scales_shape(rows, len(counts), width), dtype=E4M3),
    }


def nvfp4_gemm(inputs: Inputs, counts: Sequence[int], n: int, k: int, spare: int = 2) -> Arguments:
    offsets, rows = _offsets(inputs, counts, spare)
    x_scales = inputs.poisoned(*scales_shape(rows, len(counts), k), dtype=torch.uint8)
    used = torch.cat([nvfp4_scales(inputs, count, k // 16).view(torch.uint8) for count in counts])
    x_scales[: len(used)] = used
    weight_scales = torch.stack([nvfp4_scales(inputs, n, k // 16).view(torch.uint8) for _ in counts])
    return {
        "x": random_bits(inputs, rows, k // 2, dtype=torch.uint8),
        "weight": random_bits(inputs, len(counts), n, k // 2, dtype=torch.uint8),
        "x_scales": x_scales.view(E4M3),
        "weight_scales": weight_scales.view(E4M3),
        "alphas": inputs.normal(len(counts), std=0.1 * k**-0.5, dtype=torch.float32),
        "offsets": offsets,
        "out": inputs.poisoned(rows, n),
    }


def layer(inputs: Inputs, kind: str, tokens: int, top_k: int, sizes: Sequence[int], **options: Any) -> Arguments:
    experts, hidden, width = sizes
    x = inputs.normal(tokens, hidden)
    if CODE_TYPES.get(kind) == E4M3:
        # Codes that are small multiples of 64, whose sums are exact in Hopper's short fp8 accumulator too.
        x.mul_(4).round_().clamp_(-7, 7).div_(4)[:, ::128] = 1.75
    return {
        "x": x,
        **expert_weights(inputs, "gate_up", kind, experts, 2 * width, hidden),
        **expert_weights(inputs, "down", kind, experts, hidden, width),
        "weights": inputs.normal(tokens, top_k, dtype=torch.float32).softmax(1) / 2,
        "ids": random_ids(inputs, tokens, top_k, experts),
        "out": inputs.poisoned(tokens, hidden),
        **options,
    }


def gpt_oss_layer(
    inputs: Inputs, kind: str, tokens: int, top_k: int, sizes: Sequence[int], **options: Any
) -> Arguments:
    """The limit is low, so that it clamps."""
    experts, hidden, width = sizes
    biases = {"gate_up_bias": inputs.normal(experts, 2 * width), "down_bias": inputs.normal(experts, hidden, std=0.3)}
    gate: Arguments = {"activation": "swiglu_oai", "limit": 1.25, "interleaved": True}
    return layer(inputs, kind, tokens, top_k, sizes, **biases | gate | options)


def _mxfp4_views(inputs: Inputs) -> Arguments:
    """Neither the codes nor the scales can be read as words."""
    whole = grouped_gemm(inputs, "MXFP4", (3, 20), 41, 128)
    codes, scales = whole["weight"].flatten(2)[:, :, 3:51], whole["weight_scales"][:, :, 1:]
    return whole | {"x": whole["x"][:, :96], "weight": codes, "weight_scales": scales}


def _local_experts(inputs: Inputs) -> Arguments:
    arguments = layer(inputs, "float", 9, 3, (3, 51, 23), first_expert=2, activation="gelu_tanh")
    x, ids = inputs.normal(51, 9).T, random_ids(inputs, 9, 3, 7).long()
    x[4], ids[4], ids[6, 0] = torch.nan, -1, -1
    return arguments | {"x": x, "ids": ids, "out": x}


def _one_expert(inputs: Inputs) -> Arguments:
    return layer(inputs, "float", 40, 1, (6, 64, 32), ids=inputs.tensor([[4]] * 40))


def _grouped(kind: str, counts: Sequence[int], n: int, k: int) -> partial[Arguments]:
    return partial(grouped_gemm, kind=kind, counts=counts, n=n, k=k)


def _layer(
    kind: str, tokens: int, top_k: int, sizes: Sequence[int], make: Callable[..., Arguments] = layer, **options: Any
) -> partial[Arguments]:
    return partial(make, kind=kind, tokens=tokens, top_k=top_k, sizes=sizes, **options)


_gpt_oss = partial(_layer, make=gpt_oss_layer)


ENTRIES = [
    Entry(
        "moe",
        grouped_matmul,
        TOLERANCES,
        samples=[
            Sample("empty experts", _grouped("float", (0, 19, 0, 1, 3, 0), 72, 200)),
            Sample("tall tiles", _grouped("float", (140, 0, 190), 264, 136), BF16, every_target=True),
            Sample("int8", _grouped("int8", (5, 40), 70, 272), FP16),
            Sample("fp8, all rows on one expert", _grouped("fp8", (0, 0, 70), 40, 144), BF16),
            Sample("fp8 blocks, few rows", _grouped("fp8 blocks", (3, 0, 17), 200, 320), FP16),
            Sample("fp8 blocks, tall tiles", _grouped("fp8 blocks", (150, 30), 264, 192), BF16),
            Sample("4 bits", _grouped("4 bits", (2, 0, 21), 72, 160), FP16),
            Sample("views, and offsets out of range", _grouped_views, FP32),
            Sample("no rows", partial(_grouped("float", (0, 0), 16, 32), spare=0)),
            Sample("fnuz blocks", _grouped("fnuz blocks", (3, 0, 17), 136, 192), FP16),
            Sample("tiles that Hopper takes", _grouped("float", (70, 0, 3), 256, 128), BF16),
            Sample("MXFP4", _grouped("MXFP4", (2, 0, 21), 76, 352), BF16),
            Sample("MXFP4, views", _mxfp4_views, BF16),
        ],
    ),
    Entry(
        "moe",
        grouped_quantize_nvfp4,
        EXACT,
        samples=[
            Sample("an expert of two tiles", partial(nvfp4_rows, counts=(3, 0, 130, 1), width=80)),
            Sample("wide", partial(nvfp4_rows, counts=(0, 5), width=528)),
        ],
    ),
    Entry(
        "moe",
        grouped_nvfp4_matmul,
        TOLERANCES,
        samples=[
            Sample("NaN in the padding", partial(nvfp4_gemm, counts=(3, 0, 18), n=150, k=336), BF16),
            Sample("an expert of two tiles", partial(nvfp4_gemm, counts=(130, 9), n=40, k=64), FP32),
        ],
    ),
    Entry(
        "moe",
        fused_moe,
        LAYER_TOLERANCES,
        samples=[
            Sample("empty experts", _layer("float", 3, 2, (9, 136, 40))),
            Sample("one token", _layer("float", 1, 3, (17, 136, 40)), BF16, every_target=True),
            Sample("fp8 blocks, more experts than pairs", _layer("fp8 blocks", 2, 2, (5, 128, 128)), FP16),
            Sample("tall tiles", _layer("float", 140, 2, (2, 72, 136), activation="gelu"), BF16),
            Sample("local experts, ids -1, in place", _local_experts, FP32),
            Sample("all tokens on one expert", _one_expert, FP16),
            Sample("int8", _layer("int8", 5, 2, (3, 80, 48)), BF16),
            Sample("fp8", _layer("fp8", 30, 2, (2, 64, 48)), BF16),
            Sample("fp8 blocks", _layer("fp8 blocks", 3, 2, (3, 256, 256)), BF16, every_target=True),
            Sample("fp8 blocks, tall tiles", _layer("fp8 blocks", 50, 2, (2, 128, 128)), BF16),
            Sample("4 bits", _layer("4 bits", 4, 2, (3, 128, 96)), FP16),
            Sample("no tokens", _layer("float", 0, 2, (4, 32, 16))),
            Sample("fnuz", _layer("fnuz", 5, 2, (2, 64, 48)), BF16),
            Sample("tiles that Hopper takes", _layer("float", 50, 2, (2, 256, 128)), BF16),
            Sample("gpt-oss", _gpt_oss("MXFP4", 4, 2, (3, 320, 96)), BF16, every_target=True),
            Sample("gpt-oss, tall tiles", _gpt_oss("MXFP4", 70, 2, (2, 96, 160)), BF16),
            Sample("gpt-oss in fp16", _gpt_oss("float", 5, 2, (3, 40, 52)), FP16),
            Sample("fp8 blocks, interleaved", _gpt_oss("fp8 blocks", 3, 2, (2, 128, 128)), BF16),
            Sample(
                "fp8 blocks, biases, clamped",
                _gpt_oss("fp8 blocks", 3, 2, (2, 128, 128), activation="silu", interleaved=False),
                BF16,
            ),
        ],
    ),
]
