"""Samples of the ops on pooled states: the gated delta rule and the causal convolution."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from infernel import causal_conv1d, gated_delta_rule
from infernel.testing.entry import BF16, ONE_ROUNDING, Arguments, Entry, Sample, Tolerance
from infernel.testing.inputs import Inputs

Lengths = int | Sequence[int]
"""The sequences' lengths, or the number of a decode step's."""

# An fp32 state has the errors of the 16-bit products that made it. `tests/ops/test_recurrent.py` is stricter.
DELTA_TOLERANCES = {
    torch.float16: Tolerance(5e-4, 2**-9),
    torch.bfloat16: Tolerance(4e-3, 2**-7),
    torch.float32: Tolerance(1e-2, 2**-7),
}
# A sum of a few products, which may cancel.
CONV_TOLERANCES = {dtype: Tolerance(4e-6, relative) for dtype, (_, relative) in ONE_ROUNDING.items()}


def _sequences(inputs: Inputs, lengths: Lengths, columns: Sequence[int], hostile: bool) -> tuple[Arguments, int, int]:
    """The arguments that describe a batch, its tokens and the pool's size. Slot 0 is never used.

    A hostile batch has two padding sequences, first chunks, and rows after the last sequence.
    """
    count = lengths if isinstance(lengths, int) else len(lengths)
    used = count * max(columns, default=1)
    batch: Arguments = {"slots": (inputs.permutation(used + 1, torch.int32)[:used] + 1).view(count, *columns)}
    if hostile:
        batch["slots"][1], batch["slots"][-1] = -1, 0
        batch |= {"has_state": inputs.tensor([index % 3 != 2 for index in range(count)], torch.bool), "padding_slot": 0}
    if isinstance(lengths, int):
        return batch, count, used + 2
    return batch | {"query_starts": inputs.tensor([0, *accumulate(lengths)])}, sum(lengths) + 2 * hostile, used + 2


def _spoil_stale_states(arguments: Arguments) -> Arguments:
    """Puts NaN in the slots of first chunks, which must not read them."""
    if "has_state" in arguments and not arguments["states"].is_meta:
        arguments["states"][arguments["slots"][~arguments["has_state"]].clamp(min=0).long()] = torch.nan
    return arguments


def delta_batch(
    inputs: Inputs,
    lengths: Lengths,
    heads: tuple[int, int] = (2, 4),
    sizes: tuple[int, int] = (32, 16),
    accepted: Sequence[int] | None = None,
    state_dtype: torch.dtype | None = torch.float32,
    hostile: bool = False,
) -> Arguments:
    """`heads` and `sizes` are the keys' and the values'. Heads remember from about one token to hundreds."""
    (key_heads, value_heads), (key_size, value_size) = heads, sizes
    batch, tokens, pool = _sequences(inputs, lengths, [] if accepted is None else [4], hostile)
    widths = key_heads * key_size, key_heads * key_size, value_heads * value_size
    query, key, value = inputs.normal(tokens, sum(widths)).split(widths, 1)
    b, a = inputs.normal(tokens, 2 * value_heads).split(value_heads, 1)
    arguments = {
        "query": query.unflatten(1, (key_heads, key_size)),
        "key": key.unflatten(1, (key_heads, key_size)),
        "value": value.unflatten(1, (value_heads, value_size)),
        "a": a,
        "b": b,
        "a_log": inputs.tensor(torch.linspace(-6, 0, value_heads), torch.float32),
        "dt_bias": inputs.normal(value_heads, std=0.5),
        "states": inputs.normal(pool, value_heads, value_size, key_size, std=0.25, dtype=state_dtype),
        "out": inputs.poisoned(tokens, value_heads, value_size),
    }
    return _spoil_stale_states(arguments | batch | ({} if accepted is None else {"accepted": inputs.tensor(accepted)}))


def conv_batch(
    inputs: Inputs,
    lengths: Lengths,
    channels: int = 72,
    width: int = 4,
    accepted: Sequence[int] | None = None,
    hostile: bool = False,
    **options: Any,
) -> Arguments:
    batch, tokens, pool = _sequences(inputs, lengths, [], hostile)
    arguments = {
        "x": inputs.normal(tokens, channels + channels // 2)[:, :channels],
        "weight": inputs.normal(channels, width, std=0.5),
        "states": inputs.normal(pool, width - 1 if accepted is None else width + 2, channels).mT,
        "out": inputs.poisoned(tokens, channels),
        **({} if accepted is None else {"accepted": inputs.tensor(accepted)}),
    }
    return _spoil_stale_states(arguments | batch | options)


def _conv_with_bias(inputs: Inputs) -> Arguments:
    arguments = conv_batch(inputs, [3, 40, 9], channels=21, width=8, silu=False, out=None)
    return arguments | {"bias": inputs.normal(21), "states": arguments["states"].float().contiguous()}


MIXED = {"lengths": [1, 2, 5, 0, 2, 1, 1], "hostile": True}
DRAFTS = {"lengths": [4, 1, 3, 1, 2, 2], "accepted": [4, 1, 1, 3, 2, 1], "hostile": True}
DRAFTS_AND_PROMPTS = {"lengths": [4, 2, 17, 2, 3, 1, 1], "accepted": [2, 1, 0, 4, 0, 0, 1], "hostile": True}
MOSTLY_EMPTY = {"lengths": [66, 1] + [0] * 31}
_delta: Any = partial(partial, delta_batch)
_conv: Any = partial(partial, conv_batch)

ENTRIES = [
    Entry(
        "recurrent",
        gated_delta_rule,
        DELTA_TOLERANCES,
        samples=[
            Sample("mixed", _delta(**MIXED, heads=(1, 2))),
            Sample("decode", _delta(lengths=4, heads=(1, 2), sizes=(40, 24), hostile=True)),
            Sample("drafts", _delta(**DRAFTS, heads=(1, 1), state_dtype=None)),
            Sample("drafts and prompts", _delta(**DRAFTS_AND_PROMPTS, heads=(1, 1), sizes=(24, 20))),
            Sample("one short sequence", _delta(lengths=[3], heads=(1, 3))),
            Sample("several chunks", _delta(lengths=[70, 131], heads=(2, 2), sizes=(24, 72)), BF16),
            Sample("several chunks of bf16", _delta(lengths=[70, 131], heads=(1, 2), sizes=(72, 72)), BF16),
            Sample("one long sequence", _delta(lengths=[200], heads=(1, 1), sizes=(128, 128)), BF16, every_target=True),
            Sample("many sequences", _delta(**MOSTLY_EMPTY, heads=(1, 2), sizes=(128, 128)), BF16, every_target=True),
            Sample("no sequences", _delta(lengths=[])),
        ],
    ),
    Entry(
        "recurrent",
        causal_conv1d,
        CONV_TOLERANCES,
        samples=[
            Sample("mixed", _conv(lengths=[1, 5, 33, 0, 2, 70, 1], channels=136, hostile=True)),
            Sample("decode", _conv(lengths=4, channels=300, hostile=True)),
            Sample("drafts", _conv(**DRAFTS, width=2)),
            Sample("drafts and prompts", _conv(**DRAFTS_AND_PROMPTS)),
            Sample("width 8 with a bias", _conv_with_bias),
            Sample("no sequences", _conv(lengths=[])),
        ],
    ),
]
