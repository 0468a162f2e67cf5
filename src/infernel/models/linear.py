"""The projections, by whichever GEMM is quickest on the device."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from infernel.gemm.scaled import scaled_matmul
from infernel.gemm.tuning import GEMM
from infernel.models.pending import Fusable, Pending, Result, Transform
from infernel.runtime.backend import kernel_target
from infernel.runtime.checks import require
from infernel.runtime.mode import current_mode
from infernel.runtime.plan import ceil_div


@dataclass(frozen=True, kw_only=True)
class CpuTuning:
    streams: int
    """A GEMM of a few rows waits for memory, which delivers more when this many distant parts of the weight are read
    side by side. MKL's batched GEMM of small matrices does that."""
    max_streamed_m: int
    widen_from_m: int
    """From this M on, converting a bf16 weight to fp32 costs less than emulating the bf16 GEMM."""
    widened_elements: int
    """Bounds the memory of that conversion."""


SKYLAKE = CpuTuning(streams=8, max_streamed_m=8, widen_from_m=32, widened_elements=2**21)


@dataclass
class KernelLinear(Fusable):
    """Our GEMM for up to `max_m` rows, and PyTorch's for more."""

    weight: Tensor
    bias: Tensor | None
    max_m: float = math.inf

    def start(self, x: Tensor) -> Result:
        if x.shape[0] > self.max_m:
            return F.linear(x, self.weight, self.bias)
        arguments: dict[str, Any] = {"x": x, "weight": self.weight, "bias": self.bias}
        return Pending(arguments, partial(scaled_matmul, **arguments))


def linear(weight: Tensor, bias: Tensor | None = None) -> Transform:
    """`x @ weight.T + bias`. Made in batch-invariant mode, it uses our GEMM: cuBLAS picks a kernel by the batch."""
    if current_mode().batch_invariant:
        require(weight.itemsize == 2, "dtype", "be float16 or bfloat16 in batch-invariant mode", weight.dtype)
        return KernelLinear(weight, bias)
    if weight.is_cpu and weight.dtype == torch.bfloat16:
        return cpu_bf16_linear(weight, bias, SKYLAKE, is_emulated=_emulates_bf16())
    plain = partial(F.linear, weight=weight, bias=bias)
    if (
        weight.itemsize == 2
        and (target := kernel_target(weight.device))
        and (most := GEMM[target].beats_cublas_up_to_m)
    ):
        return KernelLinear(weight, bias, most)
    uses_mkl = weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkl.is_available()
    if uses_mkl and len(weight) % SKYLAKE.streams == 0:
        slices = weight.unflatten(0, (SKYLAKE.streams, -1)).permute(1, 2, 0)
        return lambda x: _streamed_linear(x, slices, bias) if 0 < x.shape[0] <= SKYLAKE.max_streamed_m else plain(x)
    return plain


def _streamed_linear(x: Tensor, slices: Tensor, bias: Tensor | None) -> Tensor:
    """`slices` is `[N / streams, K, streams]`: each has one row of every part of the weight."""
    out = x.expand(slices.shape[0], -1, -1).bmm(slices).permute(1, 2, 0).flatten(1)
    return out if bias is None else out.add_(bias)


def cpu_bf16_linear(weight: Tensor, bias: Tensor | None, tuning: CpuTuning, *, is_emulated: bool) -> Transform:
    if is_emulated:
        narrow = partial(_onednn_linear if _has_onednn_bf16() else F.linear, weight=weight, bias=bias)
        return lambda x: narrow(x) if x.shape[0] < tuning.widen_from_m else _widened_linear(x, weight, bias, tuning)
    if _has_onednn_bf16():
        # oneDNN reorders a plain weight on every call, which doubles the time of a decode step's GEMMs.
        return partial(_onednn_linear, weight=torch.ops.mkldnn._reorder_linear_weight(weight, 1), bias=bias)
    return partial(F.linear, weight=weight, bias=bias)


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not x.shape[0]:
        return x.new_empty(0, len(weight))
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _widened_linear(x: Tensor, weight: Tensor, bias: Tensor | None, tuning: CpuTuning) -> Tensor:
    """Multiplies in fp32 and rounds once, as the bf16 GEMM does."""
    rows, out = x.float(), x.new_empty(len(x), len(weight))
    step = ceil_div(tuning.widened_elements, weight.shape[1])
    for start in range(0, len(weight), step):
        part = slice(start, start + step)
        out[:, part] = F.linear(rows, weight[part].float(), None if bias is None else bias[part].float())
    return out


def _emulates_bf16() -> bool:
    """Whether this is an x86 CPU with no instruction that multiplies bf16."""
    cpu = torch.cpu
    return cpu._is_avx2_supported() and not (cpu._is_avx512_bf16_supported() or cpu._is_amx_tile_supported())


def _has_onednn_bf16() -> bool:
    has_gemm = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return has_gemm and torch.ops.mkldnn._is_mkldnn_bf16_supported()
