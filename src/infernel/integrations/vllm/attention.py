"""Attention over the paged cache, and that of text encoders, which has none."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
)
from vllm.v1.attention.backends.registry import register_backend

import infernel
from infernel.integrations.vllm.families import Coverage
from infernel.integrations.vllm.rehearsal import is_rehearsing, size_classes
from infernel.integrations.vllm.selection import keep_gemma4_open, why_not

MAX_HEAD_SIZE = 512
FP8_CACHES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
ENCODERS = AttentionType.ENCODER, AttentionType.ENCODER_ONLY


@dataclass
class Schedules:
    """Of one step."""

    schedule: infernel.AttentionSchedule = field(default_factory=infernel.AttentionSchedule)
    attended: set[int] = field(default_factory=set)

    def of(self, layer: Any) -> infernel.AttentionSchedule:
        """A layer that comes again begins another pass: a capture after its warm-up, or a draft's next step."""
        if id(layer) in self.attended:
            self.schedule, self.attended = infernel.AttentionSchedule(), set()
        self.attended.add(id(layer))
        return self.schedule


@dataclass
class Metadata:
    """It holds the runner's own buffers, so a CUDA graph sees each step's values. vLLM reads some fields by name."""

    num_actual_tokens: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    is_decode: bool
    """Each request has one token, also in any replay."""
    schedules: Schedules = field(default_factory=Schedules)

    def with_fewer_requests(self) -> Iterator["Metadata"]:
        """A dummy run spreads its tokens over all the requests that it can, where traffic may have any number."""
        for count in size_classes(len(self.seq_lens)):
            starts, lengths, table = self.query_start_loc[: count + 1], self.seq_lens[:count], self.block_table[:count]
            yield replace(self, query_start_loc=starts, seq_lens=lengths, block_table=table, is_decode=False)


class Builder(AttentionMetadataBuilder[Metadata]):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # Such a graph is captured on decodes, and then replayed on any batch of its size.
        self.graphs_mix = vllm_config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Metadata:
        batch = common_attn_metadata
        return Metadata(
            batch.num_actual_tokens,
            batch.query_start_loc,
            batch.seq_lens,
            batch.block_table_tensor,
            batch.slot_mapping,
            batch.causal,
            batch.max_query_len == 1 and batch.num_actual_tokens == batch.num_reqs and not self.graphs_mix,
        )

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        metadata.schedules = Schedules()


class Impl(AttentionImpl[Metadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
        use_alibi_sqrt: bool = False,
    ) -> None:
        self.num_heads, self.head_size, self.num_kv_heads, self.scale = num_heads, head_size, num_kv_heads, float(scale)
        self.kv_cache_dtype, self.attn_type, self.window = kv_cache_dtype, attn_type, sliding_window
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.softcap, self.sinks, self.sqrt_alibi = logits_soft_cap or None, sinks, use_alibi_sqrt

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type not in ENCODERS:
            infernel.write_cache(key, value, *self.caches(kv_cache), slot_mapping, **self.scales(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: None = None,
        output_block_scale: None = None,
    ) -> Tensor:
        if attn_metadata is None:  # vLLM is measuring memory, and has no cache yet.
            return output.zero_()
        for batch in attn_metadata.with_fewer_requests() if is_rehearsing() else ():
            self._attend(layer, query, key, value, kv_cache, batch, output)
        self._attend(layer, query, key, value, kv_cache, attn_metadata, output)
        return output

    def _attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, kv_cache: Tensor, batch: Metadata, out: Tensor
    ) -> None:
        if batch.num_actual_tokens != query.shape[0]:
            query, out = query[: batch.num_actual_tokens], out[: batch.num_actual_tokens]
        options: dict[str, Any] = {
            "scale": self.scale,
            "window": self.window,
            "softcap": self.softcap,
            "alibi_slopes": self.alibi_slopes,
            "sinks": self.sinks,
            "out": out,
        }
        if self.attn_type in ENCODERS:
            infernel.varlen_attention(query, key, value, batch.query_start_loc, **options)
            return
        keys, values = self.caches(kv_cache)
        infernel.paged_attention(
            query,
            keys,
            values,
            batch.block_table,
            batch.seq_lens,
            None if batch.is_decode else batch.query_start_loc,
            lookahead=0 if batch.causal else None,
            sqrt_alibi=self.sqrt_alibi,
            schedule=batch.schedules.of(layer),
            **options,
            **self.scales(layer),
        )

    def caches(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """vLLM's cache is `[blocks, heads, page, key and value]`, and bytes if it is fp8."""
        cache = kv_cache.view(FP8_CACHES[self.kv_cache_dtype]) if self.kv_cache_dtype in FP8_CACHES else kv_cache
        cache = cache.transpose(1, 2)
        return cache[..., : self.head_size], cache[..., self.head_size :]

    def scales(self, layer: Any) -> dict[str, Any]:
        is_fp8 = self.kv_cache_dtype in FP8_CACHES
        return {"key_scale": layer._k_scale, "value_scale": layer._v_scale} if is_fp8 else {}


class Backend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FP8_CACHES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "INFERNEL"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_HEAD_SIZE

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type == AttentionType.DECODER or attn_type in ENCODERS

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any
    ) -> str | None:
        is_converted = kv_cache_dtype in ("float16", "bfloat16") and getattr(torch, kv_cache_dtype) != dtype
        return f"a {kv_cache_dtype} cache for a model in {dtype}" if is_converted else None

    @classmethod
    def _yes(cls) -> bool:
        return True

    supports_sink = supports_sliding_window = supports_alibi_sqrt = _yes
    supports_per_head_quant_scales = supports_batch_invariance = _yes


def register() -> None:
    register_backend(Backend.get_name(), ".".join(Backend.full_cls_name()))
    keep_gemma4_open()


def describe(module: Any) -> Coverage | None:
    if not isinstance(module, Attention):
        return None
    kind = "attention, no cache" if module.attn_type in ENCODERS else "attention and cache write"
    kind = "attention, on another layer's cache" if module.kv_sharing_target_layer_name else kind
    kind += f", heads of {module.head_size}" + ", windowed" * (module.sliding_window is not None)
    return Coverage(kind, None if isinstance(module.impl, Impl) else why_not(Backend))
