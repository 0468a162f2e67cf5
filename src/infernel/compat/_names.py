"""Lets errors speak of arguments by the original's names."""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

# What the replaced libraries call each native argument. A function's signature picks among them.
_ORIGINALS = {
    "block_table": "block_tables",
    "cos_sin": "cos_sin_cache cos",
    "destination_ids": "dst_indices",
    "destinations": "dst",
    "eps": "epsilon",
    "key_scale": "k_scale",
    "norm_bias": "bias",
    "norm_weight": "weight",
    "out": "output",
    "positions": "input_positions",
    "prompt_starts": "cu_seqlens",
    "seq_lens": "context_lens sequence_lengths",
    "slots": "slot_mapping",
    "source_ids": "src_indices",
    "sources": "src",
    "tokens": "input_tokens",
    "value_scale": "v_scale",
    "x": "input ins",
}


def own_names(function: Callable[P, R]) -> Callable[P, R]:
    """A failed check's message starts with the native op's name for the argument. This puts the function's there."""

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            return function(*arguments, **keywords)
        except (TypeError, ValueError) as error:
            parameters = inspect.signature(function).parameters
            if found := re.match(r"(\w+)(?:\[\d+\])?( must .*)", str(error), re.DOTALL):
                own = [name for name in (found[1], *_ORIGINALS.get(found[1], "").split()) if name in parameters]
                error.args = (own[0] + found[2],) if own else error.args
            raise

    return call
