"""Samples and benchmarks of the activations."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from infernel import gated_activation
from infernel.activation.gated import ACTIVATIONS
from infernel.testing import peers
from infernel.testing.entry import ONE_ROUNDING, Arguments, Benchmark, Entry, Sample
from infernel.testing.inputs import Inputs


def _joined(inputs: Inputs, tokens: int, width: int, activation: str) -> Arguments:
    return {"x": inputs.normal(tokens, 2 * width), "out": inputs.poisoned(tokens, width), "activation": activation}


def _separate(inputs: Inputs) -> Arguments:
    gate = inputs.normal(3, 11, 50)[:, 1:, 5:45]
    return {"x": gate, "up": inputs.normal(10, 40, 3).permute(2, 0, 1), "out": gate}


def _saturated(inputs: Inputs, activation: str) -> Arguments:
    gate = inputs.tensor([[-6e4, -200, -30, -0.0, 30, 200, 6e4]], inputs.dtype)
    return {"x": gate, "up": inputs.normal(1, 7, std=0.1), "activation": activation}


def _peer(ops: Callable[[], Any], x: Tensor, out: Tensor, activation: str) -> Callable[[], Any]:
    return partial(getattr(ops(), f"{activation}_and_mul"), out, x)


PEERS = {"vLLM": partial(_peer, lambda: peers.vllm()._C), "SGLang": partial(_peer, peers.sglang_ops)}

ENTRIES = [
    Entry(
        "activation",
        gated_activation,
        ONE_ROUNDING,
        samples=[
            *(Sample(name, partial(_joined, tokens=3, width=3420, activation=name)) for name in ACTIVATIONS),
            *(Sample(f"{name}, huge gates", partial(_saturated, activation=name)) for name in ACTIVATIONS),
            Sample("separate and strided, in place", _separate),
            Sample("no rows", partial(_joined, tokens=0, width=8, activation="silu")),
        ],
        benchmarks=[
            Benchmark(
                f"{label}, {tokens} x {width}",
                partial(_joined, tokens=tokens, width=width, activation=name),
                6 * tokens * width,
                peers=PEERS,
            )
            for label, name, tokens, width in [
                *((name, name, tokens, 14336) for name in ACTIVATIONS for tokens in (16, 8192)),
                ("untuned, silu", "silu", 777, 18944),
            ]
        ],
    )
]
