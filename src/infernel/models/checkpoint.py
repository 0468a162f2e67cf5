"""Reads a Transformers model into a `Decoder`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from infernel.models.config import ACTIVATIONS, activation_name, check_config, max_positions
from infernel.models.decoder import Attention, Decoder, GatedMlp, Layer, MixtureOfExperts, Mlp, Norm
from infernel.models.errors import ModelError
from infernel.models.linear import linear
from infernel.models.pending import Transform
from infernel.models.quantize import QUANTIZERS, quantize_experts
from infernel.runtime.checks import check_choice


def mlp_of(layer: Any) -> Any:
    """A Transformers layer's MLP, or the mixture of experts in its place."""
    return layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe


def decoder_from(model: Any, device: torch.device, *, quantize: str | None = None) -> Decoder:
    """Projections that share an input are joined. Other weights are shared with `model` if it is on `device`.

    `quantize` is `"fp8"`, `"int8"` or `"int4"`, and applies to the layers' projections and experts, but not to routers.
    """
    if quantize is not None:
        check_choice("quantize", quantize, QUANTIZERS)
    check_config(model.config)
    with torch._C._DisableAutocast():
        return _Reader(model.config, device, quantize).decoder(model)


class _Reader:
    def __init__(self, config: Any, device: torch.device, quantize: str | None) -> None:
        self.config, self.device, self.quantize = config, device, quantize
        self.is_gemma, self.is_granite = config.model_type == "gemma2", config.model_type == "granitemoe"
        self.block_gain = config.residual_multiplier if self.is_granite else 1.0

    def joined(self, *tensors: Tensor) -> Tensor:
        moved = [tensor.detach().to(self.device) for tensor in tensors]
        return moved[0] if len(moved) == 1 else torch.cat(moved)

    def parameters(self, *modules: Any) -> tuple[Tensor, Tensor | None]:
        bias = None if modules[0].bias is None else self.joined(*(module.bias for module in modules))
        return self.joined(*(module.weight for module in modules)), bias

    def linear(self, *modules: Any) -> Transform:
        if self.quantize is None:
            return linear(*self.parameters(*modules))
        with self.quantizing():
            return QUANTIZERS[self.quantize](*self.parameters(*modules))

    @contextmanager
    def quantizing(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ModelError(f"cannot quantize this model to {self.quantize}: a projection's {error}") from error

    def norm(self, module: Any) -> Norm:
        return Norm(self.joined(module.weight), self.config.rms_norm_eps, 1.0 if self.is_gemma else 0.0)

    def attention(self, module: Any) -> Attention:
        has_norms = hasattr(module, "q_norm")
        # Mistral's models have one window for all layers; the others record it in each layer that has one.
        windowed = self.config if self.config.model_type in ("mistral", "mixtral") else module
        return Attention(
            qkv=self.linear(module.q_proj, module.k_proj, module.v_proj),
            output=self.linear(module.o_proj),
            heads=self.config.num_attention_heads,
            kv_heads=self.config.num_key_value_heads,
            scale=module.scaling,
            window=getattr(windowed, "sliding_window", None),
            softcap=getattr(module, "attn_logit_softcapping", None),
            query_norm=self.norm(module.q_norm) if has_norms else None,
            key_norm=self.norm(module.k_norm) if has_norms else None,
            gain=self.block_gain,
        )

    def experts(self, name: str, parameter: Tensor) -> dict[str, Tensor]:
        if self.quantize is None:
            return {name: self.joined(parameter)}
        with self.quantizing():
            return quantize_experts(name, self.joined(parameter), self.quantize)

    def mixture(self, module: Any, activation: str) -> MixtureOfExperts:
        router = module.router if self.is_granite else module.gate
        experts = self.experts("gate_up", module.experts.gate_up_proj) | self.experts("down", module.experts.down_proj)
        return MixtureOfExperts(
            router=linear(self.joined(router.weight)),
            experts=experts,
            top_k=self.config.num_experts_per_tok,
            renormalize=self.config.model_type != "qwen3_moe" or self.config.norm_topk_prob,
            activation=activation,
            gain=self.block_gain,
            dtype=experts["down_scales"].dtype if self.quantize == "int4" else None,
        )

    def mlp(self, module: Any) -> Mlp:
        activation = ACTIVATIONS[activation_name(self.config)]
        if hasattr(module, "experts"):
            return self.mixture(module, activation)
        return GatedMlp(self.linear(module.gate_proj, module.up_proj), self.linear(module.down_proj), activation)

    def layer(self, module: Any) -> Layer:
        before, between = self.norm(module.input_layernorm), self.norm(module.post_attention_layernorm)
        attention, mlp = self.attention(module.self_attn), self.mlp(mlp_of(module))
        if not self.is_gemma:
            return Layer(before, attention, between, mlp)
        before_mlp, after_mlp = (
            self.norm(module.pre_feedforward_layernorm),
            self.norm(module.post_feedforward_layernorm),
        )
        return Layer(before, attention, before_mlp, mlp, after_attention=between, after_mlp=after_mlp)

    def decoder(self, model: Any) -> Decoder:
        body = model.model
        embedding = self.joined(body.embed_tokens.weight)
        tied = model.lm_head.weight is body.embed_tokens.weight
        gain = self.config.embedding_multiplier if self.is_granite else None
        if self.is_gemma:
            # It was trained with this factor rounded to the weights' dtype.
            gain = torch.tensor(self.config.hidden_size**0.5, dtype=embedding.dtype, device="cpu").item()
        return Decoder(
            embedding=embedding,
            layers=[self.layer(layer) for layer in body.layers],
            final_norm=self.norm(body.norm),
            lm_head=linear(embedding) if tied else linear(*self.parameters(model.lm_head)),
            head_size=body.layers[0].self_attn.head_dim,
            rope_frequencies=self.joined(body.rotary_emb.inv_freq).float(),
            max_positions=max_positions(self.config),
            rope_gain=body.rotary_emb.attention_scaling,
            embedding_gain=gain,
            logit_softcap=self.config.final_logit_softcapping if self.is_gemma else None,
            logit_divisor=self.config.logits_scaling if self.is_granite else None,
        )
