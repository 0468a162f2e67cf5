"""Samples of routing, sorting and row movement."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from infernel import combine_rows, gather_rows, route_tokens, sort_by_expert
from infernel.quant.absmax import E4M3
from infernel.testing.entry import BF16, EXACT, FP32, ONE_ROUNDING, Arguments, Entry, Sample
from infernel.testing.inputs import Inputs

DEEPSEEK: Arguments = {"scoring": "sigmoid", "renormalize": True, "groups": 8, "top_groups": 4}


def routing(inputs: Inputs, tokens: int, experts: int, top_k: int, **options: Any) -> Arguments:
    shape = tokens, top_k + options.get("shared_experts", 0)
    outputs = {
        "weights": inputs.poisoned(*shape, dtype=torch.float32),
        "ids": inputs.poisoned(*shape, dtype=torch.int32),
    }
    return {"logits": inputs.normal(tokens, experts), "top_k": top_k, **outputs, **options}


def biased_routing(inputs: Inputs, tokens: int, experts: int, top_k: int, **options: Any) -> Arguments:
    return routing(inputs, tokens, experts, top_k, **DEEPSEEK | options, bias=inputs.normal(experts, std=0.5))


def _degenerate_rows(inputs: Inputs, **options: Any) -> Arguments:
    logits = inputs.normal(5, 384)
    logits[0], logits[1], logits[2], logits[3, 7] = torch.nan, 0.5, -torch.inf, torch.nan
    return {"logits": logits, "top_k": 8, **options}


def _padded_routing(inputs: Inputs) -> Arguments:
    return routing(inputs, 37, 128, 8, shared_experts=1, padding=(inputs.normal(74) > 0.5)[::2])


def _route_views(inputs: Inputs) -> Arguments:
    return {
        "logits": inputs.normal(7, 51).T,
        "top_k": 3,
        "bias": inputs.normal(14, std=0.1, dtype=torch.float32)[::2],
        "weights": inputs.poisoned(51, 5, dtype=torch.float32)[:, 1:4],
        "ids": inputs.poisoned(3, 51, dtype=torch.int64).T,
        **DEEPSEEK | {"groups": 7, "top_groups": 5},
    }


def random_ids(inputs: Inputs, tokens: int, top_k: int, experts: int) -> Tensor:
    """A token's experts all differ."""
    return inputs.normal(tokens, experts, dtype=torch.float32).topk(top_k).indices.int()


def ids_to_sort(inputs: Inputs, tokens: int, top_k: int, experts: int, block_size: int) -> Arguments:
    return {"ids": random_ids(inputs, tokens, top_k, experts), "expert_count": experts, "block_size": block_size}


def _some_local(inputs: Inputs) -> Arguments:
    ids = random_ids(inputs, 70, 6, 40).long()
    ids[3], ids[9, 2] = -1, 2**32 + 12
    return {"ids": ids[:, 1:], "expert_count": 19, "block_size": 7, "first_expert": 11}


def _one_id(inputs: Inputs, expert: int) -> Arguments:
    return {"ids": inputs.tensor([[expert] * 2] * 75), "expert_count": 5, "block_size": 128}


def rows_by_index(inputs: Inputs, rows: int, copies: int, width: int, dtype: torch.dtype | None = None) -> Arguments:
    index = inputs.permutation(rows * copies, torch.int32) // copies
    out = inputs.poisoned(len(index), width, dtype=dtype)
    return {"x": inputs.normal(rows, width, dtype=dtype), "index": index, "out": out}


def _gather_views(inputs: Inputs) -> Arguments:
    index = inputs.tensor([4, 0, -1, 0, 5, 0, 0, 0, 2**32, 0], torch.int64)[::2]
    return {"x": inputs.normal(37, 5).T, "index": index, "out": inputs.poisoned(5, 40)[:, 1:38]}


def rows_to_combine(inputs: Inputs, tokens: int, top_k: int, width: int) -> Arguments:
    return {
        "x": inputs.normal(tokens * top_k, width),
        "slots": inputs.permutation(tokens * top_k, torch.int32).view(tokens, top_k),
        "weights": inputs.normal(tokens, top_k, std=0.3, dtype=torch.float32),
        "out": inputs.poisoned(tokens, width),
    }


def _missing_rows(inputs: Inputs) -> Arguments:
    x, weights = inputs.normal(4, 511), inputs.normal(2, 3).T
    x[0], weights[0, 1] = torch.nan, torch.nan
    return {"x": x, "slots": inputs.tensor([[3, -1], [-1, 4], [1, 2]], torch.int64), "weights": weights}


ENTRIES = [
    Entry(
        "moe",
        route_tokens,
        ONE_ROUNDING,
        samples=[
            Sample("softmax", partial(routing, tokens=3, experts=60, top_k=4, renormalize=True, scale=0.22)),
            Sample("groups", partial(biased_routing, tokens=3, experts=256, top_k=8, shared_experts=2, scale=2.5)),
            Sample("groups of 20", partial(biased_routing, tokens=4, experts=120, top_k=6, groups=6, top_groups=2)),
            Sample("groups of one, views", _route_views),
            Sample("padding", _padded_routing, BF16),
            Sample("NaN and ties", _degenerate_rows, FP32),
            Sample("NaN and ties in groups", partial(_degenerate_rows, **DEEPSEEK), BF16),
            Sample("several warps", partial(routing, tokens=2, experts=1100, top_k=11), FP32),
            Sample("no tokens", partial(routing, tokens=0, experts=8, top_k=2)),
        ],
    ),
    Entry(
        "moe",
        sort_by_expert,
        EXACT,
        samples=[
            Sample("mostly empty experts", partial(ids_to_sort, tokens=5, top_k=8, experts=160, block_size=16), BF16),
            Sample("counted first", partial(ids_to_sort, tokens=350, top_k=3, experts=9, block_size=1), BF16),
            Sample("some experts local, some ids -1", _some_local, BF16),
            Sample("all on one expert", partial(_one_id, expert=3), BF16),
            Sample("all -1", partial(_one_id, expert=-1), BF16),
            Sample("no tokens", partial(ids_to_sort, tokens=0, top_k=2, experts=4, block_size=8), BF16),
        ],
    ),
    Entry(
        "moe",
        gather_rows,
        EXACT,
        samples=[
            Sample("wide", partial(rows_by_index, rows=3, copies=2, width=2500)),
            Sample("fp8", partial(rows_by_index, rows=9, copies=3, width=56, dtype=E4M3), BF16),
            Sample("out of range, views", _gather_views),
            Sample("no rows", partial(rows_by_index, rows=0, copies=1, width=16)),
        ],
    ),
    Entry(
        "moe",
        combine_rows,
        ONE_ROUNDING,
        samples=[
            Sample("wide", partial(rows_to_combine, tokens=3, top_k=6, width=1100)),
            Sample("missing rows", _missing_rows),
            Sample("no tokens", partial(rows_to_combine, tokens=0, top_k=2, width=16)),
        ],
    ),
]
