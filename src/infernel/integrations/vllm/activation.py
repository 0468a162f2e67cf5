"""Gated activations."""

from typing import Any

from torch import Tensor
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers import activation as stock

import infernel
from infernel.integrations.vllm.families import Coverage
from infernel.integrations.vllm.opaque import opaque


@opaque()
def gated_activation(x: Tensor, activation: str) -> Tensor:
    return infernel.gated_activation(x, activation=activation)


class GatedSilu(stock.SiluAndMul):
    def forward(self, x: Tensor) -> Tensor:
        return gated_activation(x, "silu")


class GatedGelu(stock.GeluAndMul):
    def forward(self, x: Tensor) -> Tensor:
        return gated_activation(x, "gelu_tanh" if self.approximate == "tanh" else "gelu")


def register() -> None:
    CustomOp.register_oot(GatedSilu, name="SiluAndMul")
    CustomOp.register_oot(GatedGelu, name="GeluAndMul")


def describe(module: Any) -> Coverage | None:
    if isinstance(module, GatedSilu | GatedGelu):
        return Coverage("gated activation")
    is_stock = type(module).__module__ == stock.__name__
    return Coverage("activation", f"infernel has no {type(module).__name__}") if is_stock else None
