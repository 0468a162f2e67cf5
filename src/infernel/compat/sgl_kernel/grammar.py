"""`sgl_kernel.grammar`."""

import torch
from torch import Tensor

from infernel.compat._names import own_names
from infernel.compat.sgl_kernel._ops import RAW
from infernel.runtime.checks import require_tensor
from infernel.sampling.bitmask import apply_token_bitmask

__all__ = ["ApplyTokenBitmaskInplace", "apply_token_bitmask_inplace_cuda"]


@RAW.define("apply_token_bitmask_inplace_cuda(Tensor(a!) logits, Tensor bitmask, Tensor? indices=None) -> ()")
@own_names
def apply_token_bitmask_inplace_cuda(
    logits: Tensor, bitmask: Tensor, indices: list[int] | Tensor | None = None
) -> None:
    require_tensor("logits", logits)
    require_tensor("bitmask", bitmask)
    if isinstance(indices, list):
        indices = torch.tensor(indices, dtype=torch.int64, device=logits.device)
    if isinstance(indices, Tensor):
        indices = indices.to(logits.device)
    apply_token_bitmask(_as_rows(logits), _as_rows(bitmask), indices)


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor[None] if tensor.ndim == 1 else tensor


ApplyTokenBitmaskInplace = apply_token_bitmask_inplace_cuda
