"""Rope and M-RoPE, alone and fused with the QK norm and the cache write."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from infernel.cache.write import WriteCache
from infernel.rope.sections import axis_of_each_pair, check_sections
from infernel.runtime.bounds import Bound, Bounds
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, INDICES, check_tensor, require
from infernel.runtime.op import define_op

CosSinTable = Tensor | tuple[Tensor, Tensor]


def apply_rope(
    query: Tensor,
    key: Tensor | None,
    cos_sin: CosSinTable,
    positions: Tensor | None,
    *,
    interleaved: bool = False,
    sections: Sequence[int] | None = None,
    interleave_sections: bool = False,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> None:
    """Rotates the first `rotary_size` channels of every head in place, in fp32, and rounds once.

    For `i < rotary_size / 2`, with `cos` and `sin` from the token's row of the table:

        x[a], x[b] = x[a] * cos[i] - x[b] * sin[i], x[b] * cos[i] + x[a] * sin[i]

    Args:
        query: `[tokens, heads, head_size]`, fp16, bf16 or fp32.
        key: `[tokens, kv_heads, head_size]` in the same dtype, or `None`.
        cos_sin: `[max_positions, rotary_size]` in any of those dtypes: the cosines, then the sines. Or a pair
            `(cos, sin)` of its two halves.
        positions: `[tokens]`, int32 or int64, each a row of the table. With `None`, token `t` takes row `t`.
        interleaved: Pair `a, b = 2i, 2i + 1` (GPT-J) instead of `i, i + rotary_size / 2` (NeoX).
        sections: For M-RoPE, how many pairs turn by each axis, such as time, height and width. They add up to
            `rotary_size / 2`, and `positions` is then `[axes, tokens]`. The axes take their pairs one after another.
        interleave_sections: As in Qwen3-VL, pair `i` takes axis `i % axes` while that has pairs left, and else axis 0.
        query_weight: `[head_size]`, fp16, bf16 or fp32. With it, each whole head first goes through `rms_norm`
            (QK norm), with no rounding in between.
        key_weight: Likewise. With a key, give both weights or neither.
        eps: That norm's.
        weight_offset: That norm's: 1 for Qwen3.5 and Gemma 3.
    """
    run_rope(
        *(query, key, *split_table(cos_sin), positions, interleaved, None, None, None, None, None, eps, None, None),
        *(section_list(sections), interleave_sections, query_weight, key_weight, weight_offset),
    )


def rope_and_write_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos_sin: CosSinTable,
    positions: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *,
    interleaved: bool = False,
    key_scale: Tensor | float = 1.0,
    value_scale: Tensor | float = 1.0,
    sections: Sequence[int] | None = None,
    interleave_sections: bool = False,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> None:
    """`apply_rope` and then `write_cache` in one launch, except that `key` is left as it was.

    The arguments are theirs, with one slot for each token. The query of a padding token is still rotated.
    """
    run_rope_and_write(
        *(query, key, value, *split_table(cos_sin), positions, key_cache, value_cache, slots),
        *(None, None, interleaved, key_scale, value_scale),
        *(section_list(sections), interleave_sections, query_weight, key_weight, weight_offset, eps),
    )


def split_table(cos_sin: CosSinTable) -> tuple[Tensor, Tensor | None]:
    if not isinstance(cos_sin, tuple):
        return cos_sin, None
    require(len(cos_sin) == 2, "cos_sin", "be a tensor or a pair (cos, sin)", f"{len(cos_sin)} items")
    return cos_sin


def section_list(sections: Sequence[int] | None) -> list[int] | None:
    """Anything else is left for the op to refuse."""
    return list(sections) if isinstance(sections, tuple) else sections  # type: ignore[return-value]


@dataclass
class Rope(Call):
    """`compat._ops.extended.apply_rope` describes the fields that `apply_rope` lacks."""

    query: Tensor
    key: Tensor | None
    cos_sin: Tensor
    """The cosines alone, if there is a `sin`."""
    sin: Tensor | None
    positions: Tensor | None
    interleaved: bool
    offsets: Tensor | None = None
    long_start: int | None = None
    long_offset: Tensor | None = None
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    eps: float = 0.0
    query_out: Tensor | None = None
    key_out: Tensor | None = None
    sections: list[int] | None = None
    interleave_sections: bool = False
    query_weight: Tensor | None = None
    key_weight: Tensor | None = None
    weight_offset: float = 0.0

    variants = ("infernel.rope.rotary_kernel:PORTABLE",)
    writes = ("query", "key", "query_out", "key_out")

    def __post_init__(self) -> None:
        # No position exceeds either, and PyTorch would wrap the larger round to compare it with int32 positions.
        if self.long_start is not None and self.long_start >= 2**31:
            self.long_start = 2**31 - 1

    @property
    def rotary_size(self) -> int:
        return self.cos_sin.shape[1] * (1 if self.sin is None else 2)

    def check(self) -> None:
        check_tensor("query", self.query, FLOATS, ["tokens", "heads", "head_size"])
        tokens, _, head_size = self.query.shape
        check_tensor("key", self.key, self.query.dtype, [tokens, "kv_heads", head_size])
        check_tensor("query_out", self.query_out, self.query.dtype, self.query.shape)
        check_tensor("cos_sin", self.cos_sin, FLOATS, ["max_positions", "rotary_size"])
        check_tensor("sin", self.sin, self.cos_sin.dtype, self.cos_sin.shape)
        size = self.rotary_size
        require(0 < size <= head_size and size % 2 == 0, "cos_sin", f"have an even width up to {head_size}", size)
        self._check_rows(tokens)
        for name, needed in ("key_out", "key"), ("norm_weight", "key"), ("norm_bias", "norm_weight"):
            require(getattr(self, name) is None or getattr(self, needed) is not None, name, f"come with {needed}", None)
        if self.key is not None:
            check_tensor("key_out", self.key_out, self.query.dtype, self.key.shape)
        check_tensor("norm_weight", self.norm_weight, FLOATS, [head_size])
        check_tensor("norm_bias", self.norm_bias, FLOATS, [head_size])
        require(self.eps >= 0, "eps", "be 0 or more", self.eps)
        self._check_qk_norm(head_size)

    def _check_qk_norm(self, head_size: int) -> None:
        check_tensor("query_weight", self.query_weight, FLOATS, [head_size])
        check_tensor("key_weight", self.key_weight, FLOATS, [head_size])
        if self.query_weight is None:
            require(self.key_weight is None, "key_weight", "come with query_weight", None)
            require(not self.weight_offset, "weight_offset", "be 0 with no query_weight", self.weight_offset)
        else:
            is_matched = (self.key_weight is None) == (self.key is None)
            require(is_matched, "key_weight", "be given if key is, and only then", "one of the two")
            require(self.norm_weight is None, "norm_weight", "be None when query_weight is given", "both")

    def _check_rows(self, tokens: int) -> None:
        rows = self.cos_sin.shape[0]
        if self.sections is None:
            check_tensor("positions", self.positions, INDICES, [tokens])
            require(not self.interleave_sections, "interleave_sections", "come with sections", None)
        else:
            check_sections(self.sections, self.rotary_size // 2)
            require(self.positions is not None, "positions", "come with sections", None)
            check_tensor("positions", self.positions, INDICES, [len(self.sections), tokens])
            for name in "offsets", "long_start":
                require(getattr(self, name) is None, name, "be None when sections are given", "both")
        check_tensor("offsets", self.offsets, INDICES, [tokens])
        require(rows or not tokens, "cos_sin", "have a row for each position", "no rows")
        if self.positions is None:
            require(rows >= tokens, "cos_sin", f"have a row for each of {tokens} tokens", rows)
            require(self.long_start is None, "long_start", "come with positions", None)
        if self.long_offset is not None:
            require(self.long_start is not None, "long_offset", "come with long_start", None)
            shape = None if self.long_offset.numel() == 1 else [tokens]
            check_tensor("long_offset", self.long_offset, (torch.bool, *INDICES), shape)
        require((self.long_start or 0) >= 0, "long_start", "be 0 or more", self.long_start)

    def _table_rows(self) -> Tensor:
        rows = torch.arange(self.query.shape[0], device=self.query.device) if self.positions is None else self.positions
        if self.long_start is not None:
            shift = (rows > self.long_start).any() if self.long_offset is None else self.long_offset.reshape(-1)
            rows = rows + (shift * self.long_start if shift.dtype == torch.bool else shift)
        return rows if self.offsets is None else rows + self.offsets

    def bounds(self) -> Bounds:
        last, reason = self.cos_sin.shape[0] - 1, "with the position, a row of cos_sin"
        yield Bound("positions", self.positions, 0, last, "a row of cos_sin")
        if self.positions is not None and self.long_offset is not None and self.long_offset.dtype in INDICES:
            yield Bound("long_offset", self.long_offset.reshape(-1), -self.positions, last - self.positions, reason)
        rows = replace(self, offsets=None)._table_rows().long()
        if self.positions is not None:
            yield Bound("positions", self.positions, 0, last - rows + self.positions, "a row of the long table")
        yield Bound("offsets", self.offsets, -rows, last - rows, reason)

    def reference(self, precision: torch.dtype) -> None:
        query, key = self.rotated(precision)
        (self.query if self.query_out is None else self.query_out).copy_(query)
        if self.key is not None:
            if self.norm_weight is not None:
                bias = None if self.norm_bias is None else self.norm_bias.to(precision)
                key = torch.layer_norm(key, key.shape[2:], self.norm_weight.to(precision), bias, self.eps)
            (self.key if self.key_out is None else self.key_out).copy_(key)

    def rotated(self, precision: torch.dtype) -> tuple[Tensor, Tensor]:
        """Rotated copies of the query and the key. An absent key has no heads."""
        rows, half = self._table_rows(), self.rotary_size // 2
        table = self.cos_sin.index_select(0, rows.flatten())
        if self.sin is not None:
            table = torch.cat([table, self.sin.index_select(0, rows.flatten())], 1)
        if self.sections is not None:
            axis = axis_of_each_pair(self.sections, self.interleave_sections, table.device).repeat(2)
            table = table.view(*rows.shape, 2 * half).gather(0, axis.expand(1, rows.shape[1], -1))
        cos, sin = table.type(precision).view(-1, 2, half).split_with_sizes((1, 1), 1)
        parts = self.query, self.query[:, :0] if self.key is None else self.key
        heads = torch.cat(parts, 1).type(precision)
        counts = [part.shape[1] for part in parts]
        if self.query_weight is not None:
            for part, weight in zip(heads.split(counts, 1), (self.query_weight, self.key_weight), strict=True):
                if weight is not None:
                    part.copy_(
                        torch.rms_norm(part, weight.shape, weight.type(precision) + self.weight_offset, self.eps)
                    )
        if self.interleaved:
            a, b = heads[..., 0 : 2 * half : 2], heads[..., 1 : 2 * half : 2]
        else:
            a, b, _ = heads.split_with_sizes((half, half, heads.shape[2] - 2 * half), 2)
        a_sin, b_sin = a * sin, b * sin
        a.mul_(cos).sub_(b_sin)
        b.mul_(cos).add_(a_sin)
        query, key = heads.split_with_sizes(counts, 1)
        return query, key

    def is_empty(self) -> bool:
        return not (self.query.numel() or (self.key is not None and self.key.numel()))


@dataclass
class RopeAndWriteCache(Call):
    query: Tensor
    key: Tensor
    value: Tensor
    cos_sin: Tensor
    sin: Tensor | None
    positions: Tensor | None
    key_cache: Tensor
    value_cache: Tensor
    slots: Tensor | None
    block_table: Tensor | None
    seq_lens: Tensor | None
    interleaved: bool
    key_scale: Tensor | float
    value_scale: Tensor | float
    sections: list[int] | None = None
    interleave_sections: bool = False
    query_weight: Tensor | None = None
    key_weight: Tensor | None = None
    weight_offset: float = 0.0
    eps: float = 0.0

    variants = ("infernel.rope.rotary_kernel:PORTABLE_WITH_WRITE",)
    writes = ("query", "key_cache", "value_cache")

    def steps(self) -> tuple[Rope, WriteCache]:
        caches, scales = (self.key_cache, self.value_cache), (self.key_scale, self.value_scale)
        names = "sections", "interleave_sections", "query_weight", "key_weight", "weight_offset", "eps"
        options = {name: getattr(self, name) for name in names}
        return (
            Rope(self.query, self.key, self.cos_sin, self.sin, self.positions, self.interleaved, **options),
            WriteCache(self.key, self.value, *caches, self.slots, *scales, self.block_table, self.seq_lens),
        )

    def check(self) -> None:
        for step in self.steps():
            step.check()
        check_tensor("slots", self.slots, INDICES, self.query.shape[:1])
        check_tensor("seq_lens", self.seq_lens, INDICES, self.query.shape[:1])

    def bounds(self) -> Bounds:
        for step in self.steps():
            yield from step.bounds()

    def reference(self, precision: torch.dtype) -> None:
        rope, write = self.steps()
        query, key = rope.rotated(precision)
        self.query.copy_(query)
        write.key = key.type(self.key.dtype)
        write.reference(precision)

    def is_empty(self) -> bool:
        return not (self.query.numel() or self.key.numel())


run_rope = define_op("apply_rope", Rope)
run_rope_and_write = define_op("rope_and_write_cache", RopeAndWriteCache)
