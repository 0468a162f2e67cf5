"""Keeps PyTorch's settings from the PyTorch implementations.

The default dtype belongs to the whole process, so it cannot be set aside: the implementations name every dtype.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock
from typing import Any, cast

import torch

_MATMULS: dict[str, Any] = {"cpu": cast(Any, torch.backends.mkldnn).matmul, "cuda": torch.backends.cuda.matmul}
_EXACT = ("none", "ieee")
_precision_lock = RLock()
_precision_changes = 0


def are_plain(device_type: str) -> bool:
    """Whether `plain_settings` would change nothing. Entering it takes as long as a few small operations."""
    return (
        torch.is_inference_mode_enabled()
        and not torch._C._is_any_autocast_enabled()
        and not torch._C._is_torch_function_mode_enabled()
        and _is_exact(device_type)
    )


@contextmanager
def plain_settings(device_type: str) -> Iterator[None]:
    """No autograd, autocast or default device, and fp32 GEMMs that round nothing to TF32 or bf16."""
    with torch.inference_mode(), torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
        if _is_exact(device_type):
            yield
        else:
            with _exact_gemms(_MATMULS[device_type]):
                yield


def _is_exact(device_type: str) -> bool:
    """While another thread has made it so, it cannot be relied on."""
    return device_type not in _MATMULS or (_MATMULS[device_type].fp32_precision in _EXACT and not _precision_changes)


@contextmanager
def _exact_gemms(matmul: Any) -> Iterator[None]:
    """This setting too belongs to the process, so calls take turns to change it."""
    global _precision_changes
    with _precision_lock:
        before = matmul.fp32_precision
        _precision_changes += 1
        matmul.fp32_precision = "ieee"
        try:
            yield
        finally:
            matmul.fp32_precision = before
            _precision_changes -= 1
