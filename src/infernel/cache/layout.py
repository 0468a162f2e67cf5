"""Cache layouts.

Ops index a 4-D cache as `[block, slot, head, dim]` and a 5-D one as `[block, head, dim / x, slot, x]`, through
its strides. So every layout is a view, and none is ever copied.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from infernel.runtime.checks import FLOATS, FP8, check_choice, check_tensor, require, require_tensor

_AXES = {"NHD": (0, 1, 2, 3), "HND": (0, 2, 1, 3), "TRANSPOSED": (0, 3, 1, 2), "SPLIT": (0, 1, 2, 3, 4)}


def cache_view(cache: Tensor, layout: str) -> Tensor:
    """The view of `cache` that the ops take. It shares the cache's memory, so make it once.

    Args:
        cache: A key or value cache.
        layout: What its dimensions mean: `"NHD"` is `[block, slot, head, dim]`, `"HND"` is
            `[block, head, slot, dim]`, `"TRANSPOSED"` is `[block, head, dim, slot]` and `"SPLIT"` is
            `[block, head, dim / x, slot, x]`. NHD and SPLIT caches need no view.
    """
    require_tensor("cache", cache)
    check_choice("layout", layout, _AXES)
    axes = _AXES[layout]
    require(cache.ndim == len(axes), "cache", f"have {len(axes)} dimensions in {layout} layout", list(cache.shape))
    return cache.permute(axes)


class CacheShape(NamedTuple):
    blocks: int
    page_size: int
    heads: int
    head_size: int


def by_slot(cache: Tensor) -> Tensor:
    """The view `[block, slot, head, dim / x, x]`, where `x` is the head size unless the cache is SPLIT."""
    return cache.unsqueeze(3) if cache.ndim == 4 else cache.permute(0, 3, 1, 2, 4)


def cache_shape(cache: Tensor) -> CacheShape:
    if cache.ndim == 4:
        return CacheShape(*cache.shape)
    blocks, heads, chunks, page_size, chunk = cache.shape
    return CacheShape(blocks, page_size, heads, chunks * chunk)


def is_by_head(scale: Tensor) -> bool:
    """Whether a checked scale is `[kv_heads]`, and not one for the whole cache."""
    return scale.numel() != 1


def check_caches(
    key_cache: Tensor, value_cache: Tensor, key_scale: Tensor | float, value_scale: Tensor | float, dtype: torch.dtype
) -> tuple[CacheShape, CacheShape]:
    """Checks a pair of caches that serve activations of `dtype`. They may differ in head size alone."""
    for name, cache in ("key_cache", key_cache), ("value_cache", value_cache):
        check_tensor(name, cache, (dtype, *FP8))
        expectation = "have shape [blocks, page_size, heads, head_size] or [blocks, heads, head_size / x, page_size, x]"
        require(cache.ndim in (4, 5) and all(cache.shape[1:]), name, expectation, list(cache.shape))
    check_tensor("value_cache", value_cache, key_cache.dtype)
    keys, values = cache_shape(key_cache), cache_shape(value_cache)
    require(
        keys[:3] == values[:3], "value_cache", f"have key_cache's blocks, page size and heads {keys[:3]}", values[:3]
    )
    for name, scale in ("key_scale", key_scale), ("value_scale", value_scale):
        if isinstance(scale, Tensor):
            check_tensor(name, scale, FLOATS)
            expectation = f"be a number, have one element or have shape [{keys.heads}], one for each KV head"
            require(scale.numel() == 1 or scale.shape == (keys.heads,), name, expectation, f"shape {list(scale.shape)}")
    return keys, values
