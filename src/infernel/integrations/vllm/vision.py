"""The attention of vision and audio towers."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import infernel
from infernel.integrations.vllm.attention import MAX_HEAD_SIZE
from infernel.integrations.vllm.families import Coverage
from infernel.integrations.vllm.rehearsal import size_classes

MIN_PATCHES = 16
"""In the mean image, frame or window of a batch that is rehearsed."""


class TowerAttention(MMEncoderAttention):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.why_stock = _why_stock(self)
        self.largest: list[Tensor] = []
        """The query, key and value of its largest call, without their data."""

    def extra_repr(self) -> str:
        return f"{self.num_heads}/{self.num_kv_heads} heads of {self.head_size}"

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cu_seqlens: Tensor | None = None,
        *stock_arguments: Any,
        **stock_options: Any,
    ) -> Tensor:
        if self.why_stock:
            return super().forward(query, key, value, cu_seqlens, *stock_arguments, **stock_options)
        if cu_seqlens is None:
            images = torch.arange(query.shape[0] + 1, dtype=torch.int32, device=query.device)
            starts = images * query.shape[1], images * key.shape[1]
        else:
            starts = (cu_seqlens.to(query.device, non_blocking=True),) * 2
        keys, values = (x.reshape(-1, self.num_kv_heads, self.head_size) for x in (key, value))
        queries = query.reshape(-1, self.num_heads, self.head_size)
        if not torch.compiler.is_compiling() and (not self.largest or len(queries) > len(self.largest[0])):
            self.device, self.largest = query.device, [_like(x, len(x), "meta") for x in (queries, keys, values)]
        return infernel.varlen_attention(queries, keys, values, *starts, scale=self.scale).view(query.shape)


def _like(x: Tensor, tokens: int, device: torch.device | str) -> Tensor:
    return torch.empty_strided((tokens, *x.shape[1:]), x.stride(), dtype=x.dtype, device=device)


def _why_stock(module: Any) -> str | None:
    if module.head_size > MAX_HEAD_SIZE:
        return f"heads of {module.head_size}"
    if module.fp8_enabled:
        return "fp8 attention was asked for"
    # The model then passes offsets in elements, and not in tokens.
    return "its back end is FlashInfer" if module.attn_backend == AttentionBackendEnum.FLASHINFER else None


def register() -> None:
    CustomOp.register_oot(TowerAttention, name="MMEncoderAttention")


def rehearse_once(module: Any) -> None:
    """Strides are compiled in, and only the model knows them. It showed them when vLLM measured the tower's memory."""
    if not isinstance(module, TowerAttention) or not module.largest:
        return
    for patches in size_classes(len(module.largest[0])):
        query, key, value = (_like(x, patches, module.device) for x in module.largest)
        for images in size_classes(max(patches // MIN_PATCHES, 1)):
            starts = query.new_zeros(images + 1, dtype=torch.int32)
            infernel.varlen_attention(query, key, value, starts, starts, scale=module.scale)


def describe(module: Any) -> Coverage | None:
    if not isinstance(module, MMEncoderAttention):
        return None
    return Coverage("tower attention", getattr(module, "why_stock", f"{type(module).__name__} is the model's own"))
