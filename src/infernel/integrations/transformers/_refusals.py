"""What cannot be honoured raises: Transformers would carry on with a wrong answer."""

import torch
from torch import Tensor


def unsupported(what: str, setting: str = "attn_implementation") -> NotImplementedError:
    return NotImplementedError(f'infernel cannot honour {what}; use {setting}="eager" for this')


def refuse_gradients(*tensors: Tensor | None) -> None:
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        raise NotImplementedError("infernel computes no gradients; call the model under torch.no_grad()")


def is_recording(device: torch.device) -> bool:
    """Whether a graph is being traced or captured, so that no tensor's value can be read."""
    return torch.compiler.is_compiling() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def refuse_unless(condition: Tensor, what: str, may_wait: bool) -> None:
    """If the host may not wait for the answer, the device asserts it."""
    if not may_wait:
        torch._assert_async(condition, f"infernel cannot honour {what}")
    elif not condition:
        raise unsupported(what)
