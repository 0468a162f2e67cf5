"""What an engine calls around its captured graphs."""

import torch
from torch import Tensor

import infernel
from infernel.compat._names import own_names
from infernel.runtime.checks import INDICES, check_tensor, require_tensor

__all__ = ["advance_step_flashattn", "weak_ref_tensor"]


@own_names
def advance_step_flashattn(
    num_seqs: int,
    num_queries: int,
    block_size: int,
    input_tokens: Tensor,
    sampled_token_ids: Tensor,
    input_positions: Tensor,
    seq_lens: Tensor,
    slot_mapping: Tensor,
    block_tables: Tensor,
) -> None:
    """`advance_step`."""
    require_tensor("seq_lens", seq_lens)
    check_tensor("seq_lens", seq_lens, INDICES, [num_seqs])
    require_tensor("sampled_token_ids", sampled_token_ids)
    sampled = sampled_token_ids.squeeze(1) if sampled_token_ids.ndim == 2 else sampled_token_ids
    check_tensor("sampled_token_ids", sampled, INDICES, [num_queries])
    infernel.advance_step(sampled, input_tokens, input_positions, seq_lens, slot_mapping, block_tables, block_size)


def weak_ref_tensor(tensor: Tensor) -> Tensor:
    """A tensor on the same memory that does not keep it alive. It is valid only while something else does."""
    require_tensor("tensor", tensor)
    shape, strides = tensor.shape, tensor.stride()
    if not tensor.numel():
        return torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = torch._C._construct_storage_from_data_pointer(tensor.data_ptr(), tensor.device, span * tensor.itemsize)
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage, 0, shape, strides)
