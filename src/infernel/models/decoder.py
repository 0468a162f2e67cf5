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
from infernel.models.kv_cache import Batch, KvCache
from infernel.models.linear import Transform
from infernel.models.quantize import EightBitLinear
from infernel.moe.fused import fused_moe
from infernel.moe.route import route_tokens
from infernel.norm.rms import rms_norm
from infernel.rope.rotary import rope_and_write_cache
from infernel.runtime.settings import plain_settings


@dataclass
class Norm:
    weight: Tensor
    eps: float
    weight_offset: float = 0.0

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """In place."""
        return rms_norm(x, self.weight, self.eps, residual=residual, weight_offset=self.weight_offset, out=x)

    def then(self, projection: Transform, x: Tensor, residual: Tensor) -> Tensor:
        """A projection that quantizes its input does so in the norm's kernel."""
        if isinstance(projection, EightBitLinear):
            return projection.after_norm(x, self.weight, self.eps, residual=residual, weight_offset=self.weight_offset)
        return projection(self(x, residual))


Mlp = Callable[[Norm, Tensor, Tensor], Tensor]
"""Takes the norm before it, and that norm's `x` and residual."""


@dataclass
class GatedMlp:
    gate_and_up: Transform
    down: Transform
    activation: str = "silu"

    def __call__(self, norm: Norm, x: Tensor, residual: Tensor) -> Tensor:
        x = norm.then(self.gate_and_up, x, residual)
        if isinstance(self.down, EightBitLinear):
            return self.down.after_activation(x, self.activation)
        return self.down(gated_activation(x, activation=self.activation))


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

    def __call__(self, norm: Norm, x: Tensor, residual: Tensor) -> Tensor:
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
        self, x: Tensor, batch: Batch, cos_sin: Tensor, caches: tuple[Tensor, ...], schedule: AttentionSchedule
    ) -> Tensor:
        """`x` has been through `qkv`."""
        key_cache, value_cache = caches
        counts = [self.heads, self.kv_heads, self.kv_heads]
        query, key, value = x.view(x.shape[0], sum(counts), -1).split_with_sizes(counts, 1)
        if self.query_norm and self.key_norm:
            self.query_norm(query)
            self.key_norm(key)
        rope_and_write_cache(query, key, value, cos_sin, batch.positions, key_cache, value_cache, batch.slots)
        attended = paged_attention(
            *(query, key_cache, value_cache, batch.block_table, batch.seq_lens, batch.query_starts),
            scale=self.scale,
            window=self.window,
            softcap=self.softcap,
            tree_mask=batch.tree_mask,
            schedule=schedule,
        )
        result = self.output(attended.flatten(1))
        return result if self.gain == 1 else result.mul_(self.gain)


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
        x = F.embedding(batch.tokens, self.embedding)
        if self.embedding_gain is not None:
            x *= self.embedding_gain
        # Each norm adds the block before it to this running sum, which saves a pass for every addition.
        residual, schedule = torch.zeros_like(x), AttentionSchedule()
        for layer, caches in zip(self.layers, cache.layers, strict=True):
            x = layer.before_attention.then(layer.attention.qkv, x, residual)
            x = layer.attention(x, batch, cache.cos_sin, caches, schedule)
            if layer.after_attention:
                layer.after_attention(x)
            x = layer.mlp(layer.before_mlp, x, residual)
            if layer.after_mlp:
                layer.after_mlp(x)
        if rows is not None:
            x, residual = x[rows], residual[rows]
        logits = self.lm_head(self.final_norm(x, residual))
        if self.logit_divisor:
            logits /= self.logit_divisor
        return logits.div_(self.logit_softcap).tanh_().mul_(self.logit_softcap) if self.logit_softcap else logits
