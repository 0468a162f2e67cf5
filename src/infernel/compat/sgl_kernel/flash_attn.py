"""`sgl_kernel.flash_attn`: FlashAttention 3's two calls, on `paged_attention` and `mla_attention`."""

from collections.abc import Sized
from typing import Any

import torch
from torch import Tensor

from infernel import apply_rope, paged_attention, write_cache
from infernel.attention.limits import UNBOUNDED
from infernel.attention.mla.op import mla_attention
from infernel.runtime.checks import FLOATS, FP8, INDICES, check_tensor, require, require_tensor

__all__ = ["flash_attn_varlen_func", "flash_attn_with_kvcache", "is_fa3_supported"]

_Result = Tensor | tuple[Tensor, Tensor, None, None]


def is_fa3_supported(device: torch.device | str | int | None = None) -> bool:
    """These calls run on every device."""
    return True


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> _Result:
    """Attention over packed keys. The longest lengths and the hints about speed are not needed."""
    for name, tensor in ("q", q), ("k", k), ("v", v):
        _check(name, tensor, FLOATS + FP8, ["tokens", "heads", "head_size"])
    _check("cu_seqlens_q", cu_seqlens_q, INDICES, ["batch + 1"])
    _check("cu_seqlens_k", cu_seqlens_k, INDICES, [len(cu_seqlens_q)])
    for name, used in ("seqused_q", seqused_q), ("seqused_k", seqused_k):
        check_tensor(name, used, INDICES, [len(cu_seqlens_q) - 1])
    if qv is not None:
        raise NotImplementedError("qv needs a paged cache: call flash_attn_with_kvcache")
    options = _options(q, softmax_scale, causal, window_size, softcap, q_descale, k_descale, v_descale)
    lengths, key_starts = cu_seqlens_k.diff() if seqused_k is None else seqused_k, cu_seqlens_k[:-1]
    if seqused_q is not None:
        # The rows that a sequence leaves unused become a sequence with no keys.
        cu_seqlens_q = torch.cat([_interleave(cu_seqlens_q[:-1], cu_seqlens_q[:-1] + seqused_q), cu_seqlens_q[-1:]])
        lengths, key_starts = _interleave(lengths, torch.zeros_like(lengths)), _interleave(key_starts, key_starts)
        options |= {name: _interleave(scale, scale) for name, scale in options.items() if isinstance(scale, Tensor)}
    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if return_softmax_lse else None
    out = paged_attention(
        _widened(q), k[:, None], v[:, None], None, lengths, cu_seqlens_q, key_starts=key_starts, lse=lse, **options
    )
    return out if lse is None else (out, lse.T, None, None)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> _Result:
    """Attention over a paged or a batched cache, after appending `k` and `v` if they are given. With `qv` it is MLA."""
    query, query_starts = _packed("q", q, cu_seqlens_q)
    for name, cache in ("k_cache", k_cache), ("v_cache", v_cache):
        _check(name, cache, FLOATS + FP8, ["pages", "page_size", "kv_heads", "head_size"])
    batch = len(query) if query_starts is None else len(query_starts) - 1
    table, lengths = _table_and_lengths(k_cache, batch, page_table, cache_batch_idx, cache_seqlens)
    check_tensor("cache_leftpad", cache_leftpad, INDICES, [batch])
    options = _options(q, softmax_scale, causal, window_size, softcap, q_descale, k_descale, v_descale)
    if qv is not None:
        options = _mla_options(options, q, qv, k_cache, cache_leftpad)
    require((k is None) == (v is None), "v", "come with k", "only one of them")
    require((rotary_cos is None) == (rotary_sin is None), "rotary_sin", "come with rotary_cos", "only one of them")
    require(rotary_cos is None or k is not None, "rotary_cos", "be None without k", "a tensor")
    query = _widened(query)
    if k is not None and v is not None:
        (key, new_starts), (value, _) = _packed("k", k, cu_seqlens_k_new), _packed("v", v, cu_seqlens_k_new)
        added = lengths.new_ones(len(key)) if new_starts is None else new_starts.diff()
        require(len(added) == batch, "k", f"have q's {batch} sequences", len(added))
        sequence, offset = _owners(key, new_starts)
        if rotary_cos is not None and rotary_sin is not None:
            first = lengths if rotary_seqlens is None else rotary_seqlens
            key = _rotated(key, rotary_cos, rotary_sin, first[sequence] + offset, rotary_interleaved)
            owner, step = _owners(query, query_starts)
            is_ordered = causal or any(0 <= side < UNBOUNDED for side in window_size)
            query = _rotated(query, rotary_cos, rotary_sin, first[owner] + step * is_ordered, rotary_interleaved)
        slots = _slots(k_cache, table, sequence, lengths[sequence] + offset, offset < added[sequence])
        write_cache(_widened(key), _widened(value), k_cache, v_cache, slots)
        lengths = lengths + added
    lse = q.new_empty(query.shape[:2], dtype=torch.float32) if return_softmax_lse else None
    if qv is None:
        lengths = lengths if cache_leftpad is None else lengths - cache_leftpad
        out = paged_attention(
            query, k_cache, v_cache, table, lengths, query_starts, key_starts=cache_leftpad, lse=lse, **options
        )
    else:
        out = mla_attention(
            qv.flatten(0, -3), query, v_cache[:, :, 0], table, lengths, query_starts, lse=lse, **options
        )
    out = out.view(*q.shape[:-1], out.shape[-1])
    return out if lse is None else (out, lse.view(q.shape[:-1]).mT, None, None)


def _check(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], shape: list[int | str]) -> None:
    require_tensor(name, tensor)
    check_tensor(name, tensor, dtypes, shape)


def _widened(tensor: Tensor) -> Tensor:
    """bf16 holds every fp8 value, and is the dtype of the result for them."""
    return tensor.bfloat16() if tensor.dtype in FP8 else tensor


def _interleave(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first, second], 1).flatten(0, 1)


def _options(
    q: Tensor,
    scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
) -> dict[str, Any]:
    """The keywords of `paged_attention`."""
    for name, descale in ("q_descale", q_descale), ("k_descale", k_descale), ("v_descale", v_descale):
        check_tensor(name, descale, torch.float32, ["batch", "kv_heads"])
        require(descale is None or q.dtype in FP8, name, "be None unless q is fp8", f"one, with q in {q.dtype}")
    if q_descale is not None:
        k_descale = q_descale if k_descale is None else q_descale * k_descale
    require(isinstance(window_size, Sized) and len(window_size) == 2, "window_size", "be (left, right)", window_size)
    left, right = window_size
    return {
        "scale": scale,
        "window": left + 1 if 0 <= left < UNBOUNDED else None,
        "lookahead": 0 if causal else right if 0 <= right < UNBOUNDED else None,
        "softcap": softcap or None,
        "key_scale": 1.0 if k_descale is None else k_descale,
        "value_scale": 1.0 if v_descale is None else v_descale,
    }


def _mla_options(
    options: dict[str, Any], q: Tensor, qv: Tensor, k_cache: Tensor, leftpad: Tensor | None
) -> dict[str, Any]:
    """The keywords of `mla_attention`."""
    _check("qv", qv, (q.dtype,), [*q.shape[:-1], "value_size"])
    for feature, is_used in (
        ("window_size", options["window"] or options["lookahead"]),
        ("cache_leftpad", leftpad is not None),
        ("fp8", q.dtype in FP8),
        ("more than one KV head", k_cache.shape[2] != 1),
    ):
        if is_used:
            raise NotImplementedError(f"qv does not work with {feature}")
    return {
        "scale": (q.shape[-1] + qv.shape[-1]) ** -0.5 if options["scale"] is None else options["scale"],
        "causal": options["lookahead"] == 0,
        "softcap": options["softcap"],
        "rope_cache": k_cache[:, :, 0],
    }


def _packed(name: str, tensor: Tensor, starts: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """`[tokens, heads, head_size]`, and where each sequence starts unless each has one token."""
    _check(name, tensor, FLOATS + FP8, [*(["batch"] if starts is None else []), "tokens", "heads", "head_size"])
    if starts is None and tensor.shape[1] != 1:
        starts = torch.arange(len(tensor) + 1, dtype=torch.int32, device=tensor.device) * tensor.shape[1]
    return tensor.flatten(0, -3), starts


def _table_and_lengths(
    cache: Tensor, batch: int, page_table: Tensor | None, rows: Tensor | None, lengths: Tensor | int | None
) -> tuple[Tensor, Tensor]:
    """A batched cache has one page for each sequence."""
    check_tensor("cache_batch_idx", rows, INDICES, [batch])
    if page_table is not None:
        table = page_table if rows is None else page_table[rows]
    elif rows is not None:
        table = rows[:, None]
    else:
        require(len(cache) >= batch, "k_cache", f"have a row for each of {batch} sequences", len(cache))
        table = torch.arange(batch, dtype=torch.int32, device=cache.device)[:, None]
    _check("page_table", table, INDICES, [batch, "max_pages"])
    if not isinstance(lengths, Tensor):
        lengths = table.new_full((batch,), table.shape[1] * cache.shape[1] if lengths is None else lengths)
    check_tensor("cache_seqlens", lengths, INDICES, [batch])
    return table, lengths


def _owners(tokens: Tensor, starts: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's sequence, and its offset among that sequence's tokens. Padding goes to the last sequence."""
    row = torch.arange(len(tokens), device=tokens.device)
    if starts is None:
        return row, torch.zeros_like(row)
    sequence = torch.searchsorted(starts[1:-1].long(), row, right=True)
    return sequence, row - starts[sequence]


def _slots(cache: Tensor, table: Tensor, sequence: Tensor, position: Tensor, wanted: Tensor) -> Tensor:
    """-1 for a token that is not wanted or does not fit."""
    page, offset = position // cache.shape[1], position % cache.shape[1]
    blocks = table[sequence, page.clamp(0, table.shape[1] - 1)].long()
    return torch.where(wanted & (page < table.shape[1]), blocks * cache.shape[1] + offset, -1)


def _rotated(tokens: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    rotated = _widened(tokens).clone()
    apply_rope(rotated, None, (cos, sin), positions.clamp(0, len(cos) - 1), interleaved=interleaved)
    return rotated
