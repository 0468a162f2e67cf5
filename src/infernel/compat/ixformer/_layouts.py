"""Native views of ixformer's caches."""

import torch
from torch import Tensor

from infernel.compat import _vllm
from infernel.runtime.checks import require, require_tensor


def hnd(key_cache: Tensor, value_cache: Tensor, fp8: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    return _vllm.hnd("key_cache", key_cache, fp8), _vllm.hnd("value_cache", value_cache, fp8)


def hnd_in_memory(
    key_cache: Tensor, value_cache: Tensor, heads: int, page_size: int, head_size: int
) -> tuple[Tensor, Tensor]:
    """The caches' blocks are HND in memory order, whatever their shapes say. A `page_size` of -1 is inferred."""
    views = []
    for name, cache in ("key_cache", key_cache), ("value_cache", value_cache):
        require_tensor(name, cache)
        require(cache.ndim, name, "have shape [blocks, ...]", "a scalar")
        views.append(_vllm.reinterpret(name, cache, heads, page_size, head_size))
    return hnd(views[0], views[1])


def v4(key_cache: Tensor, value_cache: Tensor) -> tuple[Tensor, Tensor]:
    """SPLIT keys with TRANSPOSED or SPLIT values, or HND for both, as the ranks say."""
    require_tensor("key_cache", key_cache)
    require_tensor("value_cache", value_cache)
    if key_cache.ndim == 4:
        return hnd(key_cache, value_cache)
    key_cache = _vllm.split("key_cache", key_cache)
    if value_cache.ndim == 5:
        return key_cache, _vllm.split("value_cache", value_cache)
    return _vllm.split_and_transposed(key_cache, value_cache, None)
