"""MLA's decode step together with the write of its token, as ixformer has it."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from infernel.attention.mla.cache import WriteLastTokens
from infernel.attention.mla.op import MlaAttention, MlaCall
from infernel.runtime.call import Call
from infernel.runtime.checks import check_tensor, require
from infernel.runtime.op import define_op
from infernel.runtime.variants import Variant


def append_and_attend(
    query: Tensor,
    rope_query: Tensor,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    new_latent: Tensor,
    new_rope_key: Tensor,
    *,
    scale: float,
    out: Tensor,
    cache_scale: Tensor | float = 1.0,
    lse: Tensor | None = None,
) -> Tensor:
    """A decode step of `mla_attention`, after a small launch that stores each sequence's last token.

    Args:
        new_latent: `[sequences, latent_size]` in the query's dtype. It is skipped if the length is 0 or the block is
            negative. The cache cannot be int8.
        new_rope_key: `[sequences, rope_size]`, stored with it.
    """
    _run(
        *(query, rope_query, cache, block_table, seq_lens, None, scale, True, None, None),
        *(cache_scale, None, None, out, lse, new_latent, new_rope_key),
    )
    return out


@dataclass
class AppendingMlaAttention(MlaCall):
    """An op of its own, so that a traced graph knows which calls leave the cache alone."""

    new_latent: Tensor
    new_rope_key: Tensor

    variants = ("infernel.compat._ops.appending_mla:PORTABLE",)
    writes = ("cache", "out", "lse")

    def steps(self) -> list[Call]:
        rows = self.new_latent, self.new_rope_key
        return [
            WriteLastTokens(*rows, self.cache, self.seq_lens, self.cache_scale, block_table=self.block_table),
            MlaAttention(*(getattr(self, field.name) for field in fields(MlaCall))),
        ]

    def is_empty(self) -> bool:
        return not self.seq_lens.shape[0]

    def check(self) -> None:
        super().check()
        for name in "query_starts", "rope_cache", "slot_scales":
            require(getattr(self, name) is None, name, "be None with new_latent", "a tensor")
        check_tensor("new_latent", self.new_latent, self.query.dtype, self.query.shape[::2])
        check_tensor("new_rope_key", self.new_rope_key, self.query.dtype, self.rope_query.shape[::2])

    def reference(self, precision: torch.dtype) -> None:
        for step in self.steps():
            step.reference(precision)


PORTABLE = Variant(name="portable", plan=lambda call, target, config: call.steps())

_run = define_op("appending_mla_attention", AppendingMlaAttention)
