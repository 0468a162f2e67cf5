"""`sgl_kernel.speculative`. `retrive` is the original's spelling."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from infernel.compat._names import own_names
from infernel.compat._ops.pack_bits import pack_bits
from infernel.compat.sgl_kernel._ops import RAW
from infernel.runtime.checks import INDICES, check_tensor, require, require_tensor
from infernel.speculative import verify
from infernel.speculative.tree import build_tree

__all__ = [
    "build_tree_kernel_efficient",
    "segment_packbits",
    "tree_speculative_sampling_target_only",
    "verify_tree_greedy",
]

_WALK = (
    "Tensor(a!) predicts, Tensor(b!) accept_index, Tensor(c!) accept_token_num, Tensor candidates, "
    "Tensor retrive_index, Tensor retrive_next_token, Tensor retrive_next_sibling"
)


@RAW.define(
    "build_tree_kernel_efficient(Tensor parent_list, Tensor selected_index, Tensor verified_seq_len, "
    "Tensor(a!) tree_mask, Tensor(b!) positions, Tensor(c!) retrive_index, Tensor(d!) retrive_next_token, "
    "Tensor(e!) retrive_next_sibling, int topk, int depth, int draft_token_num) -> ()"
)
@own_names
def build_tree_kernel_efficient(
    parent_list: Tensor,
    selected_index: Tensor,
    verified_seq_len: Tensor,
    tree_mask: Tensor,
    positions: Tensor,
    retrive_index: Tensor,
    retrive_next_token: Tensor,
    retrive_next_sibling: Tensor,
    topk: int,
    depth: int,
    draft_token_num: int,
) -> None:
    require_tensor("parent_list", parent_list)
    require_tensor("selected_index", selected_index)
    check_tensor("selected_index", selected_index, INDICES, ("requests", draft_token_num - 1))
    check_tensor("parent_list", parent_list, None, ("requests", topk * (depth - 1) + 1 if depth > 1 else "blocks"))
    build_tree(
        # For depth 1 SGLang passes an empty fp32 tensor.
        parent_list if parent_list.numel() else parent_list.long(),
        *(selected_index, verified_seq_len, topk),
        mask=tree_mask,
        positions=positions,
        node_index=retrive_index,
        first_child=retrive_next_token,
        next_sibling=retrive_next_sibling,
    )


@own_names
def verify_tree_greedy(
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    retrive_index: Tensor,
    retrive_next_token: Tensor,
    retrive_next_sibling: Tensor,
    target_predict: Tensor,
) -> None:
    verify.verify_tree_greedy(
        *(candidates, retrive_index, retrive_next_token, retrive_next_sibling, target_predict),
        tokens=predicts,
        path=accept_index,
        accepted=accept_token_num,
    )


@own_names
def tree_speculative_sampling_target_only(
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    retrive_index: Tensor,
    retrive_next_token: Tensor,
    retrive_next_sibling: Tensor,
    uniform_samples: Tensor,
    uniform_samples_for_final_sampling: Tensor,
    target_probs: Tensor,
    draft_probs: Tensor,
    threshold_single: float = 1.0,
    threshold_acc: float = 1.0,
    deterministic: bool = True,
) -> None:
    verify.verify_tree_sampling(
        *(candidates, retrive_index, retrive_next_token, retrive_next_sibling),
        *(target_probs, draft_probs, uniform_samples, uniform_samples_for_final_sampling),
        threshold_single=threshold_single,
        threshold_sum=threshold_acc,
        tokens=predicts,
        path=accept_index,
        accepted=accept_token_num,
    )


@own_names
def segment_packbits(x: Tensor, input_indptr: Tensor, output_indptr: Tensor, y: Tensor, batch_size: int) -> None:
    require(batch_size >= 0, "batch_size", "be 0 or more", batch_size)
    for name, starts in ("input_indptr", input_indptr), ("output_indptr", output_indptr):
        require_tensor(name, starts)
        require(starts.numel() > batch_size, name, f"have at least {batch_size + 1} elements", starts.numel())
    pack_bits(x, input_indptr[: batch_size + 1], output_indptr[:batch_size], y)


def _define_with_stream(function: Callable[..., None], parameters: str) -> None:
    """The raw op takes a stream's handle after the wrapper's arguments."""

    @RAW.define(f"{function.__name__}({parameters}, int cuda_stream) -> ()")
    def run(*arguments: Any) -> None:
        device, handle = arguments[0].device, arguments[-1]
        if device.type != "cuda" or handle == torch.cuda.current_stream(device).cuda_stream:
            return function(*arguments[:-1])
        stream = torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
        with torch.cuda.stream(stream):
            function(*arguments[:-1])


_define_with_stream(verify_tree_greedy, f"{_WALK}, Tensor target_predict")
_define_with_stream(
    tree_speculative_sampling_target_only,
    f"{_WALK}, Tensor uniform_samples, Tensor uniform_samples_for_final_sampling, Tensor target_probs, "
    "Tensor(d!) draft_probs, float threshold_single, float threshold_acc, bool deterministic",
)
_define_with_stream(
    segment_packbits, "Tensor x, Tensor input_indptr, Tensor output_indptr, Tensor(a!) y, int batch_size"
)
