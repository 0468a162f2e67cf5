"""Samples of the samplers, their filters and the token bitmask."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from infernel.runtime.plan import ceil_div
from infernel.sampling.bitmask import apply_token_bitmask
from infernel.sampling.renormalize import renormalize_probs
from infernel.sampling.sample import sample, sample_probs
from infernel.testing.entry import BF16, EXACT, FP16, FP32, ONE_ROUNDING, Arguments, Entry, Sample, Tolerance
from infernel.testing.inputs import Inputs

# Most probabilities are below any useful absolute tolerance, and a wrongly kept token must not pass.
RELATIVE = {dtype: Tolerance(1e-30, tolerance.relative) for dtype, tolerance in ONE_ROUNDING.items()}
LOGPROBS = {torch.float32: Tolerance(1e-5, 1e-5)}


def random_probs(inputs: Inputs, *shape: int, std: float = 3.0) -> Tensor:
    return inputs.poisoned(*shape).copy_(inputs.normal(*shape, std=std, dtype=torch.float32).softmax(-1))


def random_bitmask(inputs: Inputs, rows: int, words: int) -> Tensor:
    low, high = (inputs.normal(rows, words, std=2**20, dtype=torch.float32).int() for _ in range(2))
    return (low >> 2 & 0xFFFF) | (high >> 2 << 16)


def _settings(inputs: Inputs, **settings: Any) -> Arguments:
    """Lists become tensors."""
    dtypes = {
        "top_k": torch.int32,
        "rows": torch.int32,
        "requests": torch.int32,
        "seed": torch.int64,
        "offset": torch.int64,
    }
    return {
        name: inputs.tensor(value, dtypes.get(name, torch.float32)) if isinstance(value, list) else value
        for name, value in settings.items()
    }


def probs_batch(inputs: Inputs, shape: tuple[int, int], std: float = 3.0, **settings: Any) -> Arguments:
    return {"probs": random_probs(inputs, *shape, std=std), **_settings(inputs, **settings)}


def logits_batch(inputs: Inputs, shape: tuple[int, int], std: float = 3.0, **settings: Any) -> Arguments:
    return {"logits": inputs.normal(*shape, std=std), **_settings(inputs, **settings)}


def _hostile_probs(inputs: Inputs, **settings: Any) -> Arguments:
    """Rows of NaN, of zeros, of one value, of few values, with few tokens, and a plain one; stored transposed."""
    probs = inputs.poisoned(777, 6).T.copy_(random_probs(inputs, 6, 777))
    probs[0], probs[1], probs[2] = torch.nan, 0, 1 / 777
    probs[3] = probs[3].log2().div(8).round().mul(8).exp2()
    probs[4, 9:] = 0
    probs[5, ::7] = torch.nan
    return {"probs": probs, **_settings(inputs, **settings)}


def _in_place(inputs: Inputs) -> Arguments:
    arguments = probs_batch(inputs, (1, 8100), std=0.1, top_p=0.9)
    return arguments | {"out": arguments["probs"]}


def _mixed_batch(inputs: Inputs) -> Arguments:
    """A greedy row, an unfiltered one, each filter alone, all at once, and a row of NaN."""
    logits = inputs.normal(7, 1111, std=2)[:, 5:1006]
    logits[6] = torch.nan
    return _settings(
        inputs,
        logits=logits,
        temperature=[0.0, 1.0, 0.7, 1.3, 2.0, 0.9, 1.0],
        top_k=[5, -1, 40, 2**30, -1, 100, 3],
        top_p=[0.5, 1.0, 1.0, 0.8, 1.0, 0.7, 0.9],
        min_p=[0.0, 0.0, 0.0, 0.0, 0.2, 0.05, 0.0],
        bitmask=random_bitmask(inputs, 7, 31),
        seed=[3, -4, 2**40, 6, 7, 8, 9],
        offset=[0, 1, 2, 2**33, 4, 5, 6],
        logprobs=inputs.poisoned(7, dtype=torch.float32),
        out=inputs.poisoned(14, dtype=torch.int32)[::2],
    )


def _by_request(inputs: Inputs) -> Arguments:
    """The last two rows have none."""
    settings: Arguments = {
        "temperature": [0.7, 0.0, 2.0],
        "top_k": [40, 3, -1],
        "top_p": [1.0, 0.5, 0.9],
        "seed": [3, 4, 2**40],
    }
    return logits_batch(inputs, (6, 600), requests=[2, 0, 2, 1, -1, 3], offset=[*range(6)], min_p=0.01, **settings)


def masked_logits(inputs: Inputs, shape: tuple[int, int]) -> Arguments:
    return {"logits": inputs.normal(*shape), "bitmask": random_bitmask(inputs, shape[0], ceil_div(shape[1], 32))}


def _masked_rows(inputs: Inputs) -> Arguments:
    bitmask = random_bitmask(inputs, 5, 70)
    bitmask[:, 3:9], bitmask[:, 11:20] = 0, -1
    logits = inputs.normal(6, 2400)[:, 3:2300]
    logits[:, ::5] = torch.nan
    return {"logits": logits, "bitmask": bitmask, "rows": inputs.tensor([4, 1, 5, -1, 1, 99])}


ENTRIES = [
    Entry(
        "sampling",
        sample,
        LOGPROBS,
        samples=[
            Sample("a mixed batch", _mixed_batch, BF16),
            Sample(
                "several chunks", partial(logits_batch, shape=(1, 5000), top_k=300, top_p=0.9, seed=2**35 + 1), FP32
            ),
            Sample("no filter", partial(logits_batch, shape=(3, 8300), temperature=1.5, seed=5, offset=[9]), FP16),
            Sample("no rows", partial(logits_batch, shape=(0, 64), seed=0), FP32),
            Sample("settings by request", _by_request, BF16),
        ],
    ),
    Entry(
        "sampling",
        sample_probs,
        EXACT,
        samples=[
            Sample("min-p", partial(probs_batch, shape=(3, 500), min_p=[0.01, 0.0, 2.0], seed=1), FP32),
            Sample(
                "joint, by row index",
                partial(
                    probs_batch,
                    shape=(2, 8500),
                    top_k=[900, 9, -1, 5],
                    top_p=0.8,
                    joint=True,
                    rows=[1, 0, 1, 2],
                    seed=2,
                ),
                FP32,
            ),
            Sample("hostile rows", partial(_hostile_probs, top_k=30, top_p=0.6, seed=3), FP32),
        ],
    ),
    Entry(
        "sampling",
        renormalize_probs,
        RELATIVE,
        samples=[
            Sample(
                "hostile rows",
                partial(_hostile_probs, top_k=[4, 4, 0, 100, 50, -1], top_p=[1.0, 0.5, 0.5, 0.9, 1.0, 1.0]),
                FP32,
            ),
            Sample("flat, in place", _in_place, FP32),
            Sample("top-k with ties", partial(probs_batch, shape=(2, 9001), std=1.0, top_k=700), BF16),
        ],
    ),
    Entry(
        "sampling",
        apply_token_bitmask,
        EXACT,
        samples=[
            Sample("all rows", partial(masked_logits, shape=(3, 4100))),
            Sample("some rows of a view, with padding", _masked_rows),
            Sample("a true vocabulary", lambda inputs: _masked_rows(inputs) | {"vocab_size": 2261}, BF16),
            Sample("no rows", partial(masked_logits, shape=(0, 64))),
        ],
    ),
]
