"""Samples of the activations."""

from functools import partial

from infernel import gated_activation
from infernel.activation.gated import ACTIVATIONS
from infernel.testing.entry import ONE_ROUNDING, Arguments, Entry, Sample
from infernel.testing.inputs import Inputs


def joined_gates(inputs: Inputs, tokens: int, width: int, activation: str) -> Arguments:
    return {"x": inputs.normal(tokens, 2 * width), "out": inputs.poisoned(tokens, width), "activation": activation}


def _separate(inputs: Inputs) -> Arguments:
    gate = inputs.normal(3, 11, 50)[:, 1:, 5:45]
    return {"x": gate, "up": inputs.normal(10, 40, 3).permute(2, 0, 1), "out": gate}


def _saturated(inputs: Inputs, activation: str) -> Arguments:
    gate = inputs.tensor([[-6e4, -200, -30, -0.0, 30, 200, 6e4]], inputs.dtype)
    return {"x": gate, "up": inputs.normal(1, 7, std=0.1), "activation": activation}


ENTRIES = [
    Entry(
        "activation",
        gated_activation,
        ONE_ROUNDING,
        samples=[
            *(Sample(name, partial(joined_gates, tokens=3, width=3420, activation=name)) for name in ACTIVATIONS),
            *(Sample(f"{name}, huge gates", partial(_saturated, activation=name)) for name in ACTIVATIONS),
            Sample("separate and strided, in place", _separate),
            Sample("no rows", partial(joined_gates, tokens=0, width=8, activation="silu")),
        ],
    )
]
