"""Benchmarks of sparse attention and its index."""

import importlib
from functools import cache, partial

import torch
from torch import Tensor

from infernel import use_backend
from infernel.attention.sparse.index import BLOCK_SIZE, SparseIndex
from infernel.compat._ops.extended import vertical_slash_index
from infernel.testing import peers
from infernel.testing.agreement import Agreement, Outcome, row_difference
from infernel.testing.entry import Arguments, Benchmark
from infernel.testing.inputs import Inputs
from infernel.testing.ops.sparse_attention import lines
from infernel.testing.timing import Work

# The benchmarks' prompt and heads, and each head's verticals, scattered slashes and local slashes.
LENGTH, HEADS, LINES = 32768, 8, (1000, 32, 256)


def _into_buffers(inputs: Inputs) -> Arguments:
    arguments = lines(inputs, [LENGTH], [LENGTH], HEADS, LINES)
    shape, tails = (1, HEADS, LENGTH // BLOCK_SIZE), ((), (sum(LINES[1:]),), (), LINES[:1])
    return arguments | {"out": SparseIndex(*(inputs.poisoned(*shape, *tail, dtype=torch.int32) for tail in tails))}


def _sglang_index(
    verticals: Tensor, slashes: Tensor, query_lens: Tensor, seq_lens: Tensor, max_queries: int, out: SparseIndex
) -> Work:
    convert = peers.sglang_ops().convert_vertical_slash_indexes.default
    return partial(convert, *out, query_lens, seq_lens, verticals, slashes, max_queries, BLOCK_SIZE, BLOCK_SIZE, True)


def _indexes_apart(ours: Outcome, theirs: Outcome) -> dict[str, float]:
    """What lies past a list's count is not part of it."""

    def in_use(index: SparseIndex) -> list[Tensor]:
        pairs = (index.block_counts, index.block_starts), (index.column_counts, index.columns)
        return [keys.where(torch.arange(keys.shape[3], device=keys.device) < n[..., None], -1) for n, keys in pairs]

    return {"out": row_difference(in_use(ours["out"]), in_use(theirs["out"]))}


@cache
def _long_index(device: torch.device) -> SparseIndex:
    arguments = _into_buffers(Inputs(device, torch.bfloat16))
    if device.type == "meta":
        return arguments["out"]
    del arguments["out"]
    with use_backend("torch"):
        return vertical_slash_index(**arguments)


def _long_prompt(inputs: Inputs) -> Arguments:
    tensors = {name: inputs.normal(1, LENGTH, HEADS, 128) for name in ("query", "key", "value", "out")}
    return tensors | {"index": _long_index(inputs.device)}


def _sglang_attention(query: Tensor, key: Tensor, value: Tensor, index: SparseIndex, out: Tensor) -> Work:
    attend = importlib.import_module("sgl_kernel.sparse_flash_attn").sparse_attn_func
    return partial(attend, query, key, value, *index, causal=True, out=out)


# The mean number of keys that those lines list for a row.
LISTED_KEYS = 1765


BENCHMARKS = {
    "sparse_attention": [
        Benchmark(
            f"{LENGTH} tokens, {HEADS} heads",
            _long_prompt,
            LENGTH * HEADS * 1024,
            4 * LENGTH * HEADS * LISTED_KEYS * 128,
            {"SGLang": _sglang_attention},
        )
    ],
    "vertical_slash_index": [
        Benchmark(
            f"{LENGTH} tokens, {HEADS} heads",
            _into_buffers,
            LENGTH // BLOCK_SIZE * HEADS * 4 * LINES[0] // 2,
            peers={"SGLang": _sglang_index},
            agreement=Agreement({"out": 0}, _indexes_apart),
        )
    ],
}
