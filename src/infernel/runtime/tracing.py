"""Tells whether something records the ops that are called."""

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch

_is_jit_tracing = torch._C._is_tracing


def is_traced() -> bool:
    """By `torch.compile`, `torch.export`, `make_fx`, `torch.jit.trace` or a dispatch mode.

    They see only what goes through PyTorch's dispatcher, which an eager call skips.
    """
    return is_dynamo_compiling() or _python_dispatch._is_in_torch_dispatch_mode or _is_jit_tracing()
