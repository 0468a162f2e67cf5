"""Paged attention, for decode, prefill and any mix of the two."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from infernel.cache.layout import cache_shape, check_caches
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, INDICES, check_tensor, require, require_tensor
from infernel.runtime.gpu import Gpu
from infernel.runtime.op import define_op
from infernel.runtime.plan import Plan

MAX_HEAD_SIZE = 256


class BlockSparsity(NamedTuple):
    """Phi-3-small's pattern: a head sees the latest blocks of keys, and every `stride`-th earlier one.

    Block `b` of `block_size` keys is visible if it is among the last `local_blocks`, or if
    `(b + 1 + (rank * heads + head) * abs(head_step)) % stride == 0`. Heads are query heads when `head_step` is
    positive, and KV heads when it is negative. `rank` is the tensor-parallel rank.
    """

    block_size: int
    local_blocks: int
    stride: int
    head_step: int = 0
    rank: int = 0


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_starts: Tensor | None = None,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sqrt_alibi: bool = False,
    sinks: Tensor | None = None,
    sparsity: BlockSparsity | None = None,
    key_scale: Tensor | float = 1.0,
    value_scale: Tensor | float = 1.0,
    out: Tensor | None = None,
    lse: Tensor | None = None,
) -> Tensor:
    """Causal attention of each sequence's last tokens over its cached keys, which include those tokens.

    For the query at position `i` and a key at `j <= i`:

        z[j] = scale * dot(query, key[j])
        z[j] = softcap * tanh(z[j] / softcap)
        z[j] = z[j] - alibi_slopes[head] * (i - j)
        out = sum(exp(z[j]) * value[j]) / (sum(exp(z[j])) + exp(sinks[head]))

    Sums are fp32; the weights are rounded to 16 bits before they meet 16-bit or fp8 values. A query that sees no
    key gets zeros. Table entries and slots that no query of a sequence can see are never read. Long sequences are
    split over the GPU by their actual lengths, so a captured graph stays balanced as they change.

    Args:
        query: `[tokens, heads, head_size]`, fp16, bf16 or fp32, with a head size of up to 256. Each KV head
            serves `heads / kv_heads` neighbouring query heads.
        key_cache: See `cache_view`. In the query's dtype, or fp8.
        value_cache: Likewise, and it may have its own head size.
        block_table: `[sequences, max_blocks]`, int32 or int64: each sequence's blocks, in order.
        seq_lens: `[sequences]`, int32 or int64: the number of keys, the new tokens' included.
        query_starts: `[sequences + 1]`, int32 or int64, ascending: sequence `s` owns the query rows from
            `query_starts[s]` up to `query_starts[s + 1]`. Rows that none owns are not written. Without it, each
            sequence has one row.
        scale: `head_size ** -0.5` by default.
        window: A query sees only this many keys, its own included.
        softcap: Caps the logits, as above.
        alibi_slopes: `[heads]`.
        sqrt_alibi: Use the square root of the distance `i - j`.
        sinks: `[heads]`: one more logit for each head, which has no value.
        sparsity: Skips blocks of keys. Not with `query_starts` or `window`.
        key_scale: For fp8 caches only: a number, or a one-element tensor that the kernel reads.
        value_scale: Likewise.
        out: `[tokens, heads, value head size]` in the query's dtype. Allocated if absent.
        lse: fp32 `[tokens, heads]`. If given, it receives the natural log of the denominator above, which is
            `-inf` for a query with no key and no sink.
    """
    if out is None:
        require_tensor("query", query)
        require_tensor("value_cache", value_cache)
        head_size = cache_shape(value_cache).head_size if value_cache.ndim in (4, 5) else 0
        out = query.new_empty((*query.shape[:-1], head_size))
    _run(
        *(query, key_cache, value_cache, block_table, seq_lens, query_starts, scale, window, softcap, alibi_slopes),
        *(sqrt_alibi, sinks, None if sparsity is None else list(sparsity), key_scale, value_scale, out, lse),
    )
    return out


@dataclass
class PagedAttention(Call):
    query: Tensor
    key_cache: Tensor
    value_cache: Tensor
    block_table: Tensor
    seq_lens: Tensor
    query_starts: Tensor | None
    scale: float | None
    window: int | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sqrt_alibi: bool
    sinks: Tensor | None
    sparsity: list[int] | None
    key_scale: Tensor | float
    value_scale: Tensor | float
    out: Tensor
    lse: Tensor | None

    writes = ("out", "lse")

    @property
    def logit_scale(self) -> float:
        return self.query.shape[2] ** -0.5 if self.scale is None else self.scale

    @property
    def pattern(self) -> BlockSparsity | None:
        return None if self.sparsity is None else BlockSparsity(*self.sparsity)

    @property
    def capacity(self) -> int:
        """The most keys that a row of the table can address."""
        return self.block_table.shape[1] * cache_shape(self.key_cache).page_size

    def check(self) -> None:
        check_tensor("query", self.query, FLOATS, ["tokens", "heads", "head_size"])
        tokens, heads, head_size = self.query.shape
        dtype = self.query.dtype
        keys, values = check_caches(self.key_cache, self.value_cache, self.key_scale, self.value_scale, dtype)
        require(head_size == keys.head_size, "query", f"have key_cache's head size {keys.head_size}", head_size)
        require(heads and heads % keys.heads == 0, "query", f"have a multiple of the {keys.heads} KV heads", heads)
        for name, size in ("key_cache", head_size), ("value_cache", values.head_size):
            require(size <= MAX_HEAD_SIZE, name, f"have a head size of up to {MAX_HEAD_SIZE}", size)
        check_tensor("seq_lens", self.seq_lens, INDICES, [tokens if self.query_starts is None else "sequences"])
        check_tensor("block_table", self.block_table, INDICES, [len(self.seq_lens), "max_blocks"])
        check_tensor("query_starts", self.query_starts, INDICES, [len(self.seq_lens) + 1])
        check_tensor("alibi_slopes", self.alibi_slopes, FLOATS, [heads])
        check_tensor("sinks", self.sinks, FLOATS, [heads])
        check_tensor("out", self.out, dtype, [tokens, heads, values.head_size])
        check_tensor("lse", self.lse, torch.float32, [tokens, heads])
        require(self.window is None or self.window > 0, "window", "be positive or None", self.window)
        require(self.softcap is None or self.softcap > 0, "softcap", "be positive or None", self.softcap)
        if pattern := self.pattern:
            valid = min(pattern.block_size, pattern.stride) > 0 and min(pattern.local_blocks, pattern.rank) >= 0
            require(valid, "sparsity", "have a positive block_size and stride, and no negative count or rank", pattern)
            alone = self.query_starts is None and self.window is None
            require(alone, "sparsity", "be None with query_starts or a window", pattern)

    def reference(self, precision: torch.dtype) -> None:
        from infernel.attention.paged_reference import attend

        attend(self, precision)

    def plan(self, gpu: Gpu) -> Plan:
        from infernel.attention.paged_kernel import plan

        return plan(self, gpu)


_run = define_op("paged_attention", PagedAttention)
