"""The arguments of paged attention and their checks, which the reference and the kernels both read."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from infernel.attention.limits import MAX_KEYS, MAX_PAGED_HEAD_SIZE, UNBOUNDED, check_blocks, effective_softcap
from infernel.cache.bounds import attended_bounds
from infernel.cache.layout import cache_shape, check_caches
from infernel.runtime.bounds import Bounds
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, FP8, INDICES, check_tensor, require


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


def listed_sparsity(sparsity: BlockSparsity | None) -> list[int] | None:
    """As an op's schema takes it."""
    if sparsity is not None and not isinstance(sparsity, Iterable):
        raise TypeError(f"sparsity must be BlockSparsity or None, got {type(sparsity).__name__}")
    return None if sparsity is None else list(sparsity)


def split_scale(scale: Tensor | float) -> tuple[Tensor | float, Tensor | None]:
    """A cache's scale as two factors: one that all sequences share, and one for each sequence and KV head."""
    return (1.0, scale) if isinstance(scale, Tensor) and scale.ndim == 2 and scale.numel() != 1 else (scale, None)


@dataclass
class PagedCall(Call):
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
    work_list: Tensor | None = None
    is_listed: bool = False
    """These two are `AttentionSchedule`'s."""

    writes = ("out", "lse", "work_list")
    unbounded = ("work_list",)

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

    @property
    def head_groups(self) -> int:
        """Sets of query heads that see the same keys: one for each KV head (GQA), unless sparsity tells them apart."""
        is_by_query_head = self.pattern is not None and self.pattern.head_step > 0
        return self.query.shape[1] if is_by_query_head else cache_shape(self.key_cache).heads

    def is_empty(self) -> bool:
        return not self.query.shape[0] or not self.seq_lens.shape[0]

    def check(self) -> None:
        check_tensor("query", self.query, FLOATS + FP8, ["tokens", "heads", "head_size"])
        tokens, heads, head_size = self.query.shape
        dtype = self.query.dtype
        is_fp8 = dtype in FP8
        require(not is_fp8 or self.key_cache.dtype == dtype, "query", "be fp8 only in key_cache's dtype", dtype)
        (key_scale, key_scales), (value_scale, value_scales) = map(split_scale, (self.key_scale, self.value_scale))
        keys, values = check_caches(self.key_cache, self.value_cache, key_scale, value_scale, dtype)
        require(head_size == keys.head_size, "query", f"have key_cache's head size {keys.head_size}", head_size)
        require(heads and heads % keys.heads == 0, "query", f"have a multiple of the {keys.heads} KV heads", heads)
        for name, size in ("key_cache", head_size), ("value_cache", values.head_size):
            require(size <= MAX_PAGED_HEAD_SIZE, name, f"have a head size of up to {MAX_PAGED_HEAD_SIZE}", size)
        check_tensor("seq_lens", self.seq_lens, INDICES, [tokens if self.query_starts is None else "sequences"])
        check_tensor("block_table", self.block_table, INDICES, [self.seq_lens.shape[0], "max_blocks"])
        check_blocks("key_cache", self.key_cache, self.block_table, tokens)
        check_tensor("query_starts", self.query_starts, INDICES, [self.seq_lens.shape[0] + 1])
        check_tensor("key_starts", self.key_starts, INDICES, self.seq_lens.shape)
        check_tensor("tree_mask", self.tree_mask, torch.bool, [tokens, "max_queries"])
        for name, by_head in ("key_scale", key_scales), ("value_scale", value_scales):
            check_tensor(name, by_head, FLOATS, [self.seq_lens.shape[0], keys.heads])
        check_tensor("alibi_slopes", self.alibi_slopes, FLOATS, [heads])
        check_tensor("sinks", self.sinks, FLOATS, [heads])
        check_tensor(
            "out", self.out, (torch.float16, torch.bfloat16) if is_fp8 else dtype, [tokens, heads, values.head_size]
        )
        check_tensor("lse", self.lse, torch.float32, [tokens, heads])
        check_tensor("work_list", self.work_list, torch.int32, ["size"])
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
