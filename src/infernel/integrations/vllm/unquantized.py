"""Linear layers, LM heads and MoE gates in 16 bits: ours for few tokens, and cuBLAS for more."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod
from vllm.platforms import current_platform

import infernel
from infernel.integrations.vllm.families import Coverage
from infernel.integrations.vllm.opaque import opaque
from infernel.integrations.vllm.rehearsal import size_classes

# On an H100 one GEMM of ours beats cuBLAS up to 32 rows. A layer's four, fused and chained by PDL, do up to this.
MAX_M = 128


def _allocate(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=dtype)


def _serves(x: Tensor) -> bool:
    return x.shape[0] <= MAX_M and x.itemsize == 2  # A model may turn a layer to fp32 once it is built.


@opaque(fake=_allocate)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """vLLM compiles one graph for all token counts, so the choice must be made inside an op."""
    if _serves(x):
        return infernel.scaled_matmul(x, weight, bias=bias, dtype=dtype)
    if dtype == x.dtype:
        return F.linear(x, weight, bias)
    return torch.mm(x, weight.T, out_dtype=dtype) if x.is_cuda else x.to(dtype) @ weight.T.to(dtype)


@opaque(fake=lambda x, weight, *_: x.new_empty((x.shape[0], weight.shape[0] // 2)))
def linear_and_activation(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    if _serves(x):
        return infernel.matmul_and_activation(x, weight, bias=bias, activation=activation)
    return infernel.gated_activation(F.linear(x, weight, bias), activation=activation)


@opaque(fake=lambda x, weight, *_: tuple(_allocate(x, weight, None, x.dtype) for _ in range(2)))
def linear_and_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor, norm_weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The norm and the sum, as new tensors."""
    out = residual.new_empty(residual.shape)
    if _serves(x):
        total = torch.empty_like(out)
        infernel.matmul_and_rms_norm(x, weight, residual, norm_weight, eps, bias=bias, out=out, residual_out=total)
    else:
        infernel.rms_norm(residual, norm_weight, eps, residual=(total := F.linear(x, weight, bias)), out=out)
    return out, total


def _apply(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.ndim == 2:
        return linear(x, layer.weight, bias, x.dtype)
    return _apply(layer, x.reshape(-1, x.shape[-1]), bias).view(*x.shape[:-1], layer.weight.shape[0])


def _is_ours(layer: Any) -> bool:
    return getattr(getattr(layer, "quant_method", None), "apply", None) is _apply


class Gate(GateLinear):
    """Stock's goes round its linear method for logits in fp32."""

    def forward(self, x: Tensor) -> Any:
        if _is_ours(self) and self.out_dtype == torch.float32 and self.bias is None and x.dtype == self.weight.dtype:
            return self._return(linear(x, self.weight, None, torch.float32))
        return super().forward(x)


def _why_stock(layer: Any) -> str | None:
    config = get_current_vllm_config_or_none()
    if config is not None and (backend := config.kernel_config.linear_backend) != "auto":
        return f"--linear-backend is {backend}"
    if envs.VLLM_BATCH_INVARIANT:
        return "batch-invariant mode needs one kernel for all token counts"
    if not (current_platform.is_cpu() or current_platform.is_device_capability(90)):
        return "ours is tuned only for Hopper"
    weight = getattr(layer, "weight", None)
    if weight is None or weight.ndim != 2 or weight.dtype not in (torch.float16, torch.bfloat16):
        return "its weight is no 16-bit matrix"
    return "TMA needs K to be a multiple of 8" if weight.shape[1] % 8 else None


def _adopt(parent: Any, name: str, layer: Any) -> None:
    """Called as a module is given to its parent. vLLM has no list of kernels for these layers."""
    method: Any = getattr(layer, "quant_method", None)
    if type(method) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod) and not hasattr(method, "why_stock"):
        method.why_stock = _why_stock(layer)
        if method.why_stock is None:
            method.apply = _apply


def register() -> None:
    register_module_module_registration_hook(_adopt)
    PluggableLayer.register_oot(Gate, name="GateLinear")


def describe(module: Any) -> Coverage | None:
    method = getattr(module, "quant_method", None)
    is_head = isinstance(module, ParallelLMHead) and isinstance(method, UnquantizedEmbeddingMethod)
    if not (is_head or isinstance(method, UnquantizedLinearMethod)):
        return None
    kind = f"{'LM head' if is_head else 'linear'}, unquantized"
    if _is_ours(module):
        return Coverage(f"{kind}, up to {MAX_M} tokens")
    return Coverage(kind, getattr(method, "why_stock", None) or f"vLLM chose {type(method).__name__}")


def rehearse_once(module: Any) -> None:
    """Dummy runs miss the LM head and towers."""
    if _is_ours(module) and module.weight.ndim == 2:
        rows = module.weight.new_empty((MAX_M, module.weight.shape[1]))
        bias = None if getattr(module, "skip_bias_add", False) else getattr(module, "bias", None)
        for m in size_classes(MAX_M):
            module(rows[:m]) if isinstance(module, Gate) else _apply(module, rows[:m], bias)
