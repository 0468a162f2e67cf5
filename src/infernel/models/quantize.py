"""Projections whose weights are rounded to nearest as they are loaded, with no calibration data."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from infernel.gemm.scaled import scaled_matmul
from infernel.gemm.weight_only import gptq_matmul
from infernel.models.pending import Fusable, Pending, Result, Transform
from infernel.quant.absmax import E4M3, quantize
from infernel.quant.packing import pack_gptq
from infernel.runtime.checks import require

# Where it does not divide a layer's width, its largest factor that does is used.
GROUP_SIZE = 128


class EightBitLinear(Fusable):
    """The weight has a scale for each output, and the activations get one for each token."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, *, dtype: torch.dtype) -> None:
        self.codes, self.scales = quantize(weight, dtype)
        self.bias, self.dtype = bias, dtype

    def start(self, x: Tensor) -> Pending:
        return self.start_quantized(*quantize(x, self.dtype), x.dtype)

    def start_quantized(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Pending:
        arguments: dict[str, Any] = {"x": codes, "weight": self.codes, "bias": self.bias}
        arguments |= {"x_scale": scales, "weight_scale": self.scales}
        return Pending(arguments, partial(scaled_matmul, **arguments, dtype=dtype))


def _four_bits(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each group has a scale and a zero point. The scales have 16 bits: bf16, if the weight had 32."""
    n, k = weight.shape
    require(n % 8 == 0 and k % 8 == 0, "weight", "have sides that are multiples of 8", list(weight.shape))
    dtype = torch.bfloat16 if weight.dtype == torch.float32 else weight.dtype
    groups = weight.T.float().unflatten(0, (-1, math.gcd(k, GROUP_SIZE)))
    low, high = groups.amin(1).clamp_(max=0), groups.amax(1).clamp_(min=0)
    scales = ((high - low) / 15).clamp_(min=2**-24).to(dtype).contiguous()
    zeros = (-low / scales).round_().clamp_(0, 15)
    codes = (groups / scales[:, None]).round_().add_(zeros[:, None]).clamp_(0, 15).flatten(0, 1)
    return pack_gptq(codes.byte(), shuffled=True), scales, pack_gptq(zeros.byte().T).T.contiguous()


class FourBitLinear(Fusable):
    """The activations take the scales' dtype."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        (self.codes, self.scales, self.zeros), self.bias = _four_bits(weight), bias

    def start(self, x: Tensor) -> Result:
        operands = x.to(self.scales.dtype), self.codes, self.scales, self.zeros, self.bias
        run = partial(gptq_matmul, *operands, shuffled=True, zero_offset=0)
        if x.dtype != self.scales.dtype:
            return run().to(x.dtype)
        names = "x", "weight", "weight_scale", "weight_zeros", "bias"
        return Pending(dict(zip(names, operands, strict=True)), run)


def quantize_experts(name: str, weights: Tensor, mode: str) -> dict[str, Tensor]:
    """Stacked weights, rounded as `QUANTIZERS[mode]` rounds one, by the names that `fused_moe` gives their parts."""
    if mode == "int4":
        parts = tuple(map(torch.stack, zip(*map(_four_bits, weights), strict=True)))
    else:
        parts = quantize(weights, E4M3 if mode == "fp8" else torch.int8)
    return dict(zip((name, f"{name}_scales", f"{name}_zeros"), parts, strict=False))


QUANTIZERS: dict[str, Callable[[Tensor, Tensor | None], Transform]] = {
    "fp8": partial(EightBitLinear, dtype=E4M3),
    "int8": partial(EightBitLinear, dtype=torch.int8),
    "int4": FourBitLinear,
}
