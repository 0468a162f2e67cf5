"""Samples of the norms."""

from functools import partial
from typing import Any

import torch

from infernel import rms_norm
from infernel.testing.entry import ONE_ROUNDING, Arguments, Entry, Sample
from infernel.testing.inputs import Inputs


def norm_rows(inputs: Inputs, shape: tuple[int, ...], **options: Any) -> Arguments:
    return {"x": inputs.normal(*shape), "weight": inputs.normal(shape[-1]), "out": inputs.poisoned(*shape), **options}


def rows_with_residual(inputs: Inputs, shape: tuple[int, ...], **options: Any) -> Arguments:
    x = inputs.normal(*shape)
    return {"x": x, "weight": inputs.normal(shape[-1]), "residual": inputs.normal(*shape), "out": x, **options}


def gated_heads(inputs: Inputs, shape: tuple[int, int, int]) -> Arguments:
    """The gate is the last third of a projection's output."""
    tokens, heads, size = shape
    return norm_rows(inputs, shape, gate=inputs.normal(tokens, 3 * heads, size, std=3)[:, 2 * heads :])


def _heads_of_fused_qkv(inputs: Inputs) -> Arguments:
    heads = inputs.normal(9, 7, 72)[:, 1:6]
    return {"x": heads, "weight": inputs.normal(72, dtype=torch.float32), "out": heads}


def _transposed(inputs: Inputs) -> Arguments:
    return {
        "x": inputs.normal(111, 6).T,
        "weight": inputs.normal(222)[::2],
        "residual": inputs.normal(6, 120)[:, 3:114],
    }


ENTRIES = [
    Entry(
        "norm",
        rms_norm,
        ONE_ROUNDING,
        samples=[
            Sample("plain", partial(norm_rows, shape=(3, 4096))),
            Sample("residual, in place", partial(rows_with_residual, shape=(2, 3, 3584))),
            Sample("Gemma with residual", partial(rows_with_residual, shape=(19, 500), weight_offset=1.0, eps=0.25)),
            Sample("wider than the registers", partial(rows_with_residual, shape=(2, 20001))),
            Sample("heads of a fused QKV", _heads_of_fused_qkv),
            Sample("transposed", _transposed),
            Sample("no rows", partial(norm_rows, shape=(0, 64))),
            Sample("no weight, in place", partial(rows_with_residual, shape=(5, 3, 512), weight=None)),
            Sample("gated", partial(gated_heads, shape=(7, 3, 72))),
        ],
    )
]
