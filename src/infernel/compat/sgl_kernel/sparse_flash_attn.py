"""`sgl_kernel.sparse_flash_attn`: vertical and slash sparse attention."""

from typing import Any

import torch
from torch import Tensor

from infernel.attention.sparse.index import BLOCK_SIZE, SparseIndex
from infernel.attention.sparse.op import sparse_attention
from infernel.compat._ops import extended
from infernel.compat.sgl_kernel._ops import RAW
from infernel.runtime.checks import FLOATS, check_tensor, require, require_tensor

__all__ = [
    "convert_vertical_slash_indexes",
    "convert_vertical_slash_indexes_mergehead",
    "mha_fwd_sparse",
    "mha_varlen_fwd_sparse",
    "sparse_attn_func",
    "sparse_attn_varlen_func",
]

_INDEX = "Tensor(a!) block_count, Tensor(b!) block_offset, Tensor(c!) column_count, Tensor(d!) column_index"
_LINES = "Tensor q_seqlens, Tensor kv_seqlens, Tensor vertical_indexes, Tensor slash_indexes"
_SIZES = "int context_size, int block_size_M, int block_size_N, bool causal"
# The original also marks `q` as written, though it never is.
_ATTEND = (
    "Tensor q, Tensor k, Tensor v, Tensor block_count, Tensor block_offset, Tensor column_count, "
    "Tensor column_index, Tensor(a!)? out"
)
_OPTIONS = "bool is_causal, float softcap, bool return_softmax, Generator? gen"


def convert_vertical_slash_indexes(
    q_seqlens: Tensor,
    kv_seqlens: Tensor,
    vertical_indexes: Tensor,
    slash_indexes: Tensor,
    context_size: int,
    block_size_M: int,
    block_size_N: int,
    causal: bool = True,
) -> SparseIndex:
    """`vertical_slash_index`. The two block sizes must be equal."""
    lines = q_seqlens, kv_seqlens, vertical_indexes, slash_indexes
    return _convert(None, *lines, None, None, context_size, block_size_M, block_size_N, causal)


def convert_vertical_slash_indexes_mergehead(
    q_seqlens: Tensor,
    kv_seqlens: Tensor,
    vertical_indexes: Tensor,
    slash_indexes: Tensor,
    vertical_indices_count: Tensor,
    slash_indices_count: Tensor,
    context_size: int,
    block_size_M: int,
    block_size_N: int,
    causal: bool = True,
) -> SparseIndex:
    """`vertical_slash_index`, with each head using only its first lines."""
    lines = q_seqlens, kv_seqlens, vertical_indexes, slash_indexes, vertical_indices_count, slash_indices_count
    return _convert(None, *lines, context_size, block_size_M, block_size_N, causal)


@RAW.define(f"convert_vertical_slash_indexes({_INDEX}, {_LINES}, {_SIZES}) -> ()")
def _raw_convert(*arguments: Any) -> None:
    _raw_convert_mergehead(*arguments[:8], None, None, *arguments[8:])


@RAW.define(
    f"convert_vertical_slash_indexes_mergehead({_INDEX}, {_LINES}, Tensor vertical_indices_count, "
    f"Tensor slash_indices_count, {_SIZES}) -> ()"
)
def _raw_convert_mergehead(*arguments: Any) -> None:
    _convert(SparseIndex(*arguments[:4]), *arguments[4:])


def _convert(
    out: SparseIndex | None,
    q_seqlens: Tensor,
    kv_seqlens: Tensor,
    verticals: Tensor,
    slashes: Tensor,
    vertical_counts: Tensor | None,
    slash_counts: Tensor | None,
    context_size: int,
    block_size_M: int,
    block_size_N: int,
    causal: bool,
) -> SparseIndex:
    require(block_size_N == block_size_M, "block_size_N", f"equal block_size_M, {block_size_M}", block_size_N)
    options: dict[str, Any] = {"vertical_counts": vertical_counts, "slash_counts": slash_counts, "out": out}
    return extended.vertical_slash_index(
        verticals, slashes, q_seqlens, kv_seqlens, context_size, causal=causal, block_size=block_size_M, **options
    )


def _allocate(q: Tensor, v: Tensor, out: Tensor | None) -> list[Tensor]:
    """The output and a head-major log-sum-exp."""
    out = q.new_empty((*q.shape[:-1], v.shape[-1])) if out is None else out
    return [out, q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=torch.float32)]


def _fake(*arguments: Any) -> list[Tensor]:
    return _allocate(arguments[0], arguments[2], arguments[7])


def _prepare(
    q: Tensor, v: Tensor, out: Tensor | None, leading: list[str], dropout: float, softmax: bool
) -> list[Tensor]:
    if dropout or softmax:
        raise NotImplementedError(f"dropout must be 0 and return_softmax False, got {dropout} and {softmax}")
    require_tensor("q", q)
    require_tensor("v", v)
    check_tensor("q", q, FLOATS, [*leading, "heads", "head_size"])
    return _allocate(q, v, out)


@RAW.define(
    f"fwd_sparse({_ATTEND}, Tensor? alibi_slopes, float p_dropout, float softmax_scale, {_OPTIONS}) -> Tensor[]", _fake
)
def mha_fwd_sparse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_count: Tensor,
    block_offset: Tensor,
    column_count: Tensor,
    column_index: Tensor,
    out: Tensor | None,
    alibi_slopes: Tensor | None,
    p_dropout: float,
    softmax_scale: float | None,
    is_causal: bool,
    softcap: float,
    return_softmax: bool,
    gen: torch.Generator | None,
) -> list[Tensor]:
    """`sparse_attention` on a padded batch. It returns the output and the log-sum-exp, `[batch, heads, queries]`."""
    out, lse = _prepare(q, v, out, ["batch", "queries"], p_dropout, return_softmax)
    index = SparseIndex(block_count, block_offset, column_count, column_index)
    options = _options(softmax_scale, is_causal, softcap, alibi_slopes)
    sparse_attention(q, k, v, index, out=out, lse=lse.mT, **options)
    return [out, lse]


@RAW.define(
    f"varlen_fwd_sparse({_ATTEND}, Tensor cu_seqlens_q, Tensor cu_seqlens_k, Tensor? seqused_k, Tensor? alibi_slopes, "
    f"int max_seqlen_q, int max_seqlen_k, float p_dropout, float softmax_scale, bool zero_tensors, {_OPTIONS}) "
    "-> Tensor[]",
    _fake,
)
def mha_varlen_fwd_sparse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_count: Tensor,
    block_offset: Tensor,
    column_count: Tensor,
    column_index: Tensor,
    out: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_k: Tensor | None,
    alibi_slopes: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    p_dropout: float,
    softmax_scale: float | None,
    zero_tensors: bool,
    is_causal: bool,
    softcap: float,
    return_softmax: bool,
    gen: torch.Generator | None,
) -> list[Tensor]:
    """`sparse_attention` on a packed batch. It returns the output and the log-sum-exp, `[heads, tokens]`."""
    out, lse = _prepare(q, v, out, ["tokens"], p_dropout, return_softmax)
    index = SparseIndex(block_count, block_offset, column_count, column_index)
    if block_count.ndim == 3:
        most = block_count.shape[2] * BLOCK_SIZE
        fits = min(max_seqlen_q, len(q)) <= most
        require(fits, "max_seqlen_q", f"be at most the {most} that block_count covers", max_seqlen_q)
    if zero_tensors:
        out.zero_()
        lse.fill_(-torch.inf)
    options = _options(softmax_scale, is_causal, softcap, alibi_slopes)
    sparse_attention(q, k, v, index, cu_seqlens_q, cu_seqlens_k, seq_lens=seqused_k, out=out, lse=lse.mT, **options)
    return [out, lse]


def _options(scale: float | None, causal: bool, softcap: float, alibi_slopes: Tensor | None) -> dict[str, Any]:
    return {"scale": scale, "causal": causal, "softcap": softcap or None, "alibi_slopes": alibi_slopes}


def sparse_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_count: Tensor,
    block_offset: Tensor,
    column_count: Tensor,
    column_index: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`mha_fwd_sparse`. It is always deterministic, and like the original never returns probabilities."""
    index = block_count, block_offset, column_count, column_index
    out, lse = mha_fwd_sparse(
        q, k, v, *index, out, alibi_slopes, dropout_p, softmax_scale, causal, softcap, False, None
    )
    return (out, lse) if return_softmax_lse else out


def sparse_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_count: Tensor,
    block_offset: Tensor,
    column_count: Tensor,
    column_index: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`mha_varlen_fwd_sparse`, with the same remarks as `sparse_attn_func`."""
    out, lse = mha_varlen_fwd_sparse(
        *(q, k, v, block_count, block_offset, column_count, column_index, out, cu_seqlens_q, cu_seqlens_k, None),
        *(alibi_slopes, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, False, causal, softcap, False, None),
    )
    return (out, lse) if return_softmax_lse else out
