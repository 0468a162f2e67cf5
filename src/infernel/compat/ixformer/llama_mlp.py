"""Llama's MLP as one object."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import infernel
from infernel.runtime.checks import FLOATS, check_tensor, require, require_tensor

__all__ = ["vllm_llama_mlp"]


class vllm_llama_mlp:
    """PyTorch's GEMMs on either side of `gated_activation`. It keeps the weights, and no copy of them.

    Args:
        gate_up_proj_weight: `[2 * width, hidden_size]`, the gate's rows first. `width` is this rank's share.
        down_proj_weight: `[hidden_size, width]`.
        hidden_size: The width of the input and of the result.
        intermediate_size: `width`, or `width * tp`.
        tp: The number of tensor-parallel ranks.
    """

    def __init__(
        self, gate_up_proj_weight: Tensor, down_proj_weight: Tensor, hidden_size: int, intermediate_size: int, tp: int
    ) -> None:
        require_tensor("gate_up_proj_weight", gate_up_proj_weight)
        require_tensor("down_proj_weight", down_proj_weight)
        check_tensor("down_proj_weight", down_proj_weight, FLOATS, [hidden_size, "width"])
        width = down_proj_weight.shape[1]
        check_tensor("gate_up_proj_weight", gate_up_proj_weight, down_proj_weight.dtype, [2 * width, hidden_size])
        require(tp > 0, "tp", "be positive", tp)
        expectation = f"be the weights' {width}, or tp times that"
        require(intermediate_size in (width, width * tp), "intermediate_size", expectation, intermediate_size)
        self.gate_up_proj_weight, self.down_proj_weight = gate_up_proj_weight, down_proj_weight

    def __call__(self, x: Tensor, group: Any = None) -> Tensor:
        """Overwrites `x` with the result, and returns it."""
        self.forward(x, x, group)
        return x

    @torch.no_grad()
    def forward(self, input: Tensor, output: Tensor, group: Any = None) -> None:
        """With a process `group` the result is summed over it. Without one it is this rank's part of that sum."""
        down = self.down_proj_weight
        for name, tensor in ("input", input), ("output", output):
            require_tensor(name, tensor)
            check_tensor(name, tensor, down.dtype, [*input.shape[:-1], len(down)])
            require(tensor.device == down.device, name, f"be on {down.device} with the weights", tensor.device)
        with torch.autocast(down.device.type, enabled=False):
            activated = infernel.gated_activation(F.linear(input, self.gate_up_proj_weight))
            result = torch.matmul(activated, down.T, out=output if output.is_contiguous() else None)
        if group is not None:
            torch.distributed.all_reduce(result, group=group)
        if result is not output:
            output.copy_(result)
