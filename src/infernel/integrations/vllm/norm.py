"""RMS norms, as providers of vLLM's IR ops, so that its fusion passes still see them."""

from typing import Any

from torch import Tensor
from vllm import envs, ir
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

import infernel
from infernel.integrations.vllm.families import Coverage


def _serves(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None) -> bool:
    return (weight is None or weight.ndim == 1) and variance_size is None


def _norm(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None) -> Tensor:
    return infernel.rms_norm(x, weight, epsilon, out=x.new_empty(x.shape))


def _serves_sum(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    return _serves(x, weight, epsilon, variance_size) and (x.dtype, x.shape) == (x_residual.dtype, x_residual.shape)


def _norm_of_sum(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The sum goes into `x`. The residual often comes from an earlier graph, and would be copied to be written."""
    return infernel.rms_norm(x_residual, weight, epsilon, residual=x, out=x.new_empty(x.shape)), x


class GemmaNorm(GemmaRMSNorm):
    """Stock adds 1 to the weight before the IR op, which would be a launch of its own."""

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        options: dict[str, Any] = {"weight_offset": 1.0, "out": x.new_empty(x.shape)}
        if residual is None:
            return infernel.rms_norm(x, self.weight, self.variance_epsilon, **options)
        total = x.clone()  # The caller may still hold it. Inductor drops the copy where it does not.
        out = infernel.rms_norm(residual.to(x.dtype), self.weight, self.variance_epsilon, residual=total, **options)
        return out, total


def register() -> None:
    ir.ops.rms_norm.register_impl("infernel", supports_args=_serves)(_norm)
    ir.ops.fused_add_rms_norm.register_impl("infernel", supports_args=_serves_sum, inplace=True)(_norm_of_sum)
    CustomOp.register_oot(GemmaNorm, name="GemmaRMSNorm")


def describe(module: Any) -> Coverage | None:
    if type(module).__name__ == "Qwen3_5RMSNorm":  # Only in vLLM's model for NVIDIA GPUs.
        return Coverage("RMS norm of Qwen3.5's residual", "the model calls its own kernel")
    if not isinstance(module, RMSNorm | GemmaRMSNorm):
        return None
    kind = "RMS norm" if getattr(module, "has_weight", True) else "RMS norm, no weight"
    return Coverage(kind, None if isinstance(module, GemmaNorm) else _why_stock(module))


def _why_stock(module: Any) -> str | None:
    if (first := ir.ops.rms_norm.get_priority()[0]) != "infernel":
        return f"--ir-op-priority puts {first} first"
    if not isinstance(module, RMSNorm):
        return None
    if module.variance_size_override:
        return "it takes the variance of part of a row"
    is_direct = envs.VLLM_BATCH_INVARIANT and module._forward_method.__name__ == "forward_cuda"
    return "vLLM's eager batch-invariant mode calls its own" if is_direct else None
