"""Samples of the ops on attention states: the merge, and lightning attention."""

from functools import partial
from typing import Any

import torch

from infernel.attention.merge import merge_attention
from infernel.recurrent.lightning import lightning_attention
from infernel.testing.entry import ONE_ROUNDING, Arguments, Entry, Sample
from infernel.testing.inputs import Inputs


def two_results(inputs: Inputs, shape: tuple[int, int, int], **options: Any) -> Arguments:
    logs = {name: inputs.normal(*shape[:2], std=2, dtype=torch.float32) for name in ("a_lse", "b_lse")}
    results = {"out": inputs.poisoned(*shape), "lse": inputs.poisoned(*shape[:2], dtype=torch.float32)}
    return {"a": inputs.normal(*shape), "b": inputs.normal(*shape), **logs, **results, **options}


def _with_empty_sides(inputs: Inputs) -> Arguments:
    arguments = two_results(inputs, (13, 5, 48))
    for name, step, infinity in ("a", 2, torch.inf), ("a", 5, -torch.inf), ("b", 3, -torch.inf), ("b", 4, torch.inf):
        arguments[name][::step, 1:], arguments[f"{name}_lse"][::step, 1:] = torch.nan, infinity
    return arguments | {"out": arguments["b"], "lse": arguments["a_lse"]}


def _head_major(inputs: Inputs) -> Arguments:
    arguments = two_results(inputs, (3, 70, 21), base=2, out=None, lse=None)
    return arguments | {"a": inputs.normal(70, 3, 21).transpose(0, 1), "b_lse": arguments["b_lse"].T.contiguous().T}


def lightning_step(inputs: Inputs, shape: tuple[int, int, int, int], in_place: bool = False) -> Arguments:
    sequences, heads, key_size, value_size = shape
    sizes = key_size, key_size, value_size
    query, key, value = inputs.normal(sequences, heads, sum(sizes), std=0.5).split(sizes, 2)
    return {
        "query": query,
        "key": key,
        "value": value,
        "state": inputs.normal(*shape, std=0.25, dtype=torch.float32),
        "slopes": inputs.normal(heads, std=0.5, dtype=torch.float32),
        "new_state": None if in_place else inputs.poisoned(*shape, dtype=torch.float32),
        "out": inputs.poisoned(*value.shape),
    }


def _transposed_state(inputs: Inputs) -> Arguments:
    arguments = lightning_step(inputs, (2, 3, 7, 5), in_place=True)
    return arguments | {"state": arguments["state"].mT.contiguous().mT, "out": None}


ENTRIES = [
    Entry(
        "attention_states",
        merge_attention,
        ONE_ROUNDING,
        samples=[
            Sample("plain", partial(two_results, shape=(9, 4, 128))),
            Sample("empty sides, in place", _with_empty_sides),
            Sample("base 2, head-major", _head_major),
            Sample("no tokens", partial(two_results, shape=(0, 4, 128))),
        ],
    ),
    Entry(
        "attention_states",
        lightning_attention,
        ONE_ROUNDING,
        samples=[
            Sample("plain", partial(lightning_step, shape=(2, 3, 128, 128))),
            Sample("in place", partial(lightning_step, shape=(3, 2, 40, 96), in_place=True)),
            Sample("transposed state", _transposed_state),
            Sample("no sequences", partial(lightning_step, shape=(0, 2, 32, 64))),
        ],
    ),
]
