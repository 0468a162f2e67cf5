"""A decoder-only transformer as plain weights, and its forward pass over a paged cache."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from infernel.activation.gated import gated_activation
from infernel.attention.paged.op import paged_attention
from infernel.attention.schedule import AttentionSchedule
from infernel.fused.ops import matmul_and_activation, matmul_and_rms_norm, matmul_and_rope
from infernel.models.kv_cache import Batch, KvCache
from infernel.models.pending import Pending, Result, Transform, finished, started
from infernel.models.quantize import EightBitLinear
from infernel.moe.fused import fused_moe
from infernel.moe.route import route_tokens
from infernel.norm.rms import rms_norm
from infernel.quant.absmax import allocate
from infernel.quant.fused import gated_activation_and_quantize, rms_norm_and_quantize
from infernel.rope.rotary import rope_and_write_cache
from infernel.runtime.settings import plain_settings


@dataclass
class Norm:
    weight: Tensor
    eps: float
    weight_offset: float = 0.0

    def __call__(self, x: Result, residual: Tensor | None = None) -> Tensor:
        """In place."""
        if isinstance(x, Pending) and residual is not None:
            return self._after_gemm(x, residual)
        x = finished(x)
        return rms_norm(x, self.weight, self.eps, residual=residual, weight_offset=self.weight_offset, out=x)

    def then(self, projection: Transform, x: Result, residual: Tensor) -> Result:
        """A projection that quantizes its input does so in the norm's kernel."""
        if not isinstance(projection, EightBitLinear):
            return started(projection, self(x, residual))
        codes, scales = allocate(residual, residual.shape, projection.dtype, None, None, None)
        if isinstance(x, Pending):
            self._after_gemm(x, residual, out=codes, out_scale=scales)
        else:
            options: dict[str, Any] = {"residual": residual, "weight_offset": self.weight_offset}
            rms_norm_and_quantize(x, self.weight, self.eps, dtype=codes.dtype, out=codes, scales=scales, **options)
        return projection.start_quantized(codes, scales, residual.dtype)

    def _after_gemm(self, x: Pending, residual: Tensor, **outputs: Any) -> Tensor:
        norm: dict[str, Any] = {"norm_weight": self.weight, "eps": self.eps, "weight_offset": self.weight_offset}
        return matmul_and_rms_norm(**x.arguments, residual=residual, **norm, **outputs)


Mlp = Callable[[Norm, Result, Tensor], Result]
"""Takes the norm before it, and that norm's `x` and residual."""


@dataclass
class GatedMlp:
    gate_and_up: Transform
    down: Transform
    activation: str = "silu"

    def __call__(self, norm: Norm, x: Result, residual: Tensor) -> Result:
        x = norm.then(self.gate_and_up, x, residual)
        if isinstance(self.down, EightBitLinear):  # A row's scale needs a kernel after the GEMM anyway.
            codes = gated_activation_and_quantize(finished(x), activation=self.activation, dtype=self.down.dtype)
            return self.down.start_quantized(*codes, residual.dtype)
        if isinstance(x, Pending):
            return started(self.down, matmul_and_activation(**x.arguments, activation=self.activation))
        return started(self.down, gated_activation(x, activation=self.activation))


@dataclass
class MixtureOfExperts:
    router: Transform
    experts: dict[str, Any]
    """The matrices, with their scales and zeros, by the names that `fused_moe` gives them."""
    top_k: int
    renormalize: bool
    activation: str = "silu"
    gain: float = 1.0
    dtype: torch.dtype | None = None
    """What the experts need `x` in, if that is not the model's dtype."""

    def __call__(self, norm: Norm, x: Result, residual: Tensor) -> Tensor:
        x = norm(x, residual)
        weights, ids = route_tokens(self.router(x), self.top_k, renormalize=self.renormalize, scale=self.gain)
        rows = x.to(self.dtype or x.dtype)
        return fused_moe(rows, weights=weights, ids=ids, activation=self.activation, **self.experts).to(x.dtype)


@dataclass
class Attention:
    qkv: Transform
    output: Transform
    heads: int
    kv_heads: int
    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    gain: float = 1.0

    def __call__(
        self, x: Result, batch: Batch, cos_sin: Tensor, caches: tuple[Tensor, ...], schedule: AttentionSchedule
    ) -> Result:
        """`x` is the result of `qkv`."""
        key_cache, value_cache = caches
        rope: dict[str, Any] = {"cos_sin": cos_sin, "positions": batch.positions, "slots": batch.slots}
        rope |= {"key_cache": key_cache, "value_cache": value_cache}
        if isinstance(x, Pending) and not self.query_norm:
            query = matmul_and_rope(**x.arguments, **rope)
        else:
            x, counts = finished(x), [self.heads, self.kv_heads, self.kv_heads]
            query, key, value = x.view(x.shape[0], sum(counts), -1).split_with_sizes(counts, 1)
            if self.query_norm and self.key_norm:
                self.query_norm(query)
                self.key_norm(key)
            rope_and_write_cache(query, key, value, **rope)
        attended = paged_attention(
            *(query, key_cache, value_cache, batch.block_table, batch.seq_lens, batch.query_starts),
            scale=self.scale,
            window=self.window,
            softcap=self.softcap,
            tree_mask=batch.tree_mask,
            schedule=schedule,
        )
        result = started(self.output, attended.flatten(1))
        return result if self.gain == 1 else finished(result).mul_(self.gain)


@dataclass
class Layer:
    before_attention: Norm
    attention: Attention
    before_mlp: Norm
    mlp: Mlp
    after_attention: Norm | None = None
    after_mlp: Norm | None = None


@dataclass
class Decoder:
    embedding: Tensor
    layers: list[Layer]
    final_norm: Norm
    lm_head: Transform
    head_size: int
    rope_frequencies: Tensor
    max_positions: int
    rope_gain: float = 1.0
    embedding_gain: float | None = None
    logit_softcap: float | None = None
    logit_divisor: float | None = None

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    def allocate_cache(self, capacities: list[int]) -> KvCache:
        """A cache with room for that many tokens of each sequence."""
        shape = len(self.layers), self.layers[0].attention.kv_heads, self.head_size
        positions = torch.arange(max(capacities), device=self.device, dtype=torch.float32)
        angles = positions[:, None] * self.rope_frequencies
        cos_sin = torch.cat([angles.cos(), angles.sin()], 1) * self.rope_gain
        return KvCache(capacities, *shape, self.embedding.dtype, cos_sin)

    def __call__(self, batch: Batch, cache: KvCache, rows: Tensor | None = None) -> Tensor:
        """Stores the batch's keys and values, and returns the logits of `rows`, or of every token."""
        with plain_settings(self.device.type):
            logits = self._forward(batch, cache, rows)
        # Outside inference mode, its tensors cannot be written to.
        return logits if torch.is_inference_mode_enabled() else logits.clone()

    def _forward(self, batch: Batch, cache: KvCache, rows: Tensor | None) -> Tensor:
        embedded = F.embedding(batch.tokens, self.embedding)
        if self.embedding_gain is not None:
            embedded *= self.embedding_gain
        x: Result = embedded
        # Each norm adds the block before it to this running sum, which saves a pass for every addition.
        residual, schedule = torch.zeros_like(embedded), AttentionSchedule()
        for layer, caches in zip(self.layers, cache.layers, strict=True):
            x = layer.before_attention.then(layer.attention.qkv, x, residual)
            x = layer.attention(x, batch, cache.cos_sin, caches, schedule)
            if layer.after_attention:
                x = layer.after_attention(x)
            x = layer.mlp(layer.before_mlp, x, residual)
            if layer.after_mlp:
                x = layer.after_mlp(x)
        x = finished(x)  # Also without `rows`, so that a prefill's last norm has the bits of a decode's.
        if rows is not None:
            x, residual = x[rows], residual[rows]
        logits = self.lm_head(self.final_norm(x, residual))
        if self.logit_divisor:
            logits /= self.logit_divisor
        return logits.div_(self.logit_softcap).tanh_().mul_(self.logit_softcap) if self.logit_softcap else logits
