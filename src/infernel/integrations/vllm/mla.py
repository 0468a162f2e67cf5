"""MLA: absorbed for decodes, and unabsorbed for prefills, whose cached context vLLM expands in chunks."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import (
    MLAAttention,
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.registry import register_backend

import infernel
from infernel.integrations.vllm.attention import FP8_CACHES, MAX_HEAD_SIZE, Backend, Schedules
from infernel.integrations.vllm.families import Coverage
from infernel.integrations.vllm.rehearsal import size_classes
from infernel.integrations.vllm.selection import why_not

SCHEDULES = "infernel_schedules"
"""An attribute that we add to vLLM's metadata of a step."""


class MlaPrefill(MLAPrefillBackend):
    supported_dtypes: ClassVar = Backend.supported_dtypes

    @staticmethod
    def get_name() -> str:
        return "INFERNEL"

    @classmethod
    def supports_mla_dimensions(cls, sizes: Any) -> bool:
        return max(sizes.qk_nope_head_dim + sizes.qk_rope_head_dim, sizes.v_head_dim) <= MAX_HEAD_SIZE

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self, q: Tensor, k: Tensor, v: Tensor, return_softmax_lse: bool, out: Any = None, output_scale: None = None
    ) -> Any:
        return self.attend(q, k, v, self._prefill_metadata.query_start_loc, None, return_softmax_lse, out)

    def run_prefill_context_chunk(self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Any = None) -> Any:
        return self.attend(q, k, v, chunk.query_start_loc, chunk.cu_seq_lens, True, out)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, context_starts: Tensor | None, has_lse: bool, out: Any
    ) -> Any:
        """vLLM's LSE is `[heads, tokens]`."""
        lse = q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32) if has_lse else None
        options: dict[str, Any] = {"scale": self.scale, "out": out, "lse": None if lse is None else lse.T}
        out = infernel.varlen_attention(q, k, v, starts, context_starts, causal=context_starts is None, **options)
        return (out, lse) if has_lse else out


class MlaBuilder(MLACommonMetadataBuilder[MLACommonMetadata]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.UNIFORM
    supports_draft_decode_metadata_update = True

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        vars(metadata).pop(SCHEDULES, None)


class MlaImpl(MLACommonImpl[MLACommonMetadata]):
    supports_pcp = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.supports_quant_query_input = False

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel():
            cache, scale = self._cache(kv_cache, 1.0 if skip_scale else k_scale)
            infernel.write_mla_cache(kv_c_normed, k_pe.squeeze(1), cache, slot_mapping.flatten(), cache_scale=scale)

    def forward_mqa(self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any) -> tuple[Tensor, None]:
        query, rope_query = q if isinstance(q, tuple) else q.split([self.kv_lora_rank, self.qk_rope_head_dim], -1)
        batch, requests = attn_metadata.decode, attn_metadata.num_decodes
        starts = None if query.shape[0] == requests else attn_metadata.query_start_loc[: requests + 1]
        cache, scale = self._cache(kv_c_and_k_pe_cache, layer._k_scale)
        operands = query, rope_query, cache, batch.block_table, batch.seq_lens, starts
        schedule = vars(attn_metadata).setdefault(SCHEDULES, Schedules()).of(layer)
        return infernel.mla_attention(*operands, scale=self.scale, cache_scale=scale, schedule=schedule), None

    def _cache(self, cache: Tensor, scale: Tensor | float) -> tuple[Tensor, Tensor | float]:
        is_fp8 = self.kv_cache_dtype in FP8_CACHES
        return (cache.view(FP8_CACHES[self.kv_cache_dtype]), scale) if is_fp8 else (cache, 1.0)


class MlaBackend(MLACommonBackend):
    supported_dtypes: ClassVar = Backend.supported_dtypes
    supported_kv_cache_dtypes: ClassVar = ["auto", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return "INFERNEL_MLA"

    @staticmethod
    def get_impl_cls() -> type[MlaImpl]:
        return MlaImpl

    @staticmethod
    def get_builder_cls() -> type[MlaBuilder]:
        return MlaBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return 64

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [256 + 64, 512 + 64]


def register() -> None:
    register_backend(MlaBackend.get_name(), ".".join(MlaBackend.full_cls_name()))


def describe(module: Any) -> Coverage | None:
    if not isinstance(module, MLAAttention):
        return None
    if not isinstance(module.impl, MlaImpl):
        return Coverage("MLA", why_not(MlaBackend))
    return Coverage("MLA" if isinstance(module.prefill_backend, MlaPrefill) else "MLA decode (stock's prefill)")


def rehearse(module: Any, tokens: int) -> None:
    """A dummy run has no cached context, and takes its short requests for decodes."""
    if not isinstance(prefill := getattr(module, "prefill_backend", None), MlaPrefill):
        return
    config, plain, rope = prefill.vllm_config, prefill.qk_nope_head_dim, prefill.qk_rope_head_dim
    place = {"dtype": config.model_config.dtype, "device": module._k_scale.device}

    def rows(count: int, size: int) -> Tensor:
        return torch.empty(count, prefill.num_heads, size, **place)

    query = rows(tokens, plain + rope)
    for keys in 1, tokens, MlaBuilder.determine_chunked_prefill_workspace_size(config):
        key, value = rows(keys, plain + rope), rows(keys, plain + prefill.v_head_dim)[..., plain:]
        for requests in size_classes(min(tokens, config.scheduler_config.max_num_seqs)):
            starts = query.new_zeros(requests + 1, dtype=torch.int32)
            prefill.attend(query, key, value, starts, starts, True, None)
            for has_lse in (False, True) if keys == tokens else ():
                prefill.attend(query, key, value, starts, None, has_lse, None)
