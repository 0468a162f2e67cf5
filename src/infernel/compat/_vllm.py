"""vLLM's conventions, which several of the replaced libraries share."""

from typing import Any

import torch
from torch import Tensor

from infernel import cache_view
from infernel.cache.layout import cache_shape
from infernel.runtime.checks import FLOATS, check_tensor, require, require_tensor

FP8_FORMATS = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def fp8_dtype(name: str, text: str) -> torch.dtype | None:
    """The format that a cache-type string names, or None for `"auto"`."""
    if text != "auto" and text not in FP8_FORMATS:
        raise RuntimeError(f"{name} must be one of auto, {', '.join(FP8_FORMATS)}, got {text!r}")
    return FP8_FORMATS.get(text)


def typed(name: str, cache: Tensor, fp8: torch.dtype | None) -> Tensor:
    """The cache with the dtype that it holds: callers keep fp8 in uint8 tensors."""
    require_tensor(name, cache)
    # On gfx942 vLLM's strings for e4m3 mean fnuz.
    if fp8 == torch.float8_e4m3fn and cache.dtype == torch.float8_e4m3fnuz:
        return cache
    check_tensor(name, cache, FLOATS if fp8 is None else (torch.uint8, fp8))
    return cache if fp8 is None else cache.view(fp8)


def scales(fp8: torch.dtype | None, k_scale: Tensor | float, v_scale: Tensor | float) -> dict[str, Any]:
    """The native keywords. Without fp8 the scales are ignored, whatever they are."""
    return {} if fp8 is None else {"key_scale": scalar(k_scale), "value_scale": scalar(v_scale)}


def scalar(scale: Tensor | float) -> Tensor | float:
    """A scale on the host is a number; one on the GPU is left for the kernel to read."""
    on_host = isinstance(scale, Tensor) and scale.is_cpu and scale.numel() == 1
    return float(scale) if on_host and not torch.compiler.is_compiling() else scale


def split_and_transposed(key_cache: Tensor, value_cache: Tensor, fp8: torch.dtype | None) -> tuple[Tensor, Tensor]:
    """Native views of vLLM's paged-attention caches. A 4-D key cache is SPLIT in memory all the same."""
    key_cache, value_cache = typed("key_cache", key_cache, fp8), typed("value_cache", value_cache, fp8)
    check_tensor("value_cache", value_cache, None, ["blocks", "kv_heads", "head_size", "block_size"])
    if key_cache.ndim == 4:
        _, heads, head_size, page_size = value_cache.shape
        chunk = 16 // key_cache.itemsize
        shape = heads, head_size // chunk, page_size, chunk
        key_cache = reinterpret("key_cache", key_cache, *shape)
    return key_cache, cache_view(value_cache, "TRANSPOSED")


def reinterpret(name: str, cache: Tensor, *block_shape: int) -> Tensor:
    """The same memory, with each block read in order as `block_shape`."""
    try:
        return cache.view(cache.shape[0], *block_shape)
    except RuntimeError:
        got = f"shape {list(cache.shape)} and strides {cache.stride()}"
        raise ValueError(f"{name} must have dense blocks of {list(block_shape)} elements, got {got}") from None


def check_geometry(value_cache: Tensor, num_kv_heads: int | None, block_size: int) -> None:
    """Holds the redundant integer arguments to a native view of the cache."""
    _, page_size, heads, _ = cache_shape(value_cache)
    require(num_kv_heads is None or num_kv_heads == heads, "num_kv_heads", f"be the cache's {heads}", num_kv_heads)
    require(block_size == page_size, "block_size", f"be the cache's {page_size}", block_size)


def id_columns(name: str, mapping: Tensor) -> tuple[Tensor, ...]:
    require_tensor(name, mapping)
    # Engines make an empty mapping from an empty list, which has one dimension and a float dtype.
    pairs = mapping if mapping.numel() else mapping.new_empty((0, 2), dtype=torch.int64)
    check_tensor(name, pairs, (torch.int32, torch.int64), ["pairs", 2])
    return pairs.unbind(1)


def as_heads(name: str, x: Tensor, head_size: int, token_dims: int = 1) -> Tensor:
    """The view `[tokens, heads, head_size]` of a tensor whose heads may be flat, after `token_dims` dimensions."""
    require_tensor(name, x)
    require(head_size > 0, "head_size", "be positive", head_size)
    if x.ndim == token_dims + 1 and x.shape[-1] % head_size == 0:
        x = x.view(*x.shape[:-1], x.shape[-1] // head_size, head_size)
    check_tensor(name, x, None, [*["tokens"] * token_dims, "heads", head_size])
    if token_dims == 1:
        return x
    try:
        return x.view(x.shape[:token_dims].numel(), *x.shape[-2:])
    except RuntimeError:
        raise ValueError(f"{name} must have its tokens evenly spaced, got strides {x.stride()}") from None


def hnd(name: str, cache: Tensor, fp8: torch.dtype | None = None) -> Tensor:
    """The native view of an HND cache."""
    cache = typed(name, cache, fp8)
    check_tensor(name, cache, None, ["blocks", "kv_heads", "block_size", "head_size"])
    return cache_view(cache, "HND")


def split(name: str, cache: Tensor, fp8: torch.dtype | None = None) -> Tensor:
    cache = typed(name, cache, fp8)
    check_tensor(name, cache, None, ["blocks", "kv_heads", "head_size / x", "block_size", "x"])
    return cache
