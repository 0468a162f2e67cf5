"""Samples of what comes before and after a draw: processing the logits, and top log-probabilities."""

from functools import partial

import torch

from infernel.runtime.plan import ceil_div
from infernel.sampling.logprobs import top_logprobs
from infernel.sampling.process import LISTS, process_logits
from infernel.testing.entry import BF16, FP16, FP32, Arguments, Entry, Sample
from infernel.testing.inputs import Inputs
from infernel.testing.ops.sampling import LOGPROBS, random_bitmask


def token_list(inputs: Inputs, kind: str, lens: list[int], longest: int, width: int) -> Arguments:
    """Entries past a list's length hold tokens too."""
    tokens = torch.stack([inputs.permutation(width, torch.int32)[:longest] for _ in lens])
    values = {"bias": inputs.normal(len(lens), longest, std=2, dtype=torch.float32)} if kind == "bias" else {}
    return {f"{kind}_tokens": tokens, f"{kind}_lens": inputs.tensor(lens), **values}


def penalties(inputs: Inputs, requests: int, width: int, least_seen: float = 1.0) -> Arguments:
    """A token has been generated if a normal variate reaches `least_seen`."""
    counts = (inputs.normal(requests, width, dtype=torch.float32) - least_seen).mul(3).ceil().clamp(min=0)
    repetition, frequency, presence = inputs.normal(3, requests, std=0.3, dtype=torch.float32)
    return {
        "repetition_penalty": repetition.exp(),
        "frequency_penalty": frequency,
        "presence_penalty": presence,
        "output_counts": counts.int(),
        "prompt_mask": random_bitmask(inputs, requests, ceil_div(width, 32)),
    }


def every_option(inputs: Inputs, requests: int, width: int, longest: int = 300) -> Arguments:
    """The requests take turns to have each list, none and all, and the first has no penalty."""
    arguments = penalties(inputs, requests, width)
    for name, off in ("repetition_penalty", 1), ("frequency_penalty", 0), ("presence_penalty", 0):
        arguments[name][0] = off
    for turn, kind in enumerate(LISTS):
        lens = [longest - index % 7 if index % 5 in (turn, 4) else 0 for index in range(requests)]
        arguments |= token_list(inputs, kind, lens, longest, width)
    return arguments


def _by_request(inputs: Inputs) -> Arguments:
    """With padding, a request and tokens that do not exist, a list longer than its row, and a bias given twice."""
    arguments = every_option(inputs, 6, 2500)
    for kind in LISTS:
        arguments[f"{kind}_tokens"][:, 3], arguments[f"{kind}_tokens"][:, 5] = -1, 2500
    arguments["banned_lens"][1] = 999
    arguments["bias_tokens"][:, 7] = arguments["bias_tokens"][:, 200]
    return arguments | {
        "logits": inputs.normal(9, 2500, std=3),
        "requests": inputs.tensor([4, 2, -1, 0, 5, 1, 6, 3, 4]),
    }


def _numbers(inputs: Inputs) -> Arguments:
    counts = penalties(inputs, 3, 777)["output_counts"]
    shared = {"repetition_penalty": 1.3, "presence_penalty": inputs.tensor(0.5, torch.float32)}
    return {"logits": inputs.normal(3, 800)[:, 5:782], "output_counts": counts, **shared}


def scored_tokens(inputs: Inputs, shape: tuple[int, int], count: int, std: float = 3.0) -> Arguments:
    tokens = inputs.permutation(max(shape))[: shape[0]] % shape[1]
    return {"logits": inputs.normal(*shape, std=std), "tokens": tokens, "count": count}


def _hostile_rows(inputs: Inputs) -> Arguments:
    """Rows of NaN, of both zeros, of few values, of few tokens, with infinities, and with its best side by side."""
    logits = inputs.normal(6, 5100, std=3)[:, 3:5004]
    logits[0], logits[1], logits[2] = torch.nan, logits[1] * 0, logits[2].round()
    logits[3, :-4], logits[4, ::2000] = -torch.inf, torch.inf
    logits[5, 4090:4101] += 20
    return {"logits": logits, "tokens": inputs.tensor([7, 5000, 9, -1, 2000, 5001]), "count": 20}


ENTRIES = [
    Entry(
        "sampling",
        process_logits,
        LOGPROBS,
        samples=[
            Sample("every option, by request", _by_request),
            Sample("penalties that all rows share", _numbers, FP16),
            Sample(
                "a bias in few blocks",
                lambda inputs: {"logits": inputs.normal(2, 4100), **token_list(inputs, "bias", [2, 0], 9, 4100)},
                FP32,
            ),
            Sample("no rows", lambda inputs: {"logits": inputs.normal(0, 64)}, BF16),
        ],
    ),
    Entry(
        "sampling",
        top_logprobs,
        LOGPROBS,
        samples=[
            Sample("hostile rows", _hostile_rows),
            Sample("more groups than are chosen", partial(scored_tokens, shape=(2, 9000), count=33), FP32),
            Sample("the whole of a narrow row", partial(scored_tokens, shape=(3, 19), count=19), FP16),
            Sample("only the given token", partial(scored_tokens, shape=(3, 500), count=0), BF16),
            Sample("no rows", partial(scored_tokens, shape=(0, 64), count=5), BF16),
        ],
    ),
]
