"""Linear layers. vLLM's quantization methods load the checkpoint, and ask these kernels first."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import Fp8BlockScaledMMLinearKernel
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.model_executor.layers.quantization.utils.w8a8_utils import convert_to_channelwise
from vllm.model_executor.parameter import permute_param_layout_
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform
from vllm.scalar_type import scalar_types

import infernel
from infernel import packing
from infernel.integrations.vllm import quantizers, unquantized
from infernel.integrations.vllm.families import Coverage

BLOCK = 128
Verdict = tuple[bool, str | None]


class Kernel:
    kind: str

    @classmethod
    def objection(cls, config: Any) -> str | None:
        raise NotImplementedError

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        return (reason := cls.objection(config)) is None, reason

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> Verdict:
        return current_platform.is_cpu() or current_platform.has_device_capability(cls.get_min_capability()), "too old"

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class Fp8Kernel(Kernel):
    @classmethod
    def get_min_capability(cls) -> int:
        return 89


class InfernelFp8(Fp8Kernel, kernels.FP8ScaledMMLinearKernel):
    kind = "fp8"

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.stock_quantize: Any = self.quant_fp8
        self.quant_fp8: Any = self.quantize

    def quantize(self, x: Tensor, static_scale: Tensor | None, upper_bound: Tensor | None) -> tuple[Tensor, Tensor]:
        is_per_token = self.config.activation_quant_key.scale.group_shape.is_per_token()
        if upper_bound is not None or (is_per_token and static_scale is not None):
            return self.stock_quantize(x, static_scale, upper_bound)
        if is_per_token:
            return quantizers.quantize(x, torch.float8_e4m3fn, None)
        return infernel.quantize_per_tensor(x, static_scale)

    @classmethod
    def objection(cls, config: Any) -> str | None:
        shapes = config.weight_quant_key.scale.group_shape, config.activation_quant_key.scale.group_shape
        return "its scales are for groups" if any(shape.col > 1 for shape in shapes) else None

    def apply_scaled_mm(
        self,
        *,
        A: Tensor,
        B: Tensor,
        out_dtype: torch.dtype,
        As: Tensor,
        Bs: Tensor,
        bias: Any,
        output_shape: list[int],
    ) -> Tensor:
        return infernel.scaled_matmul(A, B.T, As, Bs, bias, dtype=out_dtype).view(output_shape)


class InfernelFp8Blocks(Fp8Kernel, Fp8BlockScaledMMLinearKernel):
    kind = "fp8 with block scales"
    apply_input_quant = False

    @classmethod
    def objection(cls, config: Any) -> str | None:
        if (config.weight_quant_key, config.activation_quant_key) != (
            keys.kFp8Static128BlockSym,
            keys.kFp8Dynamic128Sym,
        ):
            return "its scales are not fp32 ones for blocks of 128"
        return "K is no multiple of 128" if config.weight_shape[1] % BLOCK else None

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        codes, scales = quantizers.quantize(A, B.dtype, BLOCK)
        return infernel.block_scaled_matmul(codes, B, scales, Bs, dtype=self.config.out_dtype)


class InfernelInt8(Kernel, kernels.Int8ScaledMMLinearKernel):
    kind = "W8A8"

    @classmethod
    def objection(cls, config: Any) -> str | None:
        return None if config.input_symmetric else "its activations have zero points"

    def process_weights_after_loading(self, layer: Any) -> None:
        _, scales, input_scales, *_ = self._get_layer_params(layer)
        _, scales_name, input_scales_name, *_ = self.layer_param_names
        if not self.config.is_channelwise:  # Each matrix of a fused layer has its own.
            replace_parameter(layer, scales_name, convert_to_channelwise(scales, layer.logical_widths))
        if self.config.is_static_input_scheme:
            replace_parameter(layer, input_scales_name, input_scales.max())

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight, weight_scale, x_scale, *_ = self._get_layer_params(layer)
        rows = x.reshape(-1, x.shape[-1])
        if self.config.is_static_input_scheme:
            codes = (rows.float() / x_scale).round().clamp(-128, 127).to(torch.int8)
        else:
            codes, x_scale = quantizers.quantize(rows, torch.int8, None)
        out = infernel.scaled_matmul(codes, weight, x_scale, weight_scale, bias, dtype=x.dtype)
        return out.view(*x.shape[:-1], weight.shape[0])


class InfernelWeightOnly(Kernel, kernels.MPLinearKernel):
    """GPTQ, AWQ and compressed-tensors. vLLM gives all of them in GPTQ's layout, which is then shuffled."""

    kind = "weight-only"
    w_zp_name: str | None

    @classmethod
    def objection(cls, config: Any) -> str | None:
        if config.weight_type not in (
            scalar_types.uint4,
            scalar_types.uint4b8,
            scalar_types.uint8,
            scalar_types.uint8b128,
        ):
            return f"its weights are {config.weight_type}"
        if config.act_type not in (torch.float16, torch.bfloat16) or config.out_type not in (None, config.act_type):
            return f"its activations are {config.act_type}"
        return "its shape fills no whole words" if any(size % 8 for size in config.partition_weight_shape) else None

    def process_weights_after_loading(self, layer: Any) -> None:
        bits = self.config.weight_type.size_bits

        def k_major(parameter: Any, **packed: int) -> Tensor:
            return permute_param_layout_(parameter, input_dim=0, output_dim=1, **packed).data.contiguous()

        self._transform_param(layer, self.w_q_name, lambda w: packing.shuffle_gptq(k_major(w, packed_dim=0), bits))
        self._transform_param(layer, self.w_s_name, k_major)
        if self.config.zero_points:
            self._transform_param(layer, self.w_zp_name, lambda zeros: k_major(zeros, packed_dim=1))
        else:
            self.w_zp_name = self.w_zp_name or "zero_points"
            middle = torch.full_like(getattr(layer, self.w_s_name), self.config.weight_type.bias, dtype=torch.uint8)
            replace_parameter(layer, self.w_zp_name, packing.pack_gptq(middle.T, bits).T.contiguous())

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight, scales, zeros = self._get_weight_params(layer)
        form = {"bits": self.config.weight_type.size_bits, "group_size": self.config.group_size}
        out = infernel.gptq_matmul(
            x.reshape(-1, x.shape[-1]), weight, scales, zeros, bias, shuffled=True, zero_offset=0, **form
        )
        return out.view(*x.shape[:-1], weight.shape[1])


def register() -> None:
    """`register_linear_kernel` can only put a kernel last, where stock's would always win."""
    for ours, by_platform in (
        (InfernelFp8, kernels._POSSIBLE_FP8_KERNELS),
        (InfernelFp8Blocks, kernels._POSSIBLE_FP8_BLOCK_KERNELS),
        (InfernelInt8, kernels._POSSIBLE_INT8_KERNELS),
        (InfernelWeightOnly, kernels._POSSIBLE_KERNELS),
    ):
        by_platform[current_platform._enum].insert(0, ours)
    unquantized.register()


rehearse_once = unquantized.rehearse_once


def describe(module: Any) -> Coverage | None:
    if (found := unquantized.describe(module)) or not isinstance(module, LinearBase):
        return found
    method = getattr(module, "scheme", module.quant_method)
    kernel = next((item for item in vars(method).values() if isinstance(item, kernels.LinearKernel)), None)
    if isinstance(kernel, Kernel):
        return Coverage(f"linear, {kernel.kind}")
    rivals = [
        ours
        for ours in (InfernelInt8, InfernelWeightOnly, InfernelFp8Blocks, InfernelFp8)
        if isinstance(kernel, ours.__bases__[1])
    ]
    reason = rivals[0].objection(kernel.config) if kernel and rivals else None
    return Coverage(f"linear, {type(method).__name__}", reason or f"vLLM chose {type(kernel or method).__name__}")
