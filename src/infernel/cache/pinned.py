"""Keeps pinned host memory from being reused while a kernel may still read or write it."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from infernel.runtime.backend import is_dry_run

_recorded: WeakKeyDictionary[torch.UntypedStorage, set[tuple[int, torch.Stream]]] = WeakKeyDictionary()


def record_stream(tensors: list[Tensor], device: torch.device) -> None:
    """`Tensor.record_stream` for pinned tensors and the current stream, which PyTorch does only in a copy of its own.

    Once a block is freed, PyTorch's host allocator waits for all the work that is then queued on each stream that ever
    copied from it. So one element, copied once for each storage and stream, covers every later kernel too.
    A graph's tensors must outlive it anyway.
    """
    if not tensors or torch.compiler.is_compiling() or is_dry_run() or torch.cuda.is_current_stream_capturing():
        return
    stream = torch.cuda.current_stream(device)
    for tensor in tensors:
        storage = tensor.untyped_storage()
        # Resizing a storage gives it another block.
        uses, use = _recorded.setdefault(storage, set()), (storage.data_ptr(), stream)
        if use not in uses and tensor.numel():
            tensor.detach().as_strided((1,), (1,)).to(device, non_blocking=True)
            uses.add(use)
