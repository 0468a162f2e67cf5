"""Settings that an engine keeps for each request, and that a row of logits finds by its request's index."""

from collections.abc import Mapping

import torch
from torch import Tensor

from infernel.runtime.bounds import Bound, Bounds
from infernel.runtime.checks import require


def by_request(**settings: Tensor | float | None) -> dict[str, Tensor]:
    """Numbers and scalar tensors are shared by all requests."""
    return {name: setting for name, setting in settings.items() if isinstance(setting, Tensor) and setting.ndim}


def count_requests(tensors: Mapping[str, Tensor], requests: Tensor | None, rows: int) -> int:
    """The length that all the tensors must have."""
    if requests is None or not tensors:
        return rows
    name, first = next(iter(tensors.items()))
    require(first.shape[0] or not rows, name, "have an entry for each request", "none")
    return first.shape[0]


def request_bounds(tensors: Mapping[str, Tensor], requests: Tensor | None) -> Bounds:
    for name, tensor in [*tensors.items()][:1]:
        yield Bound("requests", requests, None, tensor.shape[0] - 1, f"an entry of {name}, or negative for padding")


def gather_by_request(tensors: Mapping[str, Tensor], requests: Tensor) -> dict[str, Tensor]:
    """Each row's entry, or zeros if its request does not exist."""
    gathered = {}
    for name, tensor in tensors.items():
        index = requests.clamp(0, tensor.shape[0] - 1)
        gathered[name] = torch.where((index == requests).view(-1, *[1] * (tensor.ndim - 1)), tensor[index], 0)
    return gathered
