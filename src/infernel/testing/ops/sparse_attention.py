"""Samples of sparse attention and its index."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from infernel.attention.sparse.index import BLOCK_SIZE, SparseIndex
from infernel.attention.sparse.op import sparse_attention
from infernel.compat._ops.extended import vertical_slash_index
from infernel.runtime.plan import ceil_div
from infernel.testing.entry import BF16, EXACT, FP16, FP32, Arguments, Entry, Sample
from infernel.testing.inputs import Inputs
from infernel.testing.ops.attention import TOLERANCES


def lines(
    inputs: Inputs,
    lengths: Sequence[int],
    queries: Sequence[int],
    heads: int,
    counts: tuple[int, int, int],
    **options: Any,
) -> Arguments:
    """Random verticals and slashes, some past the shorter sequences. They are the same for every seed."""
    verticals, scattered, local = counts
    noise = torch.rand(2, len(lengths), heads, max(lengths), generator=torch.Generator().manual_seed(0))
    noise[1, ..., :local] = 2
    return {
        "verticals": inputs.tensor(noise[0].topk(verticals).indices.sort().values),
        "slashes": inputs.tensor(noise[1].topk(scattered + local).indices.sort(descending=True).values),
        "query_lens": inputs.tensor(queries),
        "seq_lens": inputs.tensor(lengths),
        "max_queries": max(queries),
        **options,
    }


def _index_sample(name: str, *arguments: Any, **options: Any) -> Sample:
    return Sample(name, lambda inputs: lines(inputs, *arguments, **options), BF16)


def _some_of_each_head(inputs: Inputs) -> Arguments:
    arguments = lines(inputs, [300], [300], 4, (9, 20, 0), block_size=8)
    counts = {"vertical_counts": inputs.tensor([9, 0, 4, 99]), "slash_counts": inputs.tensor([0, 20, 7, 1])}
    return arguments | counts | {"verticals": arguments["verticals"].long().mT.contiguous().mT}


def sparse_batch(
    inputs: Inputs,
    lengths: Sequence[int],
    queries: Sequence[int],
    *,
    packed: bool = False,
    heads: tuple[int, int] = (4, 2),
    sizes: tuple[int, int] = (64, 64),
    listed: tuple[int, int] = (3, 70),
    slopes: Sequence[int] = (),
    **options: Any,
) -> Arguments:
    """Lists in no order, with repeats, keys on both sides of the sequence, and counts from 0 to past the lists."""
    generator, longest = torch.Generator().manual_seed(0), max(lengths)
    shape = len(lengths), heads[0], ceil_div(max(queries), BLOCK_SIZE)
    index = []
    for most, low in zip(listed, (-40, -3), strict=True):
        index.append(inputs.tensor(torch.randint(0, most + 2, shape, generator=generator)))
        index.append(inputs.tensor(torch.randint(low, longest + 3, (*shape, most), generator=generator)))
    tokens = (sum(queries),) if packed else (len(lengths), max(queries))
    keys = (sum(lengths),) if packed else (len(lengths), longest)
    key, value = inputs.normal(*keys, heads[1], sum(sizes)).split(sizes, -1)
    arguments = {
        "query": inputs.normal(*tokens, heads[0], sizes[0]),
        "key": key,
        "value": value,
        "index": SparseIndex(*index),
        "out": inputs.poisoned(*tokens, heads[0], sizes[1]),
        "lse": inputs.poisoned(*tokens[:-1], heads[0], tokens[-1], dtype=torch.float32).mT,
        "alibi_slopes": inputs.normal(*slopes, std=0.02, dtype=torch.float32) if slopes else None,
    }
    if packed:
        for name, counts in ("query_starts", queries), ("key_starts", lengths):
            arguments[name] = inputs.tensor([0, *accumulate(counts)])
    elif min(lengths) < longest:
        arguments["seq_lens"] = inputs.tensor(lengths)
        for row, length in zip(value, lengths, strict=True):
            row[length:] = torch.nan
    return arguments | options


def _sample(name: str, dtypes: Sequence[torch.dtype], *arguments: Any, **options: Any) -> Sample:
    return Sample(name, lambda inputs: sparse_batch(inputs, *arguments, **options), dtypes)


ENTRIES = [
    Entry(
        "sparse_attention",
        sparse_attention,
        TOLERANCES,
        samples=[
            _sample("causal", BF16 + FP16, [200], [130], heads=(2, 1), sizes=(128, 128)),
            _sample("not causal, shorter sequences", FP16, [150, 77], [70, 70], causal=False, slopes=[4]),
            _sample("packed, softcap", FP32, [90, 0, 5, 300], [90, 3, 9, 1], packed=True, softcap=3.0, slopes=[4, 4]),
            _sample("odd sizes", BF16, [100], [65], heads=(3, 1), sizes=(46, 20), scale=-0.3, out=None, lse=None),
            _sample("head size 256", FP16, [100], [30], heads=(1, 1), sizes=(256, 256)),
            _sample("no blocks", BF16, [100], [30], sizes=(16, 16), listed=(0, 9)),
            _sample("no queries", BF16, [9], [0]),
        ],
    ),
    Entry(
        "sparse_attention",
        vertical_slash_index,
        EXACT,
        samples=[
            _index_sample("causal", [900, 130], [300, 130], 2, (600, 9, 10)),
            _index_sample("not causal", [200, 90], [150, 33], 2, (30, 20, 0), causal=False, block_size=4),
            _index_sample("more queries than keys", [40], [70], 2, (12, 2, 0), block_size=4),
            _index_sample("no slashes", [200], [200], 2, (30, 0, 0)),
            _index_sample("no verticals", [200], [200], 2, (0, 3, 1)),
            Sample("some lines of each head", _some_of_each_head, BF16),
        ],
    ),
]
