"""What top-k, top-p and min-p keep, stated by sorting, and the checks of their settings."""

import math
from typing import Any

import torch
from torch import Tensor

from infernel.runtime.checks import FLOATS, INDICES, check_tensor, require

# One program holds a 64th of a row in its registers.
MAX_VOCABULARY = 2**20
# Keeps the reciprocal finite and above zero.
TEMPERATURE_RANGE = 1e-30, 1e30
_INTEGERS: tuple[Any, ...] = int, torch.SymInt
_NUMBERS: tuple[Any, ...] = *_INTEGERS, float, torch.SymFloat
_SETTINGS: tuple[Any, ...] = *_NUMBERS, Tensor

Setting = Tensor | float
"""One number for all rows, or a tensor with one for each."""


def check_rows(name: str, values: Tensor) -> None:
    check_tensor(name, values, FLOATS, ("rows", "vocabulary"))
    require(0 < values.shape[1] <= MAX_VOCABULARY, name, f"have 1 to {MAX_VOCABULARY} columns", values.shape[1])


def check_setting(name: str, setting: Setting | None, rows: int, *, whole: bool = False) -> None:
    if isinstance(setting, Tensor):
        check_tensor(name, setting, INDICES if whole else FLOATS)
        fits = setting.shape in ((), (1,), (rows,))
        require(fits, name, f"have shape [{rows}] or one element", f"shape {list(setting.shape)}")
    elif setting is not None:
        require(not math.isnan(setting), name, "be a number", setting)
        require(not whole or setting.is_integer() or math.isinf(setting), name, "be a whole number", setting)


def traced_settings(like: Tensor, **settings: Any) -> list[Any]:
    """Makes tensors of the numbers that `torch.compile` takes for variable, or it would compile each value in."""
    traced = {name: _traced(name, setting, like) for name, setting in settings.items()}
    top_k, top_p = settings["top_k"], settings["top_p"]
    # A tensor costs a sampler a search for the cutoff. `&` makes one guard, and so only one more graph.
    are_numbers = isinstance(top_k, _NUMBERS) and isinstance(top_p, _NUMBERS)
    if "min_p" in traced and are_numbers and (top_k < 0) & (top_p >= 1):
        if isinstance(traced["top_p"], Tensor) and isinstance(traced["min_p"], _SETTINGS):
            # The factor is 1. Were `top_p` left unused, this trace and every later one would compile it in.
            traced["min_p"] = traced["min_p"] * traced["top_p"].clamp(max=1)
        traced |= {"top_k": -1, "top_p": 1.0}
    return [*traced.values()]


def _traced(name: str, setting: Any, like: Tensor) -> Any:
    from torch.fx.experimental.symbolic_shapes import has_static_value

    if not isinstance(setting, _NUMBERS) or has_static_value(setting):
        return setting
    if name == "top_k":
        is_count = isinstance(setting, _INTEGERS) and abs(setting) < 2**63
        return like.new_full((), setting, dtype=torch.int64) if is_count else setting
    # A bad number is left for the op's check.
    is_valid = setting >= 0 or (name != "temperature" and setting < 0)
    # `new_full` would compile a float in.
    return like.new_ones((), dtype=torch.float32) * setting if is_valid else setting


def may_limit_count(top_k: Setting, width: int) -> bool:
    return isinstance(top_k, Tensor) or 0 <= top_k < width


def may_limit_mass(top_p: Setting) -> bool:
    return isinstance(top_p, Tensor) or top_p < 1


def as_column(setting: Setting, like: Tensor) -> Tensor:
    """Rounded to fp32, as the kernels read it."""
    return torch.as_tensor(setting, dtype=torch.float32, device=like.device).to(like.dtype).reshape(-1, 1)


def possible_logits(logits: Tensor, precision: torch.dtype) -> Tensor:
    """A copy in which NaN is `-inf`, and `inf` the largest fp32."""
    return logits.to(precision).nan_to_num(-torch.inf, torch.finfo(torch.float32).max, -torch.inf)


def limits(top_k: Setting, top_p: Setting, values: Tensor) -> tuple[Tensor, Tensor]:
    """The two settings as columns, with infinity where they are off."""
    count, mass = as_column(top_k, values), as_column(top_p, values)
    return count.where((count >= 0) & (count < values.shape[1]), torch.inf), mass.where(mass < 1, torch.inf)


def kept_by_rank(values: Tensor, probs: Tensor, top_k: Setting, top_p: Setting, joint: bool) -> Tensor:
    """Which tokens top-k and top-p keep. `values` rank them, and hold no NaN."""
    if not may_limit_count(top_k, values.shape[1]) and not may_limit_mass(top_p):
        return torch.ones_like(values, dtype=torch.bool)
    count, mass = limits(top_k, top_p, values)
    ranked, order = values.sort(descending=True)
    last = values.shape[1] - 1
    cutoff = ranked.gather(1, (count - 1).clamp(0, last).long().expand(len(values), 1))
    if not joint:
        renormalized = mass * probs.where(values >= cutoff, 0).sum(1, keepdim=True)
        mass = renormalized.where(count.isfinite() & mass.isfinite(), mass)
    below_limit = (probs.gather(1, order).cumsum(1) < mass).sum(1, keepdim=True)
    return values >= cutoff.maximum(ranked.gather(1, below_limit.clamp(max=last)))
