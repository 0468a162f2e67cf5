"""The projections, by whichever matrix product is quickest on the device."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from infernel.gemm.scaled import scaled_matmul
from infernel.runtime.checks import require
from infernel.runtime.mode import current_mode
from infernel.runtime.plan import ceil_div
from infernel.runtime.target import Feature, describe_gpu

Transform = Callable[[Tensor], Tensor]

# Up to this many rows our product beats cuBLAS on an H100, since it overlaps the kernel before it.
HOPPER_ROWS = 32

# The numbers below are a Skylake Xeon's. A product of a few rows waits for memory, which delivers more when this many
# distant parts of the weight are read side by side. MKL's batched product of small matrices does that.
STREAMS = 8
STREAMED_ROWS = range(1, 9)
# From this many rows on, converting a bf16 weight to fp32 costs less than emulating the bf16 product.
WIDEN_FROM_ROWS = 32
# Bounds the memory of that conversion.
WIDENED_ELEMENTS = 2**21


def linear(weight: Tensor, bias: Tensor | None = None) -> Transform:
    """`x @ weight.T + bias`. Made in batch-invariant mode, it uses our product: cuBLAS picks a kernel by the batch."""
    if current_mode().batch_invariant:
        require(weight.itemsize == 2, "dtype", "be float16 or bfloat16 in batch-invariant mode", weight.dtype)
        return lambda x: scaled_matmul(x, weight, bias=bias)
    if weight.is_cpu and weight.dtype == torch.bfloat16:
        return _cpu_bf16_linear(weight, bias)
    plain = partial(F.linear, weight=weight, bias=bias)
    if weight.itemsize == 2 and _is_on_hopper(weight):
        return lambda x: scaled_matmul(x, weight, bias=bias) if x.shape[0] <= HOPPER_ROWS else plain(x)
    uses_mkl = weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkl.is_available()
    if uses_mkl and len(weight) % STREAMS == 0:
        slices = weight.unflatten(0, (STREAMS, -1)).permute(1, 2, 0)
        return lambda x: _streamed_linear(x, slices, bias) if x.shape[0] in STREAMED_ROWS else plain(x)
    return plain


def _is_on_hopper(weight: Tensor) -> bool:
    return weight.is_cuda and describe_gpu(weight.device).has(Feature.WGMMA)


def _streamed_linear(x: Tensor, slices: Tensor, bias: Tensor | None) -> Tensor:
    """`slices` is `[outputs / STREAMS, inputs, STREAMS]`: each has one row of every part of the weight."""
    out = x.expand(slices.shape[0], -1, -1).bmm(slices).permute(1, 2, 0).flatten(1)
    return out if bias is None else out.add_(bias)


def _cpu_bf16_linear(weight: Tensor, bias: Tensor | None) -> Transform:
    if _emulates_bf16():
        narrow = partial(_onednn_linear if _has_onednn_bf16() else F.linear, weight=weight, bias=bias)
        return lambda x: narrow(x) if x.shape[0] < WIDEN_FROM_ROWS else _widened_linear(x, weight, bias)
    if _has_onednn_bf16():
        # oneDNN reorders a plain weight on every call, which doubles the time of a decode step's products.
        return partial(_onednn_linear, weight=torch.ops.mkldnn._reorder_linear_weight(weight, 1), bias=bias)
    return partial(F.linear, weight=weight, bias=bias)


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not x.shape[0]:
        return x.new_empty(0, len(weight))
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _widened_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Multiplies in fp32 and rounds once, as the bf16 product does."""
    rows, out = x.float(), x.new_empty(len(x), len(weight))
    step = ceil_div(WIDENED_ELEMENTS, weight.shape[1])
    for start in range(0, len(weight), step):
        part = slice(start, start + step)
        out[:, part] = F.linear(rows, weight[part].float(), None if bias is None else bias[part].float())
    return out


def _emulates_bf16() -> bool:
    """Whether this is an x86 CPU with no instruction that multiplies bf16."""
    cpu = torch.cpu
    return cpu._is_avx2_supported() and not (cpu._is_avx512_bf16_supported() or cpu._is_amx_tile_supported())


def _has_onednn_bf16() -> bool:
    has_product = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return has_product and torch.ops.mkldnn._is_mkldnn_bf16_supported()
