"""Decode attention that also reports each fixed partition of the keys, as vLLM's `paged_attention_v2` does."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from infernel.attention.paged.call import BlockSparsity, PagedCall, listed_sparsity, split_scale
from infernel.attention.paged.op import PagedAttention
from infernel.attention.paged.reference import score
from infernel.runtime.bounds import Bound, Bounds
from infernel.runtime.call import Call
from infernel.runtime.checks import check_tensor, require
from infernel.runtime.op import define_op
from infernel.runtime.plan import ceil_div

PARTITION_SIZE = 512


def partitioned_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    max_logits: Tensor,
    exp_sums: Tensor,
    partial_out: Tensor,
    out: Tensor,
    *,
    scale: float | None = None,
    alibi_slopes: Tensor | None = None,
    sparsity: BlockSparsity | None = None,
    key_scale: Tensor | float = 1.0,
    value_scale: Tensor | float = 1.0,
) -> None:
    """`paged_attention` for one query a sequence, by way of its results over each 512 keys. It allocates nothing.

    Partitions past a sequence's length are not written, and keys past the last partition are not seen. One with no
    visible key gets the lowest fp32 number, a sum of 0 and zeros. The other arguments are `paged_attention`'s.

    Args:
        max_logits: Contiguous fp32 `[sequences, heads, partitions]`: receives each partition's largest logit.
        exp_sums: Likewise: receives the sum of `exp(logit - max_logit)`.
        partial_out: Contiguous `[sequences, heads, partitions, head_size]` in the query's dtype: receives attention
            over that partition alone.
    """
    _run(
        *(query, key_cache, value_cache, block_table, seq_lens, max_logits, exp_sums, partial_out, out, scale),
        *(alibi_slopes, listed_sparsity(sparsity), key_scale, value_scale),
    )


@dataclass
class PartitionedAttention(Call):
    query: Tensor
    key_cache: Tensor
    value_cache: Tensor
    block_table: Tensor
    seq_lens: Tensor
    max_logits: Tensor
    exp_sums: Tensor
    partial_out: Tensor
    out: Tensor
    scale: float | None
    alibi_slopes: Tensor | None
    sparsity: list[int] | None
    key_scale: Tensor | float
    value_scale: Tensor | float

    variants = ("infernel.compat._ops.partitioned_kernel:PORTABLE",)
    writes = ("max_logits", "exp_sums", "partial_out", "out")

    def whole(self) -> PagedAttention:
        shared = {name: value for name, value in vars(self).items() if name in PagedCall.__annotations__}
        return PagedAttention(
            **shared, query_starts=None, window=None, softcap=None, sqrt_alibi=False, sinks=None, lse=None
        )

    def is_empty(self) -> bool:
        return not self.query.shape[0]

    def check(self) -> None:
        for name in "key_scale", "value_scale":
            require(split_scale(getattr(self, name))[1] is None, name, "be the same for every sequence", "a matrix")
        self.whole().check()
        check_tensor("max_logits", self.max_logits, torch.float32, [*self.query.shape[:2], "partitions"])
        check_tensor("exp_sums", self.exp_sums, torch.float32, self.max_logits.shape)
        check_tensor("partial_out", self.partial_out, self.query.dtype, [*self.max_logits.shape, self.out.shape[2]])
        for name in "max_logits", "exp_sums", "partial_out":
            tensor = getattr(self, name)
            require(tensor.is_contiguous(), name, "be contiguous", f"strides {tensor.stride()}")

    def bounds(self) -> Bounds:
        yield Bound("seq_lens", self.seq_lens, 0, self.max_logits.shape[2] * PARTITION_SIZE, "the partitions' keys")
        yield from self.whole().bounds()

    def reference(self, precision: torch.dtype) -> None:
        lowest = torch.finfo(torch.float32).min
        if not self.max_logits.shape[2] or not self.block_table.shape[1]:
            self.out.zero_()
            return
        for rows, logits, values, _ in score(self.whole(), precision):
            count = min(ceil_div(values.shape[2], PARTITION_SIZE), self.max_logits.shape[2])
            padding = count * PARTITION_SIZE - values.shape[2]
            logits = F.pad(logits[:, :, 0], (0, padding), value=-torch.inf).unflatten(-1, (count, PARTITION_SIZE))
            values = F.pad(values, (0, 0, 0, padding)).unflatten(2, (count, PARTITION_SIZE))
            maxes = logits.amax(-1).clamp(min=lowest)
            weights = (logits - maxes[..., None]).exp()
            sums = weights.sum(-1)
            parts = torch.einsum("shgpk,shpkd->shgpd", weights, values) / sums.clamp(min=1)[..., None]
            shares = sums * (maxes - maxes.amax(-1, keepdim=True)).exp()
            merged = (shares[..., None] * parts).sum(-2) / shares.sum(-1, keepdim=True).clamp(min=1)
            self.out[rows] = merged.flatten(1, 2).to(self.out.dtype)
            starts = torch.arange(count, device=rows.device) * PARTITION_SIZE
            member, partition = (starts < self.seq_lens[rows, None]).nonzero(as_tuple=True)
            for target, result in (self.max_logits, maxes), (self.exp_sums, sums), (self.partial_out, parts):
                target[rows[member], :, partition] = result.flatten(1, 2)[member, :, partition].to(target.dtype)


_run = define_op("partitioned_attention", PartitionedAttention)
