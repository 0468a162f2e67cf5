"""The plan of a whole layer: those of its steps, joined through scratch."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from infernel.moe.fused import FusedMoe
from infernel.runtime.gpu import Gpu
from infernel.runtime.plan import Plan, Reinterpreted, Scratch


def plan(call: FusedMoe, gpu: Gpu) -> Plan:
    """The steps are planned on tensors that have no memory, and each of those is then replaced with scratch."""
    stand_ins: list[tuple[Tensor, Scratch]] = []

    def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        stand_ins.append((tensor, Scratch(tensor.numel(), dtype)))
        return tensor

    def resolved(value: Any) -> Any:
        if isinstance(value, tuple):
            items = map(resolved, value)
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        if isinstance(value, Reinterpreted):
            return replace(value, tensor=resolved(value.tensor))
        if isinstance(value, Tensor):
            # The steps' only views are of whole buffers.
            storage = value.untyped_storage()
            return next((scratch for tensor, scratch in stand_ins if tensor.untyped_storage() is storage), value)
        return value

    return [
        replace(launch, arguments={name: resolved(value) for name, value in launch.arguments.items()})
        for step in (call.steps(allocate) if call.out.numel() else ())
        for launch in step.plan(gpu)
    ]
