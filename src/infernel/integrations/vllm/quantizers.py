"""Dynamic quantization of a linear layer's input, alone and fused with what comes before it."""

import torch
from torch import Tensor

import infernel
from infernel.integrations.vllm.opaque import opaque


def _scales(x: Tensor, width: int, group_size: int | None) -> Tensor | None:
    """The block-scaled GEMM reads column-major ones quickest."""
    return x.new_empty((width // group_size, x.shape[0]), dtype=torch.float32).T if group_size else None


@opaque()
def quantize(x: Tensor, dtype: torch.dtype, group_size: int | None) -> tuple[Tensor, Tensor]:
    return infernel.quantize(x, dtype, group_size, scales=_scales(x, x.shape[1], group_size))


@opaque("residual")
def norm_and_quantize(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype, group_size: int | None
) -> tuple[Tensor, Tensor]:
    scales = _scales(x, x.shape[1], group_size)
    return infernel.rms_norm_and_quantize(
        x, weight, eps, residual=residual, dtype=dtype, group_size=group_size, scales=scales
    )


@opaque()
def activation_and_quantize(
    x: Tensor, activation: str, dtype: torch.dtype, group_size: int | None
) -> tuple[Tensor, Tensor]:
    scales = _scales(x, x.shape[1] // 2, group_size)
    return infernel.gated_activation_and_quantize(
        x, activation=activation, dtype=dtype, group_size=group_size, scales=scales
    )
