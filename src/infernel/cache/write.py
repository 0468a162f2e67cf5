"""Storing new keys and values in a paged cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.cache.bounds import slot_bounds, table_bounds
from infernel.cache.layout import by_slot, cache_shape, check_caches, is_by_head
from infernel.quant.fp8 import encode_fp8
from infernel.runtime.bounds import Bound, Bounds, ascending
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, FP8, INDICES, check_tensor, require
from infernel.runtime.op import define_op


def write_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *,
    key_scale: Tensor | float = 1.0,
    value_scale: Tensor | float = 1.0,
) -> None:
    """Stores token `t` at offset `slots[t] % page_size` of block `slots[t] // page_size` of both caches.

    Args:
        key: `[tokens, kv_heads, head_size]`, fp16, bf16 or fp32. Rows past the last slot are ignored.
        value: Like `key`, with the value cache's head size.
        key_cache: See `cache_view`. In the dtype of `key`, or fp8, which is encoded as by `convert_fp8`.
        value_cache: Likewise.
        slots: `[tokens]`, int32 or int64. A negative slot marks padding; such a token is skipped, and so is one
            whose slot lies past the cache.
        key_scale: For fp8 caches only: a number, or a tensor that the kernel reads, which has one element or is
            `[kv_heads]`.
        value_scale: Likewise.
    """
    run_write(key, value, key_cache, value_cache, slots, key_scale, value_scale, None, None, None, None)


@dataclass
class WriteCache(Call):
    """`compat._ops.extended.write_cache` describes the fields that have defaults."""

    key: Tensor
    value: Tensor
    key_cache: Tensor
    value_cache: Tensor
    slots: Tensor | None
    key_scale: Tensor | float
    value_scale: Tensor | float
    block_table: Tensor | None = None
    seq_lens: Tensor | None = None
    prompt_starts: Tensor | None = None
    max_length: int | None = None

    variants = ("infernel.cache.write_kernel:PORTABLE",)
    writes = ("key_cache", "value_cache")

    def check(self) -> None:
        check_tensor("key", self.key, FLOATS)
        self._check_addresses()
        shapes = check_caches(self.key_cache, self.value_cache, self.key_scale, self.value_scale, self.key.dtype)
        for name, rows, cache in zip(("key", "value"), (self.key, self.value), shapes, strict=True):
            check_tensor(name, rows, self.key.dtype, ["tokens", cache.heads, cache.head_size])
            tokens = self.tokens()
            require(rows.shape[0] >= tokens, name, f"have a row for each of {tokens} tokens", rows.shape[0])

    def _check_addresses(self) -> None:
        if self.slots is not None:
            check_tensor("slots", self.slots, INDICES, ["tokens"])
            for name in "block_table", "seq_lens", "prompt_starts", "max_length":
                require(getattr(self, name) is None, name, "be None when slots are given", "both")
        elif self.block_table is None:
            raise TypeError("slots must be Tensor, got NoneType")
        elif self.seq_lens is None:
            raise ValueError("seq_lens must come with block_table, got None")
        else:
            check_tensor("seq_lens", self.seq_lens, INDICES, ["sequences"])
            check_tensor("block_table", self.block_table, INDICES, [self.seq_lens.shape[0], "max_blocks"])
            check_tensor("prompt_starts", self.prompt_starts, INDICES, [self.seq_lens.shape[0] + 1])
            require((self.max_length or 0) >= 0, "max_length", "be 0 or more", self.max_length)

    def tokens(self) -> int:
        if self.seq_lens is not None:
            return (self.seq_lens if self.prompt_starts is None or not self.seq_lens.shape[0] else self.key).shape[0]
        return 0 if self.slots is None else self.slots.shape[0]

    def position_limit(self) -> int:
        """The first position that the block table cannot address, or that `max_length` rules out."""
        limit = 0 if self.block_table is None else self.block_table.shape[1] * cache_shape(self.key_cache).page_size
        return limit if self.max_length is None else min(limit, self.max_length)

    def capacity(self) -> int:
        shape = cache_shape(self.key_cache)
        return shape.blocks * shape.page_size

    def _slots_from_table(self, page_size: int) -> Tensor:
        assert self.block_table is not None
        assert self.seq_lens is not None
        token = torch.arange(self.tokens(), device=self.key.device)
        if self.prompt_starts is None:
            sequence, position = token, self.seq_lens - 1
        else:
            sequence = torch.searchsorted(self.prompt_starts[1:-1].long().contiguous(), token, right=True)
            position = token - self.prompt_starts[sequence]
        known = (position >= 0) & (position < self.seq_lens[sequence]) & (position < self.position_limit())
        slots, position = torch.full_like(token, -1), position[known]
        slots[known] = (
            self.block_table[sequence[known], position // page_size].long() * page_size + position % page_size
        )
        return slots

    def bounds(self) -> Bounds:
        yield from slot_bounds(self.slots, self.capacity())
        if self.seq_lens is None:
            return
        limit, lengths = self.position_limit(), self.seq_lens.long()
        most = None if limit == self.max_length else limit
        yield Bound("seq_lens", lengths, 0, most, "the block table has room for no more")
        if self.prompt_starts is not None:
            yield from ascending(
                "prompt_starts", self.prompt_starts, min(self.key.shape[0], self.value.shape[0]), "key"
            )
            yield Bound("seq_lens", lengths, 0, self.prompt_starts.diff(), "its rows, by prompt_starts")
        start = lengths - 1 if self.prompt_starts is None else torch.zeros_like(lengths)
        pages = cache_shape(self.key_cache)[:2]
        yield from table_bounds(self.block_table, start, lengths.clamp(max=limit), *pages, may_pad=True)

    def reference(self, precision: torch.dtype) -> None:
        blocks, page_size, _, _ = cache_shape(self.key_cache)
        slots = self._slots_from_table(page_size) if self.slots is None else self.slots
        key, value, listed = self.key, self.value, slots.tolist()
        # Either way the rows are copied, since they may lie in the cache themselves.
        if listed and min(listed) >= 0 and max(listed) < blocks * page_size:
            key, value = key.narrow_copy(0, 0, len(listed)), value.narrow_copy(0, 0, len(listed))
        else:
            stored = ((slots >= 0) & (slots < blocks * page_size)).nonzero().view(-1)
            slots, key, value = slots[stored], key[stored], value[stored]
        for rows, cache, scale in (key, self.key_cache, self.key_scale), (value, self.value_cache, self.value_scale):
            if cache.dtype in FP8:
                if isinstance(scale, Tensor) and is_by_head(scale):
                    rows, scale = rows.float() / scale.float()[:, None], 1.0
                cache, rows = cache.view(torch.uint8), encode_fp8(rows, scale, cache.dtype).view(torch.uint8)
            if cache.ndim == 4 and cache.is_contiguous():
                cache.view(-1, *cache.shape[2:]).index_copy_(0, slots.long(), rows)
            else:
                target = by_slot(cache)
                target[slots // page_size, slots % page_size] = rows.reshape(-1, *target.shape[2:])

    def is_empty(self) -> bool:
        return not self.tokens()


run_write = define_op("write_cache", WriteCache)
