"""Seeded random tensors for samples and benchmarks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from infernel.cache.layout import cache_view
from infernel.runtime.checks import FP8

# Elements on either side of a tensor, which no op may change. The tensor stays aligned as PyTorch allocates it.
GUARD = 512


class Inputs:
    """Makes tensors on one device. Equal seeds give equal tensors, and on `meta` they take no memory."""

    def __init__(
        self, device: torch.device | str, dtype: torch.dtype, seed: int = 0, *, portable: bool = False
    ) -> None:
        """`portable` draws on the CPU, so that the values are the same on every device."""
        self.device, self.dtype, self.seed = torch.device(device), dtype, seed
        self._source = torch.device("cpu") if portable or self.device.type == "meta" else self.device
        self._generator = torch.Generator(self._source).manual_seed(seed)

    def poisoned(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """All bits set, which is NaN in every float type but fnuz and -1 in the integers, between two guards."""
        dtype = dtype or self.dtype
        size = (math.prod(shape) + 2 * GUARD) * dtype.itemsize
        return torch.full((size,), 0xFF, dtype=torch.uint8, device=self.device).view(dtype)[GUARD:-GUARD].view(shape)

    def normal(self, *shape: int, std: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        tensor = self.poisoned(*shape, dtype=dtype)
        if self.device.type != "meta":
            tensor.copy_(torch.randn(shape, generator=self._generator, device=self._source).mul_(std))
        return tensor

    def tensor(self, values: object, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.as_tensor(values, dtype=dtype).to(self.device)

    def permutation(self, count: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.randperm(count, generator=self._generator, device=self._source).to(self.device, dtype)

    def cache(self, layout: str, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        """A random cache of `(blocks, page_size, heads, head_size)`, stored in `layout` and viewed for the ops."""
        blocks, page_size, heads, size = shape
        dtype = dtype or self.dtype
        chunk = math.gcd(16 // dtype.itemsize, size)
        stored = {
            "NHD": (blocks, page_size, heads, size),
            "HND": (blocks, heads, page_size, size),
            "TRANSPOSED": (blocks, heads, size, page_size),
            "SPLIT": (blocks, heads, size // chunk, page_size, chunk),
        }
        return cache_view(self.normal(*stored[layout], dtype=dtype, std=8 if dtype in FP8 else 1), layout)
