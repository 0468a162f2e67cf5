"""Native ops with the further options that only the compatibility modules need. None of this is public.

Each function takes all that its namesake in `infernel` does, and runs the same registered op. The catalogue lists
these forms, so that the options are checked, compiled and timed with the rest.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from infernel.attention.mla import op as mla
from infernel.attention.sparse.index import BLOCK_SIZE, SparseIndex, allocate_index, require_index, run_index
from infernel.cache.write import run_write
from infernel.compat._ops.appending_mla import append_and_attend
from infernel.quant.absmax import E4M3, RANGES, allocate, run_quantize
from infernel.rope.rotary import CosSinTable, run_rope, run_rope_and_write, section_list, split_table
from infernel.runtime.checks import require, require_tensor


def apply_rope(
    query: Tensor,
    key: Tensor | None,
    cos_sin: CosSinTable,
    positions: Tensor | None,
    *,
    interleaved: bool = False,
    offsets: Tensor | None = None,
    long_start: int | None = None,
    long_offset: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-6,
    query_out: Tensor | None = None,
    key_out: Tensor | None = None,
    sections: Sequence[int] | None = None,
    interleave_sections: bool = False,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    weight_offset: float = 0.0,
) -> None:
    """With ixformer's shifted positions and key norm, and SGLang's separate results.

    Args:
        offsets: `[tokens]`, int32 or int64, added to the positions. They choose among stacked tables.
        long_start: The row at which Phi's long-context table starts. It is added to every position if any of
            them exceeds it, which takes one more small launch to find out.
        long_offset: Overrides that test. One element or `[tokens]`: a bool says whether to add `long_start`, and
            an int32 or int64 is added in its place.
        norm_weight: `[head_size]`. With it, each key head goes through a layer norm after the rotation.
        norm_bias: `[head_size]`, that norm's bias.
        eps: Added to that norm's variance.
        query_out: Like `query`. If given, it receives the whole result, and `query` is only read.
        key_out: Likewise for `key`.
    """
    run_rope(
        *(query, key, *split_table(cos_sin), positions, interleaved, offsets, long_start, long_offset),
        *(norm_weight, norm_bias, eps, query_out, key_out),
        *(section_list(sections), interleave_sections, query_weight, key_weight, weight_offset),
    )


def write_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor | None = None,
    *,
    block_table: Tensor | None = None,
    seq_lens: Tensor | None = None,
    prompt_starts: Tensor | None = None,
    max_length: int | None = None,
    key_scale: Tensor | float = 1.0,
    value_scale: Tensor | float = 1.0,
) -> None:
    """With ColossalAI's block table and lengths in place of `slots`. Token `s` is then the last of sequence `s`.

    Args:
        block_table: `[sequences, max_blocks]`, int32 or int64. A token is skipped if the table has no entry for
            it, or one that is not a block of the cache.
        seq_lens: `[sequences]`, int32 or int64, with the new tokens counted. An empty sequence is skipped.
        prompt_starts: `[sequences + 1]`, int32 or int64, ascending. With it whole sequences are stored: token
            `prompt_starts[s] + j` goes to position `j < seq_lens[s]`. They must not overlap, but may leave gaps.
        max_length: Positions from here on are skipped.
    """
    run_write(
        *(key, value, key_cache, value_cache, slots, key_scale, value_scale),
        *(block_table, seq_lens, prompt_starts, max_length),
    )


def rope_and_write_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos_sin: CosSinTable,
    positions: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor | None = None,
    *,
    block_table: Tensor | None = None,
    seq_lens: Tensor | None = None,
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
    """With the `block_table` and `seq_lens` of `write_cache` above, and one sequence for each token."""
    run_rope_and_write(
        *(query, key, value, *split_table(cos_sin), positions, key_cache, value_cache, slots),
        *(block_table, seq_lens, interleaved, key_scale, value_scale),
        *(section_list(sections), interleave_sections, query_weight, key_weight, weight_offset, eps),
    )


def mla_attention(
    query: Tensor,
    rope_query: Tensor,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    new_latent: Tensor | None = None,
    new_rope_key: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """With ixformer's write of the token being decoded: see `append_and_attend`."""
    batch = query, rope_query, cache, block_table, seq_lens
    if new_latent is not None and new_rope_key is not None:
        return append_and_attend(*batch, new_latent, new_rope_key, **options)
    require(new_latent is new_rope_key, "new_rope_key", "come with new_latent", "only one of them")
    return mla.mla_attention(*batch, **options)


def quantize(
    x: Tensor,
    dtype: torch.dtype = E4M3,
    group_size: int | None = None,
    *,
    min_peak: float = 0.0,
    limits: tuple[float, float] | None = None,
    truncate: bool = False,
    power_of_two: bool = False,
    out: Tensor | None = None,
    scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """With the settings of SGLang's group quantizers.

    Args:
        min_peak: The least that `max(abs(x))` counts as, which keeps the scale of a group of zeros above 0.
        limits: `(low, high)`, in place of the range of `dtype`.
        truncate: Round int8 codes toward zero, instead of to nearest even.
    """
    require_tensor("x", x)
    out, scales = allocate(x, x.shape, dtype, group_size, out, scales)
    low, high = RANGES[dtype] if limits is None else limits
    run_quantize(x, out, scales, group_size, power_of_two, min_peak, low, high, truncate)
    return out, scales


def vertical_slash_index(
    verticals: Tensor,
    slashes: Tensor,
    query_lens: Tensor,
    seq_lens: Tensor,
    max_queries: int,
    *,
    causal: bool = True,
    vertical_counts: Tensor | None = None,
    slash_counts: Tensor | None = None,
    block_size: int = BLOCK_SIZE,
    out: SparseIndex | None = None,
) -> SparseIndex:
    """With any `block_size`, as SGLang's converters take. `sparse_attention` reads only lists made with 64."""
    if out is None:
        out = allocate_index(verticals, slashes, max_queries, block_size)
    require_index("out", out)
    lines = verticals, slashes, query_lens, seq_lens
    run_index(*lines, max_queries, causal, vertical_counts, slash_counts, block_size, *out)
    return out
