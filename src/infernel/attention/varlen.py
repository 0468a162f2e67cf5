"""Attention over packed sequences, with no cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.attention.limits import MAX_PAGED_HEAD_SIZE
from infernel.attention.paged.op import PagedAttention
from infernel.runtime.bounds import Bounds, ascending
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, INDICES, check_tensor, require, require_tensor
from infernel.runtime.op import define_op
from infernel.runtime.view import scratch_tensor


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor,
    key_starts: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
) -> Tensor:
    """`paged_attention` for sequences that are packed end to end: encoders, vision towers and MLA's prefill.

    A sequence's last query is at the position of its last key. The other arguments are those of `paged_attention`.

    Args:
        query: `[tokens, heads, head_size]`.
        key: `[keys, kv_heads, head_size]` in the same dtype.
        value: Like `key`, and it may have its own head size.
        query_starts: `[sequences + 1]`, int32 or int64, ascending: where each sequence's queries start, and the end.
        key_starts: The same for the keys. By default `query_starts`.
        causal: A query sees no key after its own.
        window: A query sees only keys that are fewer than this many positions away, on either side unless `causal`.
    """
    if out is None:
        require_tensor("query", query)
        require_tensor("value", value)
        out = query.new_empty((*query.shape[:-1], *value.shape[-1:]))
    _run(query, key, value, query_starts, key_starts, causal, scale, window, softcap, alibi_slopes, sinks, out, lse)
    return out


@dataclass
class VarlenAttention(Call):
    query: Tensor
    key: Tensor
    value: Tensor
    query_starts: Tensor
    key_starts: Tensor | None
    causal: bool
    scale: float | None
    window: int | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    out: Tensor
    lse: Tensor | None

    variants = ("infernel.attention.varlen_kernel:PORTABLE",)
    writes = ("out", "lse")

    @property
    def key_bounds(self) -> Tensor:
        return self.query_starts if self.key_starts is None else self.key_starts

    def paged(self, first_keys: Tensor, key_counts: Tensor) -> PagedAttention:
        """The keys are a cache with pages of one, and no table."""
        shared = "scale", "window", "softcap", "alibi_slopes", "sinks", "out", "lse"
        return PagedAttention(
            query=self.query,
            key_cache=self.key.unsqueeze(1),
            value_cache=self.value.unsqueeze(1),
            block_table=None,
            seq_lens=key_counts,
            query_starts=self.query_starts,
            key_starts=first_keys,
            lookahead=0 if self.causal else self.window and self.window - 1,
            sqrt_alibi=False,
            sparsity=None,
            key_scale=1.0,
            value_scale=1.0,
            **{name: getattr(self, name) for name in shared},
        )

    def is_empty(self) -> bool:
        return not self.query.shape[0] or self.query_starts.shape[0] == 1

    def check(self) -> None:
        check_tensor("query", self.query, FLOATS, ["tokens", "heads", "head_size"])
        keys = self.query.shape[0] if self.key_starts is None else "keys"
        check_tensor("key", self.key, self.query.dtype, [keys, "kv_heads", self.query.shape[2]])
        check_tensor("value", self.value, self.query.dtype, [*self.key.shape[:2], "head_size"])
        for name in "key", "value":
            _, heads, size = shape = getattr(self, name).shape
            require(
                heads and 0 < size <= MAX_PAGED_HEAD_SIZE, name, f"have heads of 1 to {MAX_PAGED_HEAD_SIZE}", [*shape]
            )
        check_tensor("query_starts", self.query_starts, INDICES, ["sequences + 1"])
        require(self.query_starts.shape[0], "query_starts", "have shape [sequences + 1]", [0])
        check_tensor("key_starts", self.key_starts, INDICES, self.query_starts.shape)
        counts = scratch_tensor([self.query_starts.shape[0] - 1], torch.int32)
        self.paged(counts, counts).check()

    def bounds(self) -> Bounds:
        yield from ascending("query_starts", self.query_starts, self.query.shape[0], "query")
        yield from ascending("key_starts", self.key_starts, self.key.shape[0], "key")

    def reference(self, precision: torch.dtype) -> None:
        self.paged(self.key_bounds[:-1], self.key_bounds.diff()).reference(precision)


_run = define_op("varlen_attention", VarlenAttention)
