"""The experts of a MoE layer. vLLM's runner keeps the shared experts, and the collectives before and after."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.platforms import current_platform

import infernel
from infernel.integrations.vllm.families import Coverage

BLOCK = 128
BLOCKS = keys.kFp8Static128BlockSym, keys.kFp8Dynamic128Sym
CHANNELS = keys.kFp8StaticChannelSym, keys.kFp8DynamicTokenSym
# By the id of a layer's config, which lives as long as the layer.
_refusals: dict[int, str | None] = {}


class Experts(modular_kernel.FusedMoEExpertsModular):
    @staticmethod
    def is_supported_config(
        cls: Any, moe_config: Any, weight_key: Any, activation_key: Any, activation_format: Any
    ) -> tuple[bool, str | None]:
        ask = modular_kernel.FusedMoEExperts.is_supported_config
        reason = ask(cls, moe_config, weight_key, activation_key, activation_format)[1]
        reason = _refusals[id(moe_config)] = reason or _objection(moe_config, weight_key)
        return reason is None, reason

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    @staticmethod
    def _supports_current_device() -> bool:
        return current_platform.is_cpu() or current_platform.has_device_capability(80)

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return False

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        has_fp8 = current_platform.is_cpu() or current_platform.supports_fp8()
        return weight_key is None or (has_fp8 and (weight_key, activation_key) in (BLOCKS, CHANNELS))

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation.value in ("silu", "gelu", "gelu_tanh")

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: Any) -> bool:
        """The other all-to-all kernels quantize rows before they send them."""
        return not moe_parallel_config.use_all2all_kernels or moe_parallel_config.use_ag_rs_all2all_kernels

    @staticmethod
    def _supports_batch_invariance() -> bool:
        return True

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        if expert_map is not None:  # It gives -1 for another rank's expert, and padding has that id already.
            topk_ids = torch.where(topk_ids < 0, -1, expert_map[topk_ids])
        weights = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
        scales = {"gate_up_scales": self.w1_scale, "down_scales": self.w2_scale}
        infernel.fused_moe(hidden_states, w1, w2, weights, topk_ids, activation=activation.value, out=output, **scales)


def _objection(config: Any, weight_key: Any) -> str | None:
    if config.has_bias:
        return "the experts have biases"
    if config.swiglu_limit is not None or config.swiglu_alpha not in (None, 1) or config.swiglu_beta:
        return "the activation is clamped or shifted"
    is_ragged = config.hidden_dim % BLOCK or config.intermediate_size_per_partition % BLOCK
    return "a size is no multiple of 128" if weight_key == BLOCKS[0] and is_ragged else None


class UnquantizedMethod(UnquantizedFusedMoEMethod):
    """vLLM asks a platform for experts only where they are fp8."""

    def __init__(self, moe: Any) -> None:
        super().__init__(moe)
        is_open = moe.moe_backend in ("auto", "infernel")
        if is_open and Experts.is_supported_config(Experts, moe, None, None, moe.activation_format)[0]:
            # That back end takes the checkpoint's layout, as we do.
            self.unquantized_backend, self.experts_cls = UnquantizedMoeBackend.TRITON, Experts


def register() -> None:
    CustomOp.register_oot(UnquantizedMethod, name="UnquantizedFusedMoEMethod")


def describe(module: Any) -> Coverage | None:
    if not isinstance(module, RoutedExperts):
        return None
    method = module.quant_method
    kind = f"experts, {str(module.w13_weight.dtype)[6:]}" if hasattr(module, "w13_weight") else "experts"
    if isinstance(getattr(method.moe_kernel, "fused_experts", None), Experts):
        return Coverage(kind)
    return Coverage(kind, _refusals.get(id(module.moe_config)) or f"{type(method).__name__} chose its own back end")
