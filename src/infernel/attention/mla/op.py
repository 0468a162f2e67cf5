"""Multi-head latent attention over a paged cache."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from infernel.attention.limits import MAX_ELEMENTS, UNBOUNDED, check_blocks, effective_softcap
from infernel.attention.mla.cache import check_cache, check_int8_scales, decode_rows, look_up, read_slots
from infernel.attention.schedule import AttentionSchedule, run_scheduled
from infernel.cache.bounds import attended_bounds
from infernel.runtime.bounds import Bounds
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, FP8, INDICES, check_scale, check_tensor, require, require_tensor
from infernel.runtime.op import define_op

MAX_LATENT_SIZE = 512
MAX_ROPE_SIZE = 128


def mla_attention(
    query: Tensor,
    rope_query: Tensor,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_starts: Tensor | None = None,
    *,
    scale: float,
    causal: bool = True,
    softcap: float | None = None,
    rope_cache: Tensor | None = None,
    cache_scale: Tensor | float = 1.0,
    slot_scales: Tensor | None = None,
    query_scales: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    schedule: AttentionSchedule | None = None,
) -> Tensor:
    """DeepSeek's attention with absorbed weights: all heads share a cached row, whose latent part is also the value.

        z[j] = scale * (dot(query, latent[j]) + dot(rope_query, rope_key[j]))
        out = sum(softmax(z)[j] * latent[j])

    Sums, rounding, empty sequences and splitting are as in `paged_attention`.

    Args:
        query: `[tokens, heads, latent_size]`, with a latent size of up to 512. fp16, bf16 or fp32; or int8, for an
            int8 cache. A joined query is passed as two slices.
        rope_query: `[tokens, heads, rope_size]` in the same dtype, already rotated, with a size of up to 128.
        cache: `[blocks, page_size, latent_size + rope_size]`, in the query's dtype, fp8 or int8.
        block_table: As in `paged_attention`.
        seq_lens: Likewise.
        query_starts: Likewise.
        scale: It follows from the head size before absorption, which no shape here shows.
        causal: Whether the new tokens of a sequence see only those before them.
        softcap: As in `paged_attention`.
        rope_cache: `[blocks, page_size, rope_size]`, if the rotary keys are kept apart. `cache` is then that much
            narrower.
        cache_scale: For an fp8 cache only: a number, or a one-element tensor that the kernel reads.
        slot_scales: For an int8 cache only: fp32 `[blocks, page_size, 2]`, the scales of each latent and rotary key.
        query_scales: For an int8 query only: fp32 `[tokens, heads]`.
        out: Like `query`. For an int8 query it is fp16, bf16 or fp32, and bf16 if absent. Allocated if absent.
        lse: fp32 `[tokens, heads]`. If given, it receives the natural log of the softmax's denominator.
        schedule: One that this step's layers share. It changes no result.
    """
    if out is None:
        require_tensor("query", query)
        out = query.new_empty(query.shape, dtype=torch.bfloat16 if query.dtype == torch.int8 else query.dtype)
    arguments = (
        *(query, rope_query, cache, block_table, seq_lens, query_starts, scale, causal, softcap, rope_cache),
        *(cache_scale, slot_scales, query_scales, out, lse),
    )
    run_scheduled(schedule, _run, arguments, (seq_lens, query_starts))
    return out


@dataclass
class MlaCall(Call):
    query: Tensor
    rope_query: Tensor
    cache: Tensor
    block_table: Tensor
    seq_lens: Tensor
    query_starts: Tensor | None
    scale: float
    causal: bool
    softcap: float | None
    rope_cache: Tensor | None
    cache_scale: Tensor | float
    slot_scales: Tensor | None
    query_scales: Tensor | None
    out: Tensor
    lse: Tensor | None

    def __post_init__(self) -> None:
        self.softcap = effective_softcap(self.softcap)

    @property
    def capacity(self) -> int:
        """The most keys that a row of the table can address."""
        return self.block_table.shape[1] * self.cache.shape[1]

    @property
    def rope_keys(self) -> Tensor:
        """The cache that holds them."""
        return self.cache if self.rope_cache is None else self.rope_cache

    @property
    def lookahead(self) -> int:
        return 0 if self.causal else UNBOUNDED

    def is_empty(self) -> bool:
        return not all(self.query.shape[:2]) or not self.seq_lens.shape[0]

    def check(self) -> None:
        check_tensor("query", self.query, (*FLOATS, torch.int8), ["tokens", "heads", "latent_size"])
        (tokens, heads, latent_size), dtype = self.query.shape, self.query.dtype
        check_tensor("rope_query", self.rope_query, dtype, [tokens, heads, "rope_size"])
        rope_size, is_int8 = self.rope_query.shape[2], dtype == torch.int8
        for name, size, limit in ("query", latent_size, MAX_LATENT_SIZE), ("rope_query", rope_size, MAX_ROPE_SIZE):
            require(0 < size <= limit, name, f"have a last dimension from 1 to {limit}", size)
        width = latent_size + rope_size if self.rope_cache is None else latent_size
        check_cache(self.cache, (dtype,) if is_int8 else (dtype, *FP8, torch.int8), width)
        check_tensor("rope_cache", self.rope_cache, self.cache.dtype, [*self.cache.shape[:2], rope_size])
        check_tensor("seq_lens", self.seq_lens, INDICES, [tokens if self.query_starts is None else "sequences"])
        check_tensor("block_table", self.block_table, INDICES, [self.seq_lens.shape[0], "max_blocks"])
        check_blocks("cache", self.cache, self.block_table, tokens)
        check_tensor("query_starts", self.query_starts, INDICES, [self.seq_lens.shape[0] + 1])
        check_scale("cache_scale", self.cache_scale)
        check_int8_scales("slot_scales", self.slot_scales, self.cache.dtype == torch.int8, [*self.cache.shape[:2], 2])
        check_int8_scales("query_scales", self.query_scales, is_int8, [tokens, heads])
        check_tensor("out", self.out, FLOATS if is_int8 else dtype, self.query.shape)
        check_tensor("lse", self.lse, torch.float32, [tokens, heads])
        require(self.softcap is None or self.softcap > 0, "softcap", "be positive or None", self.softcap)

    def bounds(self) -> Bounds:
        blocks, page_size, _ = self.cache.shape
        return attended_bounds(
            self.seq_lens, self.query_starts, self.query.shape[0], self.block_table, blocks, page_size
        )

    def reference(self, precision: torch.dtype) -> None:
        _, heads, latent_size = self.query.shape
        lengths, device = self.seq_lens.tolist(), self.query.device
        starts = range(len(lengths) + 1) if self.query_starts is None else self.query_starts.tolist()
        for sequence, ((first, last), length) in enumerate(zip(pairwise(starts), lengths, strict=True)):
            key = torch.arange(max(0, min(length, self.capacity)) if last > first else 0, device=device)
            slots = look_up(self.cache, self.block_table, torch.full_like(key, sequence), key)
            rows = read_slots(self.cache, slots)
            if self.rope_cache is not None:
                rows = torch.cat([rows, read_slots(self.rope_cache, slots)], 1)
            rows = decode_rows(rows, slots, self.cache_scale, self.slot_scales, latent_size).to(precision)
            step = max(1, MAX_ELEMENTS // max(1, heads * len(key)))
            for start in range(first, last, step):
                chunk = slice(start, min(start + step, last))
                logits = torch.cat([self.query[chunk], self.rope_query[chunk]], 2).to(precision) @ rows.T * self.scale
                if self.query_scales is not None:
                    logits *= self.query_scales[chunk, :, None]
                if self.softcap is not None:
                    logits.div_(self.softcap).tanh_().mul_(self.softcap)
                position = torch.arange(chunk.start, chunk.stop, device=device) + (length - last)
                hidden = key > (position + self.lookahead)[:, None, None]
                logits.masked_fill_(hidden, -torch.inf)
                self.out[chunk] = logits.softmax(-1).masked_fill_(hidden, 0) @ rows[:, :latent_size]
                if self.lse is not None:
                    self.lse[chunk] = logits.logsumexp(-1)


@dataclass
class MlaAttention(MlaCall):
    work_list: Tensor | None = None
    is_listed: bool = False
    """These two are `AttentionSchedule`'s."""

    variants = ("infernel.attention.mla.hopper_kernel:HOPPER", "infernel.attention.mla.portable_kernel:PORTABLE")
    writes = ("out", "lse", "work_list")
    unbounded = ("work_list",)

    def check(self) -> None:
        super().check()
        check_tensor("work_list", self.work_list, torch.int32, ["size"])


_run = define_op("mla_attention", MlaAttention)
