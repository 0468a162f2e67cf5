"""The gated-delta layers of Qwen3-Next and Qwen3.5, on vLLM's own state pools and metadata."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.mamba.gdn.base import GatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

import infernel
from infernel.integrations.vllm.families import Coverage
from infernel.integrations.vllm.rehearsal import is_rehearsing

Batch = dict[str, Tensor]
"""The arguments by which our ops know their sequences."""


class GatedDeltaNet(QwenGatedDeltaNetAttention):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.why_stock = _why_stock(self)
        self.has_our_norm = not self.why_stock and self.norm.activation == "silu"
        if not self.why_stock:
            self._forward_method = self.forward_cuda
            self.enable_fused_gdn_spec_decode = False
            # We store no state from within a chunk, so the scheduler must end one where the prefix cache wants it.
            self._checkpoint_alignment = None
        if self.has_our_norm:
            self._fused_gdn_gated_rms_norm = None

    def _output_projection(self, core_attn_out: Tensor, z: Tensor) -> Any:
        if not self.has_our_norm:
            return super()._output_projection(core_attn_out, z)
        return self.out_proj(infernel.rms_norm(core_attn_out, self.norm.weight, self.norm.eps, gate=z).flatten(-2))[0]

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        tensors, layers = (mixed_qkv, a, b, core_attn_out), get_forward_context().attn_metadata
        if self.why_stock:
            super()._forward_core(mixed_qkv, b, a, core_attn_out)
        elif is_rehearsing():
            for step in self._steps_of(len(mixed_qkv), mixed_qkv.device):
                self._serve(step, *tensors)
        elif isinstance(layers, dict) and self.prefix in layers:
            self._serve(layers[self.prefix], *tensors)

    def _serve(self, step: Any, *tensors: Tensor) -> None:
        if step.spec_sequence_masks is None:
            self._advance(step, *tensors)
        elif not step.num_prefills:
            self._verify(step, *tensors)
        else:
            # The metadata numbers the drafts' tokens apart from the others.
            x, a, b, out = tensors
            for run, index in (self._verify, step.spec_token_indx), (self._advance, step.non_spec_token_indx):
                result = out.new_empty(len(index), *out.shape[1:])
                run(step, x[index], a[index], b[index], result)
                out.index_copy_(0, index, result)

    def _advance(self, step: Any, x: Tensor, a: Tensor, b: Tensor, out: Tensor) -> None:
        """Decodes come first, and then prompts."""
        slots = step.non_spec_state_indices_tensor
        if step.num_prefills:
            whole, prompts = _prompt_batches(step)
            x, decodes = self._convolve(x, whole), step.num_decodes
            self._recur(x, a, b, out, prompts)
        else:
            decodes = min(len(slots), step.num_actual_tokens)
            x = self._convolve(x[:decodes], {"slots": slots[:decodes]})
        if decodes:
            self._recur(x[:decodes], a[:decodes], b[:decodes], out[:decodes], {"slots": slots[:decodes]})

    def _verify(self, step: Any, x: Tensor, a: Tensor, b: Tensor, out: Tensor) -> None:
        slots = step.spec_state_indices_tensor
        drafts = {"slots": slots, "query_starts": step.spec_query_start_loc, "accepted": step.num_accepted_tokens}
        # Without a graph's padding rows the shapes show that there is no prompt.
        x, a, b, out = (tensor[: slots.numel()] for tensor in (x, a, b, out))
        self._recur(self._convolve(x, drafts | {"slots": slots[:, 0]}), a, b, out, drafts)

    def _convolve(self, x: Tensor, batch: dict[str, Any]) -> Tensor:
        weight, states = self.conv1d.weight.squeeze(1), self.kv_cache[0]
        states = states if is_conv_state_dim_first() else states.mT
        return infernel.causal_conv1d(x, weight, states, bias=self.conv1d.bias, padding_slot=NULL_BLOCK_ID, **batch)

    def _recur(self, x: Tensor, a: Tensor, b: Tensor, out: Tensor, batch: dict[str, Any]) -> None:
        width = self.key_dim // self.tp_size
        query, key = x[:, : 2 * width].unflatten(1, (-1, self.head_k_dim)).chunk(2, 1)
        value = x[:, 2 * width :].unflatten(1, (-1, self.head_v_dim))
        options = {"states": self.kv_cache[1], "padding_slot": NULL_BLOCK_ID, "out": out, **batch}
        infernel.gated_delta_rule(query, key, value, a, b, self.A_log, self.dt_bias, **options)

    def _steps_of(self, tokens: int, device: torch.device) -> Iterator[GDNAttentionMetadata]:
        """For the warm-up, each kind of step that has so many tokens. No op runs, so the values do not matter."""

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        for count in {min(max(tokens - less, 1), self.vllm_config.scheduler_config.max_num_seqs) for less in (0, 1)}:
            plain = {"non_spec_query_start_loc": zeros(count + 1), "has_initial_state": zeros(count).bool()}
            plain["non_spec_state_indices_tensor"] = zeros(count)
            drafts = {"spec_query_start_loc": zeros(count + 1), "spec_sequence_masks": zeros(count).bool()}
            drafts |= {
                "spec_state_indices_tensor": zeros(count, self.num_spec + 1),
                "num_accepted_tokens": zeros(count),
            }
            drafts |= dict.fromkeys(("spec_token_indx", "non_spec_token_indx"), torch.arange(tokens, device=device))
            for fields in [plain, plain | drafts] if self.num_spec else [plain]:
                for prompts in 0, count:
                    yield GDNAttentionMetadata(prompts, 0, 0, 0, 0, 0, tokens, **fields)


def _prompt_batches(step: Any) -> tuple[Batch, Batch]:
    """A step's decodes and prompts, and its prompts alone, whose number then chooses the kernels' tiles.

    The layers of a step share them. They are copies, since Triton compiles anew for a slice that is not aligned.
    """
    if "infernel_batches" not in vars(step):
        count, starts = len(step.non_spec_query_start_loc) - 1, step.non_spec_query_start_loc
        whole = {"slots": step.non_spec_state_indices_tensor[:count], "has_state": step.has_initial_state[:count]}
        whole["query_starts"] = starts
        step.infernel_batches = whole, {name: x[step.num_decodes :].clone() for name, x in whole.items()}
    return step.infernel_batches


def _why_stock(layer: Any) -> str | None:
    if (named := layer.vllm_config.additional_config.get("gdn_prefill_backend", "auto")) != "auto":
        return f"--gdn-prefill-backend is {named}"
    if layer.use_replayssm:
        return "ReplaySSM is on"
    if layer.beta_scale != 1:
        return "its beta goes up to 2"
    if layer.head_k_dim > 256:
        return "its keys are larger than 256"
    is_usual = layer.activation in ("silu", "swish") and 2 <= layer.conv_kernel_size <= 8
    return None if is_usual else "its convolution has no SiLU, or a width outside 2 to 8"


def register() -> None:
    PluggableLayer.register_oot(GatedDeltaNet, name="QwenGatedDeltaNetAttention")


def describe(module: Any) -> Coverage | None:
    if not isinstance(module, GatedDeltaNetAttention):
        return None
    return Coverage("gated delta rule", getattr(module, "why_stock", "it is not Qwen's"))
