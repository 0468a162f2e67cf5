"""Paged attention, for decode, prefill and any mix of the two."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.attention.paged.call import BlockSparsity, PagedCall, listed_sparsity
from infernel.attention.paged.reference import attend
from infernel.attention.schedule import AttentionSchedule, run_scheduled
from infernel.cache.layout import cache_shape
from infernel.runtime.allocate import new_empty
from infernel.runtime.checks import FP8, require_tensor
from infernel.runtime.mode import current_mode
from infernel.runtime.op import define_op


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor | None,
    seq_lens: Tensor,
    query_starts: Tensor | None = None,
    *,
    key_starts: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    lookahead: int | None = 0,
    tree_mask: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sqrt_alibi: bool = False,
    sinks: Tensor | None = None,
    sparsity: BlockSparsity | None = None,
    key_scale: Tensor | float = 1.0,
    value_scale: Tensor | float = 1.0,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    schedule: AttentionSchedule | None = None,
) -> Tensor:
    """Attention of each sequence's last tokens over its cached keys, which include those tokens.

    For the query at position `i` and a key at `j <= i + lookahead`:

        z[j] = scale * dot(query, key[j])
        z[j] = softcap * tanh(z[j] / softcap)
        z[j] = z[j] - alibi_slopes[head] * abs(i - j)
        out = sum(exp(z[j]) * value[j]) / (sum(exp(z[j])) + exp(sinks[head]))

    Sums are fp32; the weights are rounded to 16 bits before they meet 16-bit or fp8 values. Logits must stay under 1e8
    in size, past which fp32 cannot tell them apart. A query that sees no key gets zeros. Table entries and slots that
    no query of a sequence can see are never read. Long sequences are split over the GPU by their actual lengths, so a
    captured graph stays balanced as they change.

    Args:
        query: `[tokens, heads, head_size]`, fp16, bf16 or fp32, with a head size of up to 512. Each KV head
            serves `heads / kv_heads` neighbouring query heads. With fp8 caches it may be in their dtype, and its own
            scale then belongs in `scale`. Hopper's fp8 tensor cores keep about 14 bits of such a dot
            product, so `lse` is then good to 12.
        key_cache: See `cache_view`. In the query's dtype, or fp8.
        value_cache: Likewise, and it may have its own head size.
        block_table: `[sequences, max_blocks]`, int32 or int64: each sequence's blocks, in order. `None` gives
            every sequence all of the cache's blocks, in their own order.
        seq_lens: `[sequences]`, int32 or int64: the number of keys, the new tokens' included.
        query_starts: `[sequences + 1]`, int32 or int64, ascending: sequence `s` owns the query rows from
            `query_starts[s]` up to `query_starts[s + 1]`. Rows that none owns are not written. Without it, each
            sequence has one row.
        key_starts: `[sequences]`, int32 or int64: how many slots of a sequence's blocks come before its first key.
            Packed `[total, kv_heads, head_size]` keys are the cache `keys[:, None]`, with these and no table.
        scale: `head_size ** -0.5` by default.
        window: A query sees only this many keys up to its own, that one included. `sys.maxsize` is no window.
        lookahead: It also sees this many keys after its own: 0 is causal, and `None` is all of them.
        tree_mask: bool `[tokens, max_queries]`, for a tree of draft tokens. The query in row `t` sees the `i`-th of
            its sequence's new tokens only if `tree_mask[t, i]`. Not with a window, ALiBi or sparsity.
        softcap: Caps the logits, as above. `math.inf` is no cap.
        alibi_slopes: `[heads]`.
        sqrt_alibi: Use the square root of the distance.
        sinks: `[heads]`: one more logit for each head, which has no value.
        sparsity: Skips blocks of keys. Only for plain decode: no starts, window or lookahead.
        key_scale: For fp8 caches only: a number, or a tensor that the kernel reads, which has one element or is
            `[kv_heads]` or `[sequences, kv_heads]`.
        value_scale: Likewise.
        out: `[tokens, heads, value head size]` in the query's dtype, or fp16 or bf16 for an fp8 query. Allocated if
            absent, and then bf16 for one.
        lse: fp32 `[tokens, heads]`. If given, it receives the natural log of the denominator above, which is
            `-inf` for a query with no key and no sink.
        schedule: One that this step's layers share. It changes no result.
    """
    if out is None:
        require_tensor("query", query)
        require_tensor("value_cache", value_cache)
        head_size = cache_shape(value_cache).head_size if value_cache.ndim in (4, 5) else 0
        out = new_empty(query, (*query.shape[:-1], head_size), torch.bfloat16 if query.dtype in FP8 else query.dtype)
    arguments = (
        query, key_cache, value_cache, block_table, seq_lens, query_starts, scale, window, softcap, alibi_slopes,
        sqrt_alibi, sinks, listed_sparsity(sparsity), key_scale, value_scale, out, lse, key_starts, lookahead,
        tree_mask,
    )  # fmt: skip
    if schedule is None:
        _run(*arguments, None, False)
    else:
        may_list = query_starts is not None or current_mode().batch_invariant
        run_scheduled(schedule, _run, arguments, (seq_lens, query_starts, key_starts), may_list)
    return out


@dataclass
class PagedAttention(PagedCall):
    variants = ("infernel.attention.paged.hopper_kernel:HOPPER", "infernel.attention.paged.portable_kernel:PORTABLE")

    def reference(self, precision: torch.dtype) -> None:
        attend(self, precision)


_run = define_op("paged_attention", PagedAttention)
