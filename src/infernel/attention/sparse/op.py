"""Prefill attention over listed blocks and columns of keys."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from infernel.attention.limits import MAX_ELEMENTS, MAX_HEAD_SIZE, effective_softcap
from infernel.attention.sparse.index import BLOCK_SIZE, SparseIndex, check_index, require_index
from infernel.runtime.bounds import Bound, Bounds, ascending
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, INDICES, check_tensor, require, require_tensor
from infernel.runtime.op import define_op
from infernel.runtime.plan import ceil_div


def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    index: SparseIndex,
    query_starts: Tensor | None = None,
    key_starts: Tensor | None = None,
    *,
    seq_lens: Tensor | None = None,
    scale: float | None = None,
    causal: bool = True,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
) -> Tensor:
    """Attention of each sequence's last tokens over the keys that `index` lists for them. No other key is read.

    Logits, sums and rounding are as in `paged_attention`. Listed keys outside the sequence are skipped, and a key
    that is listed twice counts twice.

    Args:
        query: `[sequences, queries, heads, head_size]`, or packed as `[tokens, heads, head_size]`. fp16, bf16 or
            fp32, with a head size of up to 256.
        key: `[sequences, keys, kv_heads, head_size]` in the same dtype, or packed likewise.
        value: Like `key`, and it may have its own head size.
        index: For each query head. Packed queries past its last row are not written.
        query_starts: If packed: `[sequences + 1]`, int32 or int64, ascending, as in `paged_attention`.
        key_starts: If packed: likewise for the keys.
        seq_lens: `[sequences]`, int32 or int64, if a sequence uses only its first keys.
        scale: `head_size ** -0.5` by default.
        causal: Whether listed keys after a query's own position are hidden from it.
        softcap: As in `paged_attention`.
        alibi_slopes: `[heads]` or `[sequences, heads]`.
        out: Like `query`, with the values' head size. Allocated if absent.
        lse: fp32, shaped like `query` without its last dimension. If given, it receives the natural log of the
            softmax's denominator.
    """
    require_index("index", index)
    if out is None:
        require_tensor("query", query)
        require_tensor("value", value)
        out = query.new_empty((*query.shape[:-1], *value.shape[-1:]))
    _run(query, key, value, *index, query_starts, key_starts, seq_lens, scale, causal, softcap, alibi_slopes, out, lse)
    return out


@dataclass
class SparseAttention(Call):
    query: Tensor
    key: Tensor
    value: Tensor
    block_counts: Tensor
    block_starts: Tensor
    column_counts: Tensor
    columns: Tensor
    query_starts: Tensor | None
    key_starts: Tensor | None
    seq_lens: Tensor | None
    scale: float | None
    causal: bool
    softcap: float | None
    alibi_slopes: Tensor | None
    out: Tensor
    lse: Tensor | None

    variants = ("infernel.attention.sparse.portable_kernel:PORTABLE",)
    writes = ("out", "lse")
    unbounded = ("block_starts", "columns")

    def __post_init__(self) -> None:
        self.softcap = effective_softcap(self.softcap)

    @property
    def index(self) -> SparseIndex:
        return SparseIndex(self.block_counts, self.block_starts, self.column_counts, self.columns)

    @property
    def logit_scale(self) -> float:
        return self.query.shape[-1] ** -0.5 if self.scale is None else self.scale

    def is_empty(self) -> bool:
        return not self.block_counts.numel()

    def check(self) -> None:
        is_packed = self.query_starts is not None
        require(is_packed == (self.key_starts is not None), "key_starts", "come with query_starts", "only one of them")
        leading = ["tokens"] if is_packed else ["sequences", "queries"]
        check_tensor("query", self.query, FLOATS, [*leading, "heads", "head_size"])
        (*_, heads, head_size), dtype = self.query.shape, self.query.dtype
        batch: list[int | str] = [] if is_packed else [self.query.shape[0]]
        check_tensor("key", self.key, dtype, [*batch, "keys", "kv_heads", head_size])
        check_tensor("value", self.value, dtype, [*self.key.shape[:-1], "head_size"])
        kv_heads = self.key.shape[-2]
        require(kv_heads and heads % kv_heads == 0, "query", f"have a multiple of the {kv_heads} KV heads", heads)
        for name, size in ("key", head_size), ("value", self.value.shape[-1]):
            require(0 < size <= MAX_HEAD_SIZE, name, f"have a head size from 1 to {MAX_HEAD_SIZE}", size)
        check_index(self.index, [*(batch or ["sequences"]), heads, "rows"], "max_blocks", "max_columns")
        sequences, _, rows = self.block_counts.shape
        needed = 0 if is_packed else ceil_div(self.query.shape[1], BLOCK_SIZE)
        require(rows >= needed, "block_counts", f"have {needed} rows, one for each {BLOCK_SIZE} queries", rows)
        check_tensor("query_starts", self.query_starts, INDICES, [sequences + 1])
        check_tensor("key_starts", self.key_starts, INDICES, [sequences + 1])
        check_tensor("seq_lens", self.seq_lens, INDICES, [sequences])
        if self.alibi_slopes is not None:
            check_tensor(
                "alibi_slopes", self.alibi_slopes, FLOATS, [sequences, heads][-max(1, self.alibi_slopes.ndim) :]
            )
        check_tensor("out", self.out, dtype, [*self.query.shape[:-1], self.value.shape[-1]])
        check_tensor("lse", self.lse, torch.float32, self.query.shape[:-1])
        require(self.softcap is None or self.softcap > 0, "softcap", "be positive or None", self.softcap)

    def bounds(self) -> Bounds:
        yield from ascending("query_starts", self.query_starts, self.query.shape[0], "query")
        yield from ascending("key_starts", self.key_starts, self.key.shape[0], "key")
        keys = self.key.shape[1] if self.key_starts is None else self.key_starts.diff()
        yield Bound("seq_lens", self.seq_lens, 0, keys, "the sequence's keys")
        queries = self.query.shape[1] if self.query_starts is None else self.query_starts.diff().view(-1, 1, 1)
        is_row = torch.arange(self.block_counts.shape[2], device=self.query.device) * BLOCK_SIZE < queries
        yield Bound("block_counts", self.block_counts, 0, self.block_starts.shape[3], "the list's room", is_row)
        yield Bound("column_counts", self.column_counts, 0, self.columns.shape[3], "the list's room", is_row)

    def reference(self, precision: torch.dtype) -> None:
        heads, rows = self.block_counts.shape[1:]
        listed = BLOCK_SIZE * _longest(*self.index[:2]) + _longest(*self.index[2:])
        step = max(1, MAX_ELEMENTS // max(1, heads * listed * MAX_HEAD_SIZE))
        for sequence, own_queries, own_keys in self._sequences():
            used_rows = min(rows, ceil_div(len(self.query[own_queries]), BLOCK_SIZE))
            for first in range(0, used_rows, step):
                self._attend(sequence, own_queries, own_keys, slice(first, min(first + step, used_rows)), precision)

    def _sequences(self) -> Iterator[tuple[int, int | slice, int | slice]]:
        """Each sequence, with what selects its queries and its keys."""
        if self.query_starts is None or self.key_starts is None:
            yield from ((sequence, sequence, sequence) for sequence in range(self.query.shape[0]))
        else:
            spans = zip(pairwise(self.query_starts.tolist()), pairwise(self.key_starts.tolist()), strict=True)
            yield from ((sequence, slice(*queries), slice(*keys)) for sequence, (queries, keys) in enumerate(spans))

    def _attend(
        self, sequence: int, own_queries: int | slice, own_keys: int | slice, rows: slice, precision: torch.dtype
    ) -> None:
        query, keys, values = self.query[own_queries], self.key[own_keys], self.value[own_keys]
        heads, device = query.shape[1], query.device
        length = len(keys) if self.seq_lens is None else int(self.seq_lens[sequence])
        key, is_listed = _listed_keys(SparseIndex(*(tensor[sequence, :, rows] for tensor in self.index)))
        span = slice(rows.start * BLOCK_SIZE, rows.stop * BLOCK_SIZE)
        position = (torch.arange(span.start, span.stop, device=device) + length - len(query)).view(-1, BLOCK_SIZE, 1)
        is_listed &= (key >= 0) & (key < min(length, len(keys)))
        if self.causal:
            is_listed &= key <= position[:, -1]
        kv_head = (torch.arange(heads, device=device) // (heads // keys.shape[1])).view(-1, 1, 1).expand_as(key)
        gathered = [key.new_zeros((*key.shape, source.shape[2]), dtype=precision) for source in (keys, values)]
        for target, source in zip(gathered, (keys, values), strict=True):
            target[is_listed] = source[key[is_listed], kv_head[is_listed]].to(precision)
        count = len(query[span])
        tiles = F.pad(query[span].to(precision).transpose(0, 1), (0, 0, 0, -count % BLOCK_SIZE))
        logits = tiles.unflatten(1, (-1, BLOCK_SIZE)) @ gathered[0].mT * self.logit_scale
        if self.softcap is not None:
            logits.div_(self.softcap).tanh_().mul_(self.softcap)
        distance = position - key[:, :, None]
        if self.alibi_slopes is not None:
            slopes = self.alibi_slopes if self.alibi_slopes.ndim == 1 else self.alibi_slopes[sequence]
            logits -= slopes.to(precision).view(-1, 1, 1, 1) * distance.abs()
        hidden = ~is_listed[:, :, None] | ((distance < 0) & bool(self.causal))
        logits.masked_fill_(hidden, -torch.inf)
        result = logits.softmax(-1).masked_fill_(hidden, 0) @ gathered[1]
        self.out[own_queries][span] = result.flatten(1, 2).transpose(0, 1)[:count]
        if self.lse is not None:
            self.lse[own_queries][span] = logits.logsumexp(-1).flatten(1).T[:count]


def _longest(counts: Tensor, lists: Tensor) -> int:
    return int(counts.max().clamp(0, lists.shape[-1])) if counts.numel() else 0


def _listed_keys(index: SparseIndex) -> tuple[Tensor, Tensor]:
    """The keys of each row's blocks and then its columns, and which of them lie within the counts."""
    keys, is_listed = [], []
    for counts, starts, size in (index.block_counts, index.block_starts, BLOCK_SIZE), (*index[2:], 1):
        place = torch.arange(_longest(counts, starts) * size, device=starts.device)
        keys.append(starts[..., place // size] + place % size)
        is_listed.append(place // size < counts[..., None])
    return torch.cat(keys, -1), torch.cat(is_listed, -1)


_run = define_op("sparse_attention", SparseAttention)
