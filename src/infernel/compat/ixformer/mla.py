"""ixformer's MLA decode."""

from torch import Tensor

from infernel import use_backend
from infernel.attention.mla.op import mla_attention
from infernel.compat._names import own_names
from infernel.compat._ops import extended
from infernel.compat.ixformer.mla_cache import first_head
from infernel.runtime.checks import check_tensor, require, require_tensor

__all__ = [
    "ref_vllm_paged_attention_mla",
    "ref_vllm_paged_attention_mla_int8",
    "vllm_paged_attention_mla",
    "vllm_paged_attention_mla_fused",
    "vllm_paged_attention_mla_int8",
]


@own_names
def vllm_paged_attention_mla(
    output: Tensor,
    query: Tensor,
    kv_cache: Tensor,
    scale: float,
    block_tables: Tensor,
    context_lens: Tensor,
    max_context_len: int,
    use_cuda_graph: bool = False,
) -> Tensor:
    """`mla_attention` on a joined query. Neither of the last two arguments is needed."""
    return mla_attention(*_parts(query, output), kv_cache, block_tables, context_lens, scale=scale, out=output)


@own_names
def vllm_paged_attention_mla_int8(
    output: Tensor,
    query: Tensor,
    query_scale: Tensor,
    kv_cache: Tensor,
    kv_cache_scale: Tensor,
    scale: float,
    block_tables: Tensor,
    context_lens: Tensor,
    max_context_len: int,
    use_cuda_graph: bool = False,
) -> Tensor:
    """`mla_attention` on a joined int8 query and an int8 cache."""
    batch = *_parts(query, output), kv_cache, block_tables, context_lens
    return mla_attention(*batch, scale=scale, slot_scales=kv_cache_scale, query_scales=query_scale, out=output)


@own_names
def vllm_paged_attention_mla_fused(
    output: Tensor,
    q_nope: Tensor,
    q_pe: Tensor,
    kv_cache: Tensor,
    scale: float,
    block_tables: Tensor,
    context_lens: Tensor,
    max_context_len: int,
    k_c_normed: Tensor | None = None,
    k_pe: Tensor | None = None,
    use_cuda_graph: bool = False,
) -> Tensor:
    """`mla_attention`, which first stores the new token at position `context_lens - 1` if one is given."""
    require_tensor("output", output)
    require((k_c_normed is None) == (k_pe is None), "k_pe", "come with k_c_normed", "only one of them")
    rope_key = None if k_pe is None else first_head("k_pe", k_pe)
    batch = q_nope, q_pe, kv_cache, block_tables, context_lens
    return extended.mla_attention(*batch, scale=scale, new_latent=k_c_normed, new_rope_key=rope_key, out=output)


def ref_vllm_paged_attention_mla(
    output: Tensor,
    query: Tensor,
    kv_cache: Tensor,
    scale: float,
    block_tables: Tensor,
    context_lens: Tensor,
    max_context_len: int,
) -> Tensor:
    with use_backend("torch"):
        return vllm_paged_attention_mla(output, query, kv_cache, scale, block_tables, context_lens, max_context_len)


def ref_vllm_paged_attention_mla_int8(
    output: Tensor,
    query: Tensor,
    query_scale: Tensor,
    kv_cache: Tensor,
    kv_cache_scale: Tensor,
    scale: float,
    block_tables: Tensor,
    context_lens: Tensor,
    max_context_len: int,
) -> Tensor:
    with use_backend("torch"):
        return vllm_paged_attention_mla_int8(
            output, query, query_scale, kv_cache, kv_cache_scale, scale, block_tables, context_lens, max_context_len
        )


def _parts(query: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
    """The output's width says where the latent part ends."""
    for name, tensor in ("query", query), ("output", output):
        require_tensor(name, tensor)
        check_tensor(name, tensor, None, ["batch", "heads", "size"])
    return query[..., : output.shape[2]], query[..., output.shape[2] :]
