"""Other libraries' attention, called on the arguments of `paged_attention`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from infernel.attention.partitioned import PARTITION_SIZE
from infernel.runtime.plan import ceil_div
from infernel.testing import peers


def flash_attention_3(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    out: Tensor,
    query_starts: Tensor | None = None,
    **options: Any,
) -> Callable[[], Any]:
    if query_starts is None:
        query_starts = torch.arange(len(query) + 1, dtype=torch.int32, device=query.device)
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


def flashinfer(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor, seq_lens: Tensor, out: Tensor
) -> Callable[[], Any]:
    """Its plan, which needs the lengths on the host, is made here and not timed."""
    _, page_size, kv_heads, size = key_cache.shape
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
) -> Callable[[], Any]:
    _blocks, page_size, kv_heads, size = value_cache.shape
    longest, one = int(seq_lens.max()), torch.ones((), device=query.device)
    shape = *query.shape[:2], ceil_div(longest, PARTITION_SIZE)
    workspaces = one.new_empty(shape), one.new_empty(shape), query.new_empty(*shape, size)
    return partial(
        peers.vllm()._C.paged_attention_v2,
        *(out, *workspaces, query, key_cache, value_cache.permute(0, 2, 3, 1), kv_heads, size**-0.5, block_table),
        *(seq_lens, page_size, longest, None, "auto", one, one, 0, 0, 0, 64, 0),
    )


def cudnn(query: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor, **_: Tensor) -> Callable[[], Any]:
    """Whole prompts of one length, gathered into dense tensors beforehand."""
    keys, values = (cache[block_table].flatten(1, 2).transpose(1, 2) for cache in (key_cache, value_cache))
    queries = query.unflatten(0, (len(block_table), -1)).transpose(1, 2)

    def run() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)

    return run
