"""Samples of the quantizers, alone and fused, and of AWQ's dequantization."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from infernel.compat._ops.extended import quantize
from infernel.quant.absmax import E4M3, E4M3_FNUZ
from infernel.quant.awq import dequantize_awq
from infernel.quant.fused import gated_activation_and_quantize, rms_norm_and_quantize
from infernel.quant.nvfp4 import quantize_nvfp4
from infernel.quant.packing import swizzled_shape
from infernel.quant.per_tensor import quantize_per_tensor
from infernel.testing.entry import BF16, EXACT, FP16, FP32, ONE_ROUNDING, Arguments, Entry, Sample, Tolerance
from infernel.testing.inputs import Inputs

# What is quantized differs in its last bits, so a code on a boundary may fall to either side.
ONE_STEP = {
    **ONE_ROUNDING,
    torch.float32: Tolerance(0, 4e-6),
    E4M3: Tolerance(2**-9, 2**-3),
    E4M3_FNUZ: Tolerance(2**-10, 2**-3),
}


def random_bits(inputs: Inputs, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    tensor = inputs.poisoned(*shape, dtype=dtype)
    octets = tensor.view(torch.uint8)
    octets.copy_(inputs.normal(*octets.shape, std=1e4, dtype=torch.float32).int())
    return tensor


def uneven_rows(inputs: Inputs, *shape: int) -> Tensor:
    """Rows of very different sizes, the second of them all zeros."""
    x = inputs.normal(*shape)
    rows = x.view(-1, shape[-1])
    rows *= inputs.normal(len(rows), 1, std=2).exp()
    rows[1:2] = 0
    return x


def _outputs(inputs: Inputs, shape: tuple[int, ...], dtype: torch.dtype = E4M3, **options: Any) -> Arguments:
    groups = shape[-1] // (options.get("group_size") or shape[-1])
    scales = inputs.poisoned(*shape[:-1], groups, dtype=torch.float32)
    return {"dtype": dtype, "out": inputs.poisoned(*shape, dtype=dtype), "scales": scales, **options}


def _rows(inputs: Inputs, shape: tuple[int, ...], **options: Any) -> Arguments:
    return {"x": uneven_rows(inputs, *shape), **_outputs(inputs, shape, **options)}


def dense_rows(inputs: Inputs, shape: tuple[int, ...], **options: Any) -> Arguments:
    return {"x": inputs.normal(*shape), **_outputs(inputs, shape, **options)}


def _column_major(inputs: Inputs) -> Arguments:
    scales = inputs.poisoned(7, 12, dtype=torch.float32).T[:9]
    return _rows(inputs, (9, 896), group_size=128, min_peak=1e-10) | {"scales": scales}


def _exponent_bytes(inputs: Inputs) -> Arguments:
    scales = inputs.poisoned(5, 8, dtype=torch.int32).T[:5]
    return _rows(inputs, (5, 18 * 128), group_size=128, power_of_two=True) | {"scales": scales}


def _strided(inputs: Inputs) -> Arguments:
    x = uneven_rows(inputs, 3, 5, 200)[:, 1:4, 3:183]
    return {"x": x, "dtype": torch.int8, "group_size": 36, "truncate": True, "limits": (-100.0, 119.0)}


def normed_rows(inputs: Inputs, shape: tuple[int, ...], adds: bool = True, **options: Any) -> Arguments:
    residual = inputs.normal(*shape) if adds else None
    return {"weight": inputs.normal(shape[-1]), "residual": residual, **dense_rows(inputs, shape, **options)}


def gated_rows(inputs: Inputs, shape: tuple[int, ...], apart: bool = False, **options: Any) -> Arguments:
    x = inputs.normal(*shape[:-1], 2 * shape[-1])
    halves = dict(zip(("x", "up"), x.chunk(2, -1), strict=True))
    return (halves if apart else {"x": x}) | _outputs(inputs, shape, **options)


def whole_tensor(
    inputs: Inputs, shape: tuple[int, ...], scale: float, update_scale: bool, dtype: torch.dtype = E4M3
) -> Arguments:
    return {
        "x": inputs.normal(*shape),
        "scale": inputs.tensor([scale], torch.float32),
        "update_scale": update_scale,
        "out": inputs.poisoned(*shape, dtype=dtype),
    }


def nvfp4_rows(inputs: Inputs, rows: int, width: int) -> Arguments:
    return {
        "x": uneven_rows(inputs, rows, width),
        "global_scale": inputs.tensor(37.3, torch.float32),
        "out": inputs.poisoned(rows, width // 2, dtype=torch.uint8),
        "scales": inputs.poisoned(*swizzled_shape(rows, width // 16), dtype=E4M3),
    }


def awq_weight(inputs: Inputs, k: int, n: int, group_size: int) -> Arguments:
    return {
        "weight": random_bits(inputs, k, n // 8),
        "scales": inputs.normal(k // group_size, n, std=0.15 * k**-0.5),
        "zeros": random_bits(inputs, k // group_size, n // 8),
    }


ENTRIES = [
    Entry(
        "quant",
        quantize,
        EXACT,
        samples=[
            Sample("fp8 per token", partial(_rows, shape=(7, 3584)), BF16, every_target=True),
            Sample("int8 per token", partial(_rows, shape=(2, 70, 50), dtype=torch.int8), FP16),
            Sample("groups, column-major scales", _column_major, BF16),
            Sample("groups, exponent bytes", _exponent_bytes, FP16),
            Sample("odd groups of a view, truncated", _strided, FP32),
            Sample("wider than the registers", partial(_rows, shape=(3, 20001)), BF16),
            Sample("no rows", partial(_rows, shape=(0, 64))),
            Sample("fnuz groups", partial(_rows, shape=(7, 384), dtype=E4M3_FNUZ, group_size=128), BF16),
        ],
    ),
    Entry(
        "quant",
        quantize_per_tensor,
        EXACT,
        samples=[
            Sample("dynamic", partial(whole_tensor, shape=(37, 501), scale=0.0, update_scale=True), BF16),
            Sample(
                "a larger scale is kept", partial(whole_tensor, shape=(37, 501), scale=0.3, update_scale=True), BF16
            ),
            Sample("static, saturating", partial(whole_tensor, shape=(37, 501), scale=0.003, update_scale=False), FP32),
            Sample("fnuz", partial(whole_tensor, shape=(9, 501), scale=0.0, update_scale=True, dtype=E4M3_FNUZ), FP16),
        ],
    ),
    Entry(
        "quant",
        quantize_nvfp4,
        EXACT,
        samples=[
            Sample("padded both ways", partial(nvfp4_rows, rows=150, width=336), BF16),
            Sample("one row", partial(nvfp4_rows, rows=1, width=48), FP16, every_target=True),
        ],
    ),
    Entry(
        "quant",
        rms_norm_and_quantize,
        ONE_STEP,
        samples=[
            Sample("residual", partial(normed_rows, shape=(3, 3584)), BF16),
            Sample(
                "groups", partial(normed_rows, shape=(2, 9, 384), adds=False, group_size=128, weight_offset=1.0), FP16
            ),
            Sample("wider than the registers", partial(normed_rows, shape=(2, 20000)), FP16),
            Sample("wide, in groups", partial(normed_rows, shape=(2, 150 * 128), group_size=128), BF16),
            Sample("fnuz", partial(normed_rows, shape=(3, 200), dtype=E4M3_FNUZ), BF16),
        ],
    ),
    Entry(
        "quant",
        gated_activation_and_quantize,
        ONE_STEP,
        samples=[
            Sample("SiLU", partial(gated_rows, shape=(3, 3420)), BF16),
            Sample(
                "GELU, groups", partial(gated_rows, shape=(9, 640), apart=True, group_size=128, activation="gelu"), FP16
            ),
            Sample("wider than the registers", partial(gated_rows, shape=(2, 18944)), BF16),
            Sample("fnuz", partial(gated_rows, shape=(3, 200), dtype=E4M3_FNUZ), FP16),
        ],
    ),
    Entry(
        "quant",
        dequantize_awq,
        EXACT,
        samples=[
            Sample("groups of 64", partial(awq_weight, k=128, n=328, group_size=64)),
            Sample("groups of 5", partial(awq_weight, k=35, n=24, group_size=5), FP16),
        ],
    ),
]
