"""The ranges that index tensors must lie in. Only checked mode looks at them, since that waits for the GPU."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Bound(NamedTuple):
    """Each element lies from `low` to `high`, both included. Tensors broadcast, and None is no limit."""

    name: str
    values: Tensor | None
    """An absent tensor passes."""
    low: Tensor | int | None
    high: Tensor | int | None
    reason: str
    where: Tensor | bool = True
    """The elements that the op uses."""


Bounds = Iterator[Bound]


def ascending(name: str, starts: Tensor | None, end: int, of: str) -> Bounds:
    """Offsets that cut the `end` rows of a tensor into runs."""
    if starts is not None:
        yield Bound(name, starts, F.pad(starts, (1, 0))[:-1], end, f"it ascends through the rows of {of}")


def check_bounds(op: str, bounds: Iterable[Bound]) -> None:
    """Raises for the first element at fault, so a bound may rely on those before it."""
    for name, values, low, high, reason, where in bounds:
        if values is None:
            continue
        limits = -(2**63) if low is None else low, 2**63 - 1 if high is None else high
        found, lows, highs, used = torch.broadcast_tensors(
            *(torch.as_tensor(item, device=values.device).long() for item in (values, *limits, where))
        )
        if faults := (used.bool() & ((found < lows) | (found > highs))).nonzero()[:1].tolist():
            at = tuple(faults[0])
            index = [place % size for place, size in zip(at[len(at) - values.ndim :], values.shape, strict=True)]
            least, most = int(lows[at]), int(highs[at])
            span = f"at most {most}" if low is None else f"at least {least}" if high is None else f"{least} to {most}"
            raise ValueError(f"{op}: {name}{index or ''} must be {span} ({reason}), got {int(found[at])}")
