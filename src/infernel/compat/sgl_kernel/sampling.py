"""`sgl_kernel.sampling`. Results are always deterministic, so `deterministic` is ignored."""

import math
from typing import Any

import torch
from torch import Generator, Tensor

from infernel.compat._names import own_names
from infernel.compat.sgl_kernel._ops import RAW
from infernel.runtime.checks import INDICES, check_choice, check_tensor, require, require_tensor
from infernel.sampling.filters import MAX_VOCABULARY, check_rows
from infernel.sampling.renormalize import renormalize_probs
from infernel.sampling.sample import sample_probs

__all__ = [
    "min_p_sampling_from_probs",
    "top_k_renorm_prob",
    "top_k_renorm_probs",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_prob",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
]

_DRAWS = "Tensor probs, Tensor(a!) output, Tensor? maybe_indices"
_RANDOMNESS = "bool deterministic, Generator? gen"


def top_k_renorm_probs(probs: Tensor, top_k: Tensor | int) -> Tensor:
    require_tensor("probs", probs)
    return renormalize_probs(probs, top_k=_cast("top_k", top_k), out=probs.new_empty(probs.shape, dtype=torch.float32))


def top_p_renorm_probs(probs: Tensor, top_p: Tensor | float) -> Tensor:
    require_tensor("probs", probs)
    return renormalize_probs(probs, top_p=_cast("top_p", top_p), out=probs.new_empty(probs.shape, dtype=torch.float32))


top_k_renorm_prob = top_k_renorm_probs
top_p_renorm_prob = top_p_renorm_probs


def top_p_sampling_from_probs(
    probs: Tensor,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
) -> Tensor:
    return _sample(probs, None, indices, generator, {"top_p": top_p}, check_nan=check_nan)


def min_p_sampling_from_probs(
    probs: Tensor,
    min_p: Tensor | float,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
) -> Tensor:
    return _sample(probs, None, indices, generator, {"min_p": min_p}, check_nan=check_nan)


def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    top_k: Tensor | int,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
) -> Tensor:
    check_choice("filter_apply_order", filter_apply_order, ("top_k_first", "joint"))
    filters = {"top_k": top_k, "top_p": top_p}
    return _sample(probs, None, indices, generator, filters, joint=filter_apply_order == "joint", check_nan=check_nan)


@RAW.define("top_k_renorm_probs(Tensor probs, Tensor(a!) renorm_probs, Tensor? maybe_top_k_arr, int top_k_val) -> ()")
@own_names
def _raw_top_k_renorm(probs: Tensor, renorm_probs: Tensor, top_ks: Tensor | None, top_k: int) -> None:
    renormalize_probs(probs, top_k=_either(top_ks, top_k), out=renorm_probs)


@RAW.define("top_p_renorm_probs(Tensor probs, Tensor(a!) renorm_probs, Tensor? maybe_top_p_arr, float top_p_val) -> ()")
@own_names
def _raw_top_p_renorm(probs: Tensor, renorm_probs: Tensor, top_ps: Tensor | None, top_p: float) -> None:
    renormalize_probs(probs, top_p=_either(top_ps, top_p), out=renorm_probs)


def _raw_sampler(name: str) -> None:
    """Defines the raw op of one filter."""
    setting = f"Tensor? maybe_{name}_arr, float {name}_val"

    @RAW.define(f"{name}_sampling_from_probs({_DRAWS}, {setting}, {_RANDOMNESS}) -> ()")
    def run(
        probs: Tensor,
        output: Tensor,
        indices: Tensor | None,
        tensor: Tensor | None,
        number: float,
        deterministic: bool,
        generator: Generator | None,
    ) -> None:
        _sample(probs, output, indices, generator, {name: _either(tensor, number)})


_raw_sampler("top_p")
_raw_sampler("min_p")


@RAW.define(
    f"top_k_top_p_sampling_from_probs({_DRAWS}, Tensor? maybe_top_k_arr, float top_k_val, "
    f"Tensor? maybe_top_p_arr, float top_p_val, {_RANDOMNESS}) -> ()"
)
def _raw_joint_sampler(
    probs: Tensor,
    output: Tensor,
    indices: Tensor | None,
    top_ks: Tensor | None,
    top_k: float,
    top_ps: Tensor | None,
    top_p: float,
    deterministic: bool,
    generator: Generator | None,
) -> None:
    filters = {"top_k": _either(top_ks, top_k), "top_p": _either(top_ps, top_p)}
    _sample(probs, output, indices, generator, filters, joint=True)


def _either(tensor: Tensor | None, number: float) -> Any:
    return number if tensor is None else tensor


def _cast(name: str, setting: Any) -> Any:
    if name != "top_k":
        return setting.float() if isinstance(setting, Tensor) else setting
    if isinstance(setting, Tensor):
        return setting if setting.dtype in INDICES else setting.float().clamp(-1, MAX_VOCABULARY).int()
    return int(setting) if isinstance(setting, float) and math.isfinite(setting) else setting


def _for_each_draw(name: str, setting: Any, rows: int, draws: int, indices: Tensor | None) -> Any:
    """Where both lengths fit, the original reads min-p by draw, and the other filters by row."""
    if not isinstance(setting, Tensor):
        return setting
    require(setting.shape in ((rows,), (draws,)), name, f"have shape [{draws}] or [{rows}]", list(setting.shape))
    if len(setting) != rows or (name == "min_p" and rows == draws) or not rows:
        return setting
    return setting[:draws] if indices is None else setting[indices.clamp(0, rows - 1)]


@own_names
def _sample(
    probs: Tensor,
    output: Tensor | None,
    indices: Tensor | None,
    generator: Generator | None,
    filters: dict[str, Any],
    *,
    joint: bool = False,
    check_nan: bool = False,
) -> Tensor:
    require_tensor("probs", probs)
    check_rows("probs", probs)
    if indices is not None:
        require_tensor("indices", indices)
        check_tensor("indices", indices, INDICES, ("draws",))
    require(not (check_nan and probs.isnan().any()), "probs", "hold no NaN", "NaN")
    if output is None:
        output = probs.new_empty(len(probs if indices is None else indices), dtype=torch.int32)
    rows, draws = len(probs), output.numel()
    filters = {name: _for_each_draw(name, _cast(name, value), rows, draws, indices) for name, value in filters.items()}
    if indices is None and draws < rows:
        probs = probs[:draws]
    return sample_probs(probs, **filters, joint=joint, rows=indices, seed=generator, out=output)
