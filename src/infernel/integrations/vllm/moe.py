"""The experts of a MoE layer. vLLM's runner keeps the shared experts, and the collectives before and after."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, modular_kernel
from vllm.model_executor.layers.fused_moe.config import mxfp4_w4a16_moe_quant_config
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config, GptOssMxfp4MoEMethod
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.platforms import current_platform
from vllm.utils.math_utils import round_up

import infernel
from infernel.integrations.vllm.families import Coverage

BLOCK, MXFP4_BLOCK = 128, 32
BLOCKS = keys.kFp8Static128BlockSym, keys.kFp8Dynamic128Sym
CHANNELS = keys.kFp8StaticChannelSym, keys.kFp8DynamicTokenSym
MXFP4 = keys.kMxfp4Static, None
# gpt-oss's gate, with the rows of gate and up alternating or not.
OAI_GATES = "swigluoai", "swigluoai_uninterleave"
OAI_ALPHA, OAI_BETA, OAI_LIMIT = 1.702, 1.0, 7.0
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
        scheme = weight_key, activation_key
        return weight_key is None or scheme == MXFP4 or (has_fp8 and scheme in (BLOCKS, CHANNELS))

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation.value in ("silu", "gelu", "gelu_tanh", *OAI_GATES)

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
        is_oai, limit = activation.value in OAI_GATES, self.activation_config.clamp_limit
        infernel.fused_moe(
            *(hidden_states, w1, w2, weights, topk_ids),
            activation="swiglu_oai" if is_oai else activation.value,
            limit=OAI_LIMIT if is_oai and limit is None else limit,
            interleaved=activation.value == "swigluoai",
            gate_up_bias=self.w1_bias,
            down_bias=self.w2_bias,
            gate_up_scales=self.w1_scale,
            down_scales=self.w2_scale,
            out=output,
        )


def _objection(config: Any, weight_key: Any) -> str | None:
    name = config.activation.value
    # Where a model names no slope and shift, vLLM takes gpt-oss's only for the interleaved gate.
    alpha, beta = (OAI_ALPHA, OAI_BETA) if name == "swigluoai" else (1.0, 0.0)
    alpha = alpha if config.swiglu_alpha is None else config.swiglu_alpha
    beta = beta if config.swiglu_beta is None else config.swiglu_beta
    if (alpha, beta) != ((OAI_ALPHA, OAI_BETA) if name in OAI_GATES else (1.0, 0.0)):
        return f"its gate has a slope of {alpha} and a shift of {beta}"
    if config.swiglu_limit is not None and name.startswith("gelu"):
        return "it has a limit for a GELU, which vLLM does not apply"
    is_ragged = config.hidden_dim % BLOCK or config.intermediate_size_per_partition % BLOCK
    return "a size is no multiple of 128" if weight_key == BLOCKS[0] and is_ragged else None


def _serves(config: Any, weight_key: Any, activation_key: Any) -> bool:
    """vLLM itself asks a platform for experts only where they are fp8."""
    is_open = config.moe_backend in ("auto", "infernel")
    return (
        is_open
        and Experts.is_supported_config(Experts, config, weight_key, activation_key, config.activation_format)[0]
    )


class UnquantizedMethod(UnquantizedFusedMoEMethod):
    def __init__(self, moe: Any) -> None:
        if not _serves(moe, None, None):
            super().__init__(moe)
            return
        FusedMoEMethodBase.__init__(self, moe)  # The parent's would choose a back end, and raise if none fits.
        # That back end takes the checkpoint's layout, as we do.
        self.unquantized_backend, self.experts_cls = UnquantizedMoeBackend.TRITON, Experts
        self.supports_pre_processed_weights = True


class Mxfp4Method(GptOssMxfp4MoEMethod):
    """It keeps the checkpoint's tensors as they are, where each of stock's back ends pads or repacks them."""

    def __init__(self, moe: Any) -> None:
        FusedMoEMethodBase.__init__(self, moe)
        self.weight_dtype, self.mxfp4_backend, self.experts_cls = "gpt_oss_mxfp4", Mxfp4MoeBackend.NONE, Experts

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, act_dtype: torch.dtype, moe_parallel_config: Any
    ) -> tuple[int, int]:
        """The loader gives each rank whole blocks."""
        return hidden_size, round_up(intermediate_size_per_partition, MXFP4_BLOCK)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        biases = (getattr(layer, name, None) for name in ("w13_bias", "w2_bias"))
        return mxfp4_w4a16_moe_quant_config(layer.w13_weight_scale, layer.w2_weight_scale, *biases)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        self.moe_kernel = make_moe_kernel(self.moe_quant_config, self.moe, Experts, layer._expert_routing_tables())


class Mxfp4Config(GptOssMxfp4Config):
    def _make_moe_method(self, moe: Any) -> Any:
        return Mxfp4Method(moe) if _serves(moe, *MXFP4) else super()._make_moe_method(moe)


def register() -> None:
    CustomOp.register_oot(UnquantizedMethod, name="UnquantizedFusedMoEMethod")
    register_quantization_config(Mxfp4Config.get_name())(Mxfp4Config)


def describe(module: Any) -> Coverage | None:
    if not isinstance(module, RoutedExperts):
        return None
    method = module.quant_method
    kind = f"experts, {str(module.w13_weight.dtype)[6:]}" if hasattr(module, "w13_weight") else "experts"
    kind = "experts, MXFP4" if isinstance(method, GptOssMxfp4MoEMethod) else kind
    if isinstance(getattr(method.moe_kernel, "fused_experts", None), Experts):
        return Coverage(kind)
    return Coverage(kind, _refusals.get(id(module.moe_config)) or f"{type(method).__name__} chose its own back end")
