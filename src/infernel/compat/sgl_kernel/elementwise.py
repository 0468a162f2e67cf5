"""Norms, gated activations and rope. `enable_pdl` is ignored, and the stream is always the current one."""

from functools import partial

from torch import Tensor

import infernel
from infernel.compat import _vllm
from infernel.compat._names import own_names
from infernel.compat._ops import extended
from infernel.compat.sgl_kernel._ops import RAW
from infernel.runtime.checks import require_tensor

__all__ = [
    "apply_rope_with_cos_sin_cache_inplace",
    "fused_add_rmsnorm",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "rmsnorm",
    "rotary_embedding",
    "sgl_fused_add_rmsnorm",
    "silu_and_mul",
]

_NORM = "(Tensor(a!) output, Tensor input, Tensor weight, float eps, bool enable_pdl) -> ()"
_FUSED_NORM = "(Tensor(a!) input, Tensor(b!) residual, Tensor weight, float eps, bool enable_pdl) -> ()"


@own_names
def rmsnorm(
    input: Tensor, weight: Tensor, eps: float = 1e-6, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """`rms_norm`."""
    return infernel.rms_norm(input, weight, eps, out=out)


@own_names
def gemma_rmsnorm(
    input: Tensor, weight: Tensor, eps: float = 1e-6, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """`rms_norm` with 1 added to the weight."""
    return infernel.rms_norm(input, weight, eps, weight_offset=1.0, out=out)


@RAW.define(f"fused_add_rmsnorm{_FUSED_NORM}")
@own_names
def fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """`rms_norm` with a residual, over `input`."""
    require_tensor("residual", residual)
    infernel.rms_norm(input, weight, eps, residual=residual, out=input)


sgl_fused_add_rmsnorm = fused_add_rmsnorm


@RAW.define(f"gemma_fused_add_rmsnorm{_FUSED_NORM}")
@own_names
def gemma_fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """`fused_add_rmsnorm` with 1 added to the weight."""
    require_tensor("residual", residual)
    infernel.rms_norm(input, weight, eps, residual=residual, weight_offset=1.0, out=input)


@own_names
def silu_and_mul(input: Tensor, out: Tensor | None = None) -> Tensor:
    """`gated_activation` with SiLU."""
    return infernel.gated_activation(input, activation="silu", out=out)


@own_names
def gelu_and_mul(input: Tensor, out: Tensor | None = None) -> Tensor:
    """`gated_activation` with the erf form of GELU."""
    return infernel.gated_activation(input, activation="gelu", out=out)


@own_names
def gelu_tanh_and_mul(input: Tensor, out: Tensor | None = None) -> Tensor:
    """`gated_activation` with the tanh form of GELU."""
    return infernel.gated_activation(input, activation="gelu_tanh", out=out)


@own_names
def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> None:
    """`apply_rope`. The heads of `query` and `key` may be flat."""
    keys = None if key is None else _vllm.as_heads("key", key, head_size)
    infernel.apply_rope(
        _vllm.as_heads("query", query, head_size), keys, cos_sin_cache, positions, interleaved=not is_neox
    )


rotary_embedding = apply_rope_with_cos_sin_cache_inplace


@RAW.define(
    "apply_rope_pos_ids_cos_sin_cache(Tensor q, Tensor k, Tensor(a!) q_rope, Tensor(b!) k_rope, Tensor cos_sin_cache, "
    "Tensor pos_ids, bool interleave, int cuda_stream) -> ()"
)
def _raw_rope(
    q: Tensor,
    k: Tensor,
    q_rope: Tensor,
    k_rope: Tensor,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    interleave: bool,
    cuda_stream: int,
) -> None:
    extended.apply_rope(q, k, cos_sin_cache, pos_ids, interleaved=interleave, query_out=q_rope, key_out=k_rope)


def _raw_norm(offset: float, output: Tensor, input: Tensor, weight: Tensor, eps: float, enable_pdl: bool) -> None:
    infernel.rms_norm(input, weight, eps, weight_offset=offset, out=output)


def _raw_activation(activation: str, out: Tensor, input: Tensor, cuda_stream: int) -> None:
    infernel.gated_activation(input, activation=activation, out=out)


RAW.define(f"rmsnorm{_NORM}")(partial(_raw_norm, 0.0))
RAW.define(f"gemma_rmsnorm{_NORM}")(partial(_raw_norm, 1.0))
for _name in "silu", "gelu", "gelu_tanh":
    RAW.define(f"{_name}_and_mul(Tensor(a!) out, Tensor input, int cuda_stream) -> ()")(partial(_raw_activation, _name))
