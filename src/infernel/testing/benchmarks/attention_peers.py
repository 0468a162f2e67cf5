"""Other libraries' attention, called on the arguments of `paged_attention`."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from infernel.cache.layout import by_slot
from infernel.compat._ops.partitioned import PARTITION_SIZE
from infernel.runtime.checks import FP8
from infernel.runtime.plan import ceil_div, next_power_of_2
from infernel.testing import peers
from infernel.testing.timing import Work


def flash_attention_3(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    out: Tensor | None,
    query_starts: Tensor | None = None,
    **options: Any,
) -> Work:
    """`options` are FA3's own."""
    if query_starts is None:
        query_starts = _one_query_each(query)
    return partial(
        peers.flash_attention_3().flash_attn_varlen_func,
        *(query, key_cache, value_cache, int(query_starts.diff().max()), query_starts, int(seq_lens.max())),
        seqused_k=seq_lens,
        block_table=block_table,
        causal=True,
        out=out,
        fa_version=3,
        **options,
    )


def vllm_triton(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    out: Tensor,
    query_starts: Tensor | None = None,
) -> Work:
    """With the scratch and the threshold that its back end passes, so that it splits the keys of a small decode."""
    backend = peers.vllm_attention("backends.triton_attn")
    starts = _one_query_each(query) if query_starts is None else query_starts
    (_, heads, size), splits = query.shape, backend.NUM_PAR_SOFTMAX_SEGMENTS
    most_split = backend.MIN_LAUNCH_GRID_SIZE_2D // key_cache.shape[2]
    scratch = partial(query.new_empty, dtype=torch.float32)
    attend = partial(
        peers.vllm_attention("ops.triton_unified_attention").unified_attention,
        *(query, key_cache, value_cache, out, starts, int(starts.diff().max()), seq_lens, int(seq_lens.max())),
        softmax_scale=size**-0.5,
        causal=True,
        window_size=(-1, -1),
        block_table=block_table,
        softcap=0.0,
        **dict.fromkeys(("q_descale", "k_descale", "v_descale")),
        seq_threshold_3D=most_split,
        num_par_softmax_segments=splits,
        softmax_segm_output=scratch(most_split, heads, splits, next_power_of_2(size)),
        softmax_segm_max=scratch(most_split, heads, splits),
        softmax_segm_expsum=scratch(most_split, heads, splits),
    )
    return peers.chain(attend)


def _one_query_each(query: Tensor) -> Tensor:
    return torch.arange(len(query) + 1, dtype=torch.int32, device=query.device)


def paged_fa3(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    out: Tensor,
    query_starts: Tensor | None = None,
    window: int | None = None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    key_scale: Tensor | float = 1.0,
    value_scale: Tensor | float = 1.0,
    *,
    scheduled: bool = False,
    **_: Tensor,
) -> Work:
    """Not timed: copying a cache that it cannot read to NHD, the cast of the query for fp8, and being `scheduled`."""
    key_cache, value_cache = (
        cache if cache.ndim == 4 and cache.stride(3) == 1 else by_slot(cache).flatten(3).contiguous()
        for cache in (key_cache, value_cache)
    )
    _blocks, page_size, kv_heads, size = key_cache.shape
    starts = _one_query_each(query) if query_starts is None else query_starts
    window_size = (window - 1, 0) if window else (-1, -1)
    options: dict[str, Any] = {"window_size": window_size, "softcap": softcap, "s_aux": sinks}
    if key_cache.dtype in FP8:
        query, ones = query.to(key_cache.dtype), torch.ones(len(seq_lens), kv_heads, device=query.device)
        options |= {"q_descale": ones, "k_descale": ones * key_scale, "v_descale": ones * value_scale}
    if scheduled:
        # vLLM does this once for all the layers of a step.
        options["scheduler_metadata"] = peers.flash_attention_3().get_scheduler_metadata(
            *(len(seq_lens), int(starts.diff().max()), int(seq_lens.max()), query.shape[1], kv_heads, size, seq_lens),
            qkv_dtype=query.dtype,
            cu_seqlens_q=starts,
            page_size=page_size,
            causal=True,
            window_size=window_size,
            has_softcap=softcap > 0,
        )
    return flash_attention_3(query, key_cache, value_cache, block_table.int(), seq_lens, out, starts, **options)


def packed_fa3(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    query_starts: Tensor,
    lookahead: int | None,
    out: Tensor,
    **_: Any,
) -> Work:
    """Whole sequences, with no cache."""
    longest = int(query_starts.diff().max())
    operands = query, key_cache[:, 0], value_cache[:, 0], longest, query_starts, longest, query_starts
    attend = peers.flash_attention_3().flash_attn_varlen_func
    return partial(attend, *operands, causal=lookahead == 0, out=out, fa_version=3)


def flashinfer(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor, seq_lens: Tensor, out: Tensor, **_: Any
) -> Work:
    """Plain decode. Its plan, which needs the lengths on the host, is made here and not timed."""
    _blocks, page_size, kv_heads, size = key_cache.shape
    workspace = torch.zeros(2**27, dtype=torch.uint8, device=query.device)
    wrapper = peers.flashinfer().BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True, backend="fa2")
    used = torch.arange(block_table.shape[1], device=query.device) * page_size < seq_lens[:, None]
    starts, in_last_page = F.pad(used.sum(1).cumsum(0), (1, 0)).int(), (seq_lens - 1) % page_size + 1
    shape = query.shape[1], kv_heads, size, page_size
    wrapper.plan(starts, block_table[used], in_last_page, *shape, q_data_type=query.dtype, kv_data_type=key_cache.dtype)
    return partial(wrapper.run, query, (key_cache, value_cache), out=out)


def vllm_v2(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    out: Tensor,
    **_: Tensor,
) -> Work:
    _blocks, page_size, kv_heads, size = value_cache.shape
    longest, one = int(seq_lens.max()), torch.ones((), device=query.device)
    shape = *query.shape[:2], ceil_div(longest, PARTITION_SIZE)
    workspaces = one.new_empty(shape), one.new_empty(shape), query.new_empty(*shape, size)
    return partial(
        peers.vllm()._C.paged_attention_v2,
        *(out, *workspaces, query, key_cache, value_cache.permute(0, 2, 3, 1), kv_heads, size**-0.5, block_table),
        *(seq_lens, page_size, longest, None, "auto", one, one, 0, 0, 0, 64, 0),
    )


def cudnn(query: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor, **_: Tensor) -> Work:
    """Whole prompts of one length, gathered into dense tensors beforehand."""
    keys, values = (cache[block_table].flatten(1, 2).transpose(1, 2) for cache in (key_cache, value_cache))
    queries = query.unflatten(0, (len(block_table), -1)).transpose(1, 2)

    def run() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2)

    return run
