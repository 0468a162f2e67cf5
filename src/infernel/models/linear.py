"""The projections: PyTorch's matrix product, with the weights laid out for the device."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from infernel.gemm.scaled import scaled_matmul
from infernel.runtime.checks import require
from infernel.runtime.mode import current_mode

Transform = Callable[[Tensor], Tensor]


def linear(weight: Tensor, bias: Tensor | None = None) -> Transform:
    """`x @ weight.T + bias`. Made in batch-invariant mode, it uses our product: cuBLAS picks a kernel by the batch."""
    if current_mode().batch_invariant:
        require(weight.itemsize == 2, "dtype", "be float16 or bfloat16 in batch-invariant mode", weight.dtype)
        return lambda x: scaled_matmul(x, weight, bias=bias, dtype=x.dtype)
    if not _can_pack(weight):
        return partial(F.linear, weight=weight, bias=bias)
    # oneDNN reorders a plain weight on every call, which doubles the time of a decode step's products.
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 1)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: product(x, packed, bias, "none", [], "") if len(x) else x.new_empty(0, len(packed))


def _can_pack(weight: Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return False
    return weight.dtype == torch.float32 or (
        weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
