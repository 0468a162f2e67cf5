"""Whether a peer computed what we did. The bounds allow for another's roundings, and not for a wrong row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Outcome = Mapping[str, Any]
"""A call's arguments after it has run, and its results."""

# Of a row's largest value: a few last places of bf16, and the widest step between codes of e4m3 and of int8.
ROUNDINGS, E4M3_STEP, INT8_STEP = 2**-5, 2**-3, 1.5 / 127


def row_difference(ours: Tensor | list[Tensor] | tuple[Tensor, ...], theirs: Any) -> float:
    """The largest difference, as a share of the largest value in its row. A wrong row gives about 1 or more."""
    if not isinstance(ours, Tensor):
        return max(row_difference(*pair) for pair in zip(ours, theirs, strict=True))
    if ours.numel() != theirs.numel():
        return torch.inf
    if ours.itemsize > 1 and torch.equal(ours, theirs):
        return 0.0
    precision = torch.float32 if ours.is_floating_point() else torch.float64
    ours, theirs = ours.to(precision), theirs.to(precision).reshape(ours.shape)
    same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    largest = ours.abs().nan_to_num_(0, 0).amax(-1, keepdim=True)
    return (ours - theirs).abs_().div_(largest).nan_to_num_(torch.inf, torch.inf).masked_fill_(same, 0).max().item()


class Disagreement(Exception):
    pass


@dataclass(frozen=True)
class Agreement:
    bounds: Mapping[str, float]
    """The difference allowed in each output, in the order in which a call returns them if it does."""
    measure: Callable[[Outcome, Outcome], Mapping[str, float]] | None = None
    """Gives the differences in place of `row_difference`, for results that may rightly differ."""

    def outcome(self, arguments: Outcome, returned: Any, *, is_ours: bool) -> Outcome:
        """We write to the outputs that are among the arguments. A peer that cannot returns its own."""
        results = () if returned is None else returned if isinstance(returned, tuple | list) else (returned,)
        named = dict(zip(self.bounds, results, strict=False)) | {"returned": returned}
        return {**named, **arguments} if is_ours else {**arguments, **named}

    def check(self, ours: Outcome, theirs: Outcome) -> float:
        """Returns the largest difference, or raises `Disagreement`."""
        if self.measure:
            differences = self.measure(ours, theirs)
        else:
            differences = {name: row_difference(ours[name], theirs[name]) for name in self.bounds}
        for name, bound in self.bounds.items():
            if not differences[name] <= bound:
                raise Disagreement(f"{name} differs by {differences[name]:.3g}, and {bound:.3g} is allowed")
        return max(differences.values())


def close(*outputs: str, bound: float = ROUNDINGS) -> Agreement:
    return Agreement(dict.fromkeys(outputs, bound))


def equal(*outputs: str) -> Agreement:
    return close(*outputs, bound=0.0)
