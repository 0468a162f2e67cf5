"""Paged decode attention. Each call fills `output` and returns it; none needs the maximum length or a host copy."""

import os
from collections.abc import Callable

from torch import Tensor

import infernel
from infernel.attention.limits import UNBOUNDED
from infernel.compat import _vllm
from infernel.compat._names import own_names
from infernel.compat.ixformer import _layouts
from infernel.runtime.checks import FLOATS, check_tensor, require_tensor

__all__ = [
    "ref_vllm_paged_attention",
    "ref_vllm_paged_attention_v4",
    "ref_vllm_paged_attention_v5",
    "vllm_paged_attention",
    "vllm_paged_attention_v4",
    "vllm_paged_attention_v5",
]


@own_names
def vllm_paged_attention_ixinfer(
    output: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    context_lens: Tensor,
    block_size: int,
    max_context_len: int,
    alibi_slopes: Tensor | None = None,
    softcap: float = 0.0,
    causal: bool = True,
    window_left: int = -1,
    window_right: int = -1,
    use_cuda_graph: bool = False,
    use_sqrt_alibi: bool = False,
) -> Tensor:
    """`paged_attention` on HND caches. No key follows the query, so `causal` and `window_right` change nothing."""
    caches = _hnd(query, key_cache, value_cache, num_kv_heads, block_size, need_view=False)
    return _attend(
        output, query, caches, scale, block_tables, context_lens, alibi_slopes, use_sqrt_alibi, softcap, window_left
    )


@own_names
def vllm_paged_attention_ixformer(
    output: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    context_lens: Tensor,
    block_size: int,
    max_context_len: int,
    alibi_slopes: Tensor | None = None,
    softcap: float = 0.0,
    use_sqrt_alibi: bool = False,
    need_view: bool = True,
) -> Tensor:
    """`paged_attention` on HND caches. With `need_view` they may have any shape, and are HND in memory."""
    caches = _hnd(query, key_cache, value_cache, num_kv_heads, block_size, need_view)
    return _attend(output, query, caches, scale, block_tables, context_lens, alibi_slopes, use_sqrt_alibi, softcap)


@own_names
def vllm_paged_attention_v5(
    output: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    context_lens_cpu: Tensor | None,
    context_lens: Tensor,
    block_size: int,
    max_context_len: int,
    alibi_slopes: Tensor | None = None,
    use_sqrt_alibi: bool = False,
    need_view: bool = True,
) -> Tensor:
    """`vllm_paged_attention_ixformer` without a softcap."""
    caches = _hnd(query, key_cache, value_cache, num_kv_heads, block_size, need_view)
    return _attend(output, query, caches, scale, block_tables, context_lens, alibi_slopes, use_sqrt_alibi)


@own_names
def vllm_paged_attention_v4(
    output: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    context_lens_cpu: Tensor | None,
    context_lens: Tensor,
    block_size: int,
    max_context_len: int,
    alibi_slopes: Tensor | None = None,
    use_sqrt_alibi: bool = False,
) -> Tensor:
    """`paged_attention` on SPLIT keys and TRANSPOSED values. Two 5-D caches are SPLIT, and two 4-D ones HND."""
    caches = _layouts.v4(key_cache, value_cache)
    _vllm.check_geometry(caches[1], num_kv_heads, block_size)
    return _attend(output, query, caches, scale, block_tables, context_lens, alibi_slopes, use_sqrt_alibi)


@own_names
def ref_vllm_paged_attention(
    output: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    context_lens: Tensor,
    block_size: int,
    max_context_len: int,
    alibi_slopes: Tensor | None = None,
    softcap: float = 0.0,
    window_left: int = -1,
    window_right: int = -1,
    use_sqrt_alibi: bool = False,
) -> Tensor:
    """`vllm_paged_attention_ixinfer` in PyTorch."""
    caches = _layouts.hnd(key_cache, value_cache)
    _vllm.check_geometry(caches[1], None, block_size)
    with infernel.use_backend("torch"):
        return _attend(
            output, query, caches, scale, block_tables, context_lens, alibi_slopes, use_sqrt_alibi, softcap, window_left
        )


@own_names
def ref_vllm_paged_attention_v5(
    output: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    context_lens_cpu: Tensor | None,
    context_lens: Tensor,
    block_size: int,
    max_context_len: int,
    alibi_slopes: Tensor | None = None,
) -> Tensor:
    """`vllm_paged_attention_v5` in PyTorch, on caches that are shaped HND."""
    caches = _layouts.hnd(key_cache, value_cache)
    _vllm.check_geometry(caches[1], None, block_size)
    with infernel.use_backend("torch"):
        return _attend(output, query, caches, scale, block_tables, context_lens, alibi_slopes, False)


@own_names
def ref_vllm_paged_attention_v4(
    output: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    context_lens_cpu: Tensor | None,
    context_lens: Tensor,
    block_size: int,
    max_context_len: int,
    alibi_slopes: Tensor | None = None,
    use_sqrt_alibi: bool = False,
) -> Tensor:
    """`vllm_paged_attention_v4` in PyTorch."""
    caches = _layouts.v4(key_cache, value_cache)
    with infernel.use_backend("torch"):
        return _attend(output, query, caches, scale, block_tables, context_lens, alibi_slopes, use_sqrt_alibi)


def _hnd(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, num_kv_heads: int, block_size: int, need_view: bool
) -> tuple[Tensor, Tensor]:
    if need_view:
        require_tensor("query", query)
        check_tensor("query", query, FLOATS, ["sequences", "heads", "head_size"])
        caches = _layouts.hnd_in_memory(key_cache, value_cache, num_kv_heads, block_size, query.shape[2])
    else:
        caches = _layouts.hnd(key_cache, value_cache)
    _vllm.check_geometry(caches[1], num_kv_heads, block_size)
    return caches


def _attend(
    output: Tensor,
    query: Tensor,
    caches: tuple[Tensor, Tensor],
    scale: float,
    block_tables: Tensor,
    context_lens: Tensor,
    alibi_slopes: Tensor | None,
    use_sqrt_alibi: bool,
    softcap: float = 0.0,
    window_left: int = -1,
) -> Tensor:
    require_tensor("output", output)
    return infernel.paged_attention(
        *(query, *caches, block_tables, context_lens),
        scale=scale,
        window=window_left + 1 if 0 <= window_left < UNBOUNDED else None,
        softcap=softcap or None,
        alibi_slopes=alibi_slopes,
        sqrt_alibi=use_sqrt_alibi and alibi_slopes is not None,
        out=output,
    )


def _chosen_variant() -> Callable[..., Tensor]:
    variants: dict[str, Callable[..., Tensor]] = {
        "ixinfer": vllm_paged_attention_ixinfer,
        "ixformer": vllm_paged_attention_ixformer,
    }
    name = os.environ.get("IXFORMER_PAGED_ATTENTION_ALGO", "ixinfer")
    if name not in variants:
        raise RuntimeError(f"IXFORMER_PAGED_ATTENTION_ALGO must be ixinfer or ixformer, got {name!r}")
    return variants[name]


vllm_paged_attention = _chosen_variant()
