"""Storing new keys and values in a paged cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.cache.layout import by_slot, cache_shape, check_caches
from infernel.quant.fp8 import encode_fp8
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, FP8, INDICES, check_tensor, require
from infernel.runtime.gpu import Gpu
from infernel.runtime.op import define_op
from infernel.runtime.plan import Plan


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
        key_scale: For fp8 caches only: a number, or a one-element tensor that the kernel reads.
        value_scale: Likewise.
    """
    _run(key, value, key_cache, value_cache, slots, key_scale, value_scale)


@dataclass
class WriteCache(Call):
    key: Tensor
    value: Tensor
    key_cache: Tensor
    value_cache: Tensor
    slots: Tensor
    key_scale: Tensor | float
    value_scale: Tensor | float

    writes = ("key_cache", "value_cache")

    def check(self) -> None:
        check_tensor("key", self.key, FLOATS)
        check_tensor("slots", self.slots, INDICES, ["tokens"])
        shapes = check_caches(self.key_cache, self.value_cache, self.key_scale, self.value_scale, self.key.dtype)
        for name, rows, cache in zip(("key", "value"), (self.key, self.value), shapes, strict=True):
            check_tensor(name, rows, self.key.dtype, ["tokens", cache.heads, cache.head_size])
            require(len(rows) >= len(self.slots), name, f"have a row for each of {len(self.slots)} slots", len(rows))

    def capacity(self) -> int:
        shape = cache_shape(self.key_cache)
        return shape.blocks * shape.page_size

    def reference(self, precision: torch.dtype) -> None:
        stored = (self.slots.clamp(0, self.capacity() - 1) == self.slots).nonzero().view(-1)
        slots, page_size = self.slots.index_select(0, stored), cache_shape(self.key_cache).page_size
        where = slots // page_size, slots % page_size
        for rows, cache, scale in (
            (self.key, self.key_cache, self.key_scale),
            (self.value, self.value_cache, self.value_scale),
        ):
            target, rows = by_slot(cache), rows.index_select(0, stored)
            if cache.dtype in FP8:
                target, rows = target.view(torch.uint8), encode_fp8(rows, scale, cache.dtype).view(torch.uint8)
            target.index_put_(where, rows.view(-1, *target.shape[2:]))

    def plan(self, gpu: Gpu) -> Plan:
        from infernel.cache.write_kernel import plan

        return plan(self, gpu)


_run = define_op("write_cache", WriteCache)
