"""Rope, alone and fused with the cache write."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.cache.write import WriteCache
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, INDICES, check_tensor, require
from infernel.runtime.gpu import Gpu
from infernel.runtime.op import define_op
from infernel.runtime.plan import Plan


def apply_rope(
    query: Tensor, key: Tensor | None, cos_sin: Tensor, positions: Tensor, *, interleaved: bool = False
) -> None:
    """Rotates the first `rotary_size` channels of every head in place, in fp32, and rounds once.

    For `i < rotary_size / 2`, with `cos` and `sin` from the token's row of the table:

        x[a], x[b] = x[a] * cos[i] - x[b] * sin[i], x[b] * cos[i] + x[a] * sin[i]

    Args:
        query: `[tokens, heads, head_size]`, fp16, bf16 or fp32.
        key: `[tokens, kv_heads, head_size]` in the same dtype, or `None`.
        cos_sin: `[max_positions, rotary_size]` in any of those dtypes: the cosines, then the sines.
        positions: `[tokens]`, int32 or int64, each a row of the table.
        interleaved: Pair `a, b = 2i, 2i + 1` (GPT-J) instead of `i, i + rotary_size / 2` (NeoX).
    """
    _run_rope(query, key, cos_sin, positions, interleaved)


def rope_and_write_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *,
    interleaved: bool = False,
    key_scale: Tensor | float = 1.0,
    value_scale: Tensor | float = 1.0,
) -> None:
    """`apply_rope` and then `write_cache` in one launch, except that `key` is left as it was.

    The arguments are theirs, with one slot for each token. The query of a padding token is still rotated.
    """
    _run_fused(
        query, key, value, cos_sin, positions, key_cache, value_cache, slots, interleaved, key_scale, value_scale
    )


@dataclass
class Rope(Call):
    query: Tensor
    key: Tensor | None
    cos_sin: Tensor
    positions: Tensor
    interleaved: bool

    writes = ("query", "key")

    def check(self) -> None:
        check_tensor("query", self.query, FLOATS, ["tokens", "heads", "head_size"])
        tokens, _, head_size = self.query.shape
        check_tensor("key", self.key, self.query.dtype, [tokens, "kv_heads", head_size])
        check_tensor("positions", self.positions, INDICES, [tokens])
        check_tensor("cos_sin", self.cos_sin, FLOATS, ["max_positions", "rotary_size"])
        size = self.cos_sin.shape[1]
        require(0 < size <= head_size and size % 2 == 0, "cos_sin", f"have an even width up to {head_size}", size)

    def reference(self, precision: torch.dtype) -> None:
        size = self.cos_sin.shape[1]
        cos, sin = self.cos_sin.index_select(0, self.positions).to(precision).unsqueeze(1).chunk(2, -1)
        for heads in [self.query] if self.key is None else [self.query, self.key]:
            channels = heads if size == heads.shape[2] else heads[..., :size]
            x = channels.to(precision)
            a, b = (x[..., 0::2], x[..., 1::2]) if self.interleaved else x.chunk(2, -1)
            rotated = (a * cos).addcmul_(b, sin, value=-1), (b * cos).addcmul_(a, sin)
            channels.copy_(torch.stack(rotated, -1).flatten(2) if self.interleaved else torch.cat(rotated, -1))

    def plan(self, gpu: Gpu) -> Plan:
        from infernel.rope.rotary_kernel import plan

        return plan(self, None, gpu)


@dataclass
class RopeAndWriteCache(Call):
    query: Tensor
    key: Tensor
    value: Tensor
    cos_sin: Tensor
    positions: Tensor
    key_cache: Tensor
    value_cache: Tensor
    slots: Tensor
    interleaved: bool
    key_scale: Tensor | float
    value_scale: Tensor | float

    writes = ("query", "key_cache", "value_cache")

    def steps(self, key: Tensor) -> tuple[Rope, WriteCache]:
        return (
            Rope(self.query, key, self.cos_sin, self.positions, self.interleaved),
            WriteCache(key, self.value, self.key_cache, self.value_cache, self.slots, self.key_scale, self.value_scale),
        )

    def check(self) -> None:
        for step in self.steps(self.key):
            step.check()
        check_tensor("slots", self.slots, INDICES, self.positions.shape)

    def reference(self, precision: torch.dtype) -> None:
        for step in self.steps(self.key.clone()):
            step.reference(precision)

    def plan(self, gpu: Gpu) -> Plan:
        from infernel.rope.rotary_kernel import plan

        return plan(*self.steps(self.key), gpu)


_run_rope = define_op("apply_rope", Rope)
_run_fused = define_op("rope_and_write_cache", RopeAndWriteCache)
