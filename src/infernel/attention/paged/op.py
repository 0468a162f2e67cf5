"""Paged attention, for decode, prefill and any mix of the two."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from infernel.cache.bounds import attended_bounds
from infernel.cache.layout import cache_shape, check_caches
from infernel.runtime.bounds import Bounds
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, INDICES, check_tensor, require, require_tensor
from infernel.runtime.op import define_op
from infernel.runtime.plan import Plan
from infernel.runtime.target import Target

MAX_HEAD_SIZE = 256
# A lookahead that reaches past any sequence, and still leaves room in 32 bits for a position and a window.
UNBOUNDED = 2**29
# No sequence is longer, so a window, a block or a count of blocks from here on is no limit.
MAX_KEYS = 2**30
# A softcap from here on leaves every logit under 2^48 as it is in fp32, and may itself overflow.
NO_SOFTCAP = 2.0**60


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
) -> Tensor:
    """Attention of each sequence's last tokens over its cached keys, which include those tokens.

    For the query at position `i` and a key at `j <= i + lookahead`:

        z[j] = scale * dot(query, key[j])
        z[j] = softcap * tanh(z[j] / softcap)
        z[j] = z[j] - alibi_slopes[head] * abs(i - j)
        out = sum(exp(z[j]) * value[j]) / (sum(exp(z[j])) + exp(sinks[head]))

    Sums are fp32; the weights are rounded to 16 bits before they meet 16-bit or fp8 values. A query that sees no
    key gets zeros. Table entries and slots that no query of a sequence can see are never read. Long sequences are
    split over the GPU by their actual lengths, so a captured graph stays balanced as they change.

    Args:
        query: `[tokens, heads, head_size]`, fp16, bf16 or fp32, with a head size of up to 256. Each KV head
            serves `heads / kv_heads` neighbouring query heads.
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
        *(sqrt_alibi, sinks, listed_sparsity(sparsity), key_scale, value_scale, out, lse),
        *(key_starts, lookahead, tree_mask),
    )
    return out


def listed_sparsity(sparsity: BlockSparsity | None) -> list[int] | None:
    """As an op's schema takes it."""
    if sparsity is not None and not isinstance(sparsity, Iterable):
        raise TypeError(f"sparsity must be BlockSparsity or None, got {type(sparsity).__name__}")
    return None if sparsity is None else list(sparsity)


def effective_softcap(softcap: float | None) -> float | None:
    return None if softcap is not None and softcap >= NO_SOFTCAP else softcap


def check_blocks(name: str, cache: Tensor, block_table: Tensor | None, tokens: int) -> None:
    """A table's entries are followed unchecked, so they need a block to point at."""
    is_read = tokens and block_table is not None and block_table.numel()
    require(len(cache) or not is_read, name, "have a block for block_table to list", f"shape {list(cache.shape)}")


def split_scale(scale: Tensor | float) -> tuple[Tensor | float, Tensor | None]:
    """A cache's scale as two factors: one that all sequences share, and one for each sequence and KV head."""
    return (1.0, scale) if isinstance(scale, Tensor) and scale.ndim == 2 and scale.numel() != 1 else (scale, None)


@dataclass
class PagedAttention(Call):
    query: Tensor
    key_cache: Tensor
    value_cache: Tensor
    block_table: Tensor | None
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
    key_starts: Tensor | None = None
    lookahead: int | None = 0
    tree_mask: Tensor | None = None

    writes = ("out", "lse")

    def __post_init__(self) -> None:
        self.softcap = effective_softcap(self.softcap)
        if self.window is not None and self.window >= MAX_KEYS:
            self.window = None

    @property
    def logit_scale(self) -> float:
        return self.query.shape[2] ** -0.5 if self.scale is None else self.scale

    @property
    def pattern(self) -> BlockSparsity | None:
        if self.sparsity is None:
            return None
        return BlockSparsity(*(min(count, MAX_KEYS) for count in self.sparsity[:3]), *self.sparsity[3:])

    @property
    def capacity(self) -> int:
        """The most keys that a row of the table can address."""
        blocks, page_size, _, _ = cache_shape(self.key_cache)
        return (blocks if self.block_table is None else self.block_table.shape[1]) * page_size

    @property
    def reach(self) -> int:
        """The lookahead as a number."""
        return UNBOUNDED if self.lookahead is None else min(self.lookahead, UNBOUNDED)

    def check(self) -> None:
        check_tensor("query", self.query, FLOATS, ["tokens", "heads", "head_size"])
        tokens, heads, head_size = self.query.shape
        dtype = self.query.dtype
        scales = split_scale(self.key_scale), split_scale(self.value_scale)
        keys, values = check_caches(self.key_cache, self.value_cache, scales[0][0], scales[1][0], dtype)
        require(head_size == keys.head_size, "query", f"have key_cache's head size {keys.head_size}", head_size)
        require(heads and heads % keys.heads == 0, "query", f"have a multiple of the {keys.heads} KV heads", heads)
        for name, size in ("key_cache", head_size), ("value_cache", values.head_size):
            require(size <= MAX_HEAD_SIZE, name, f"have a head size of up to {MAX_HEAD_SIZE}", size)
        check_tensor("seq_lens", self.seq_lens, INDICES, [tokens if self.query_starts is None else "sequences"])
        check_tensor("block_table", self.block_table, INDICES, [self.seq_lens.shape[0], "max_blocks"])
        check_blocks("key_cache", self.key_cache, self.block_table, tokens)
        check_tensor("query_starts", self.query_starts, INDICES, [self.seq_lens.shape[0] + 1])
        check_tensor("key_starts", self.key_starts, INDICES, self.seq_lens.shape)
        check_tensor("tree_mask", self.tree_mask, torch.bool, [tokens, "max_queries"])
        for name, (_, by_head) in zip(("key_scale", "value_scale"), scales, strict=True):
            check_tensor(name, by_head, FLOATS, [self.seq_lens.shape[0], keys.heads])
        check_tensor("alibi_slopes", self.alibi_slopes, FLOATS, [heads])
        check_tensor("sinks", self.sinks, FLOATS, [heads])
        check_tensor("out", self.out, dtype, [tokens, heads, values.head_size])
        check_tensor("lse", self.lse, torch.float32, [tokens, heads])
        require(self.window is None or self.window > 0, "window", "be positive or None", self.window)
        require(self.softcap is None or self.softcap > 0, "softcap", "be positive or None", self.softcap)
        require(self.reach >= 0, "lookahead", "be 0 or more, or None", self.lookahead)
        if self.tree_mask is not None:
            # These count distances along the cache, which are not the distances in a tree.
            for name in "window", "alibi_slopes", "sparsity":
                require(getattr(self, name) is None, name, "be None with a tree_mask", "one")
        is_whole = self.sparsity is None or 3 <= len(self.sparsity) <= 5
        require(is_whole, "sparsity", "have the fields of BlockSparsity", self.sparsity)
        if pattern := self.pattern:
            valid = min(pattern.block_size, pattern.stride) > 0 and min(pattern.local_blocks, pattern.rank) >= 0
            require(valid, "sparsity", "have a positive block_size and stride, and no negative count or rank", pattern)
            alone = self.query_starts is None and self.key_starts is None and self.window is None and not self.reach
            require(alone, "sparsity", "be None with query_starts, key_starts, a window or a lookahead", pattern)

    def bounds(self) -> Bounds:
        table = self.block_table, *cache_shape(self.key_cache)[:2]
        return attended_bounds(
            self.seq_lens, self.query_starts, self.query.shape[0], *table, self.key_starts, self.window
        )

    def reference(self, precision: torch.dtype) -> None:
        from infernel.attention.paged.reference import attend

        attend(self, precision)

    def plan(self, target: Target) -> Plan:
        from infernel.attention.paged.portable_kernel import plan

        return plan(self, target)


_run = define_op("paged_attention", PagedAttention)
