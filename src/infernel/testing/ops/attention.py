"""Samples of paged attention."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from infernel import BlockSparsity, paged_attention, varlen_attention
from infernel.cache.layout import by_slot
from infernel.compat._ops.partitioned import PARTITION_SIZE, partitioned_attention
from infernel.runtime.checks import WORDS
from infernel.runtime.plan import ceil_div
from infernel.testing.entry import BF16, FP16, Arguments, Entry, Sample, Tolerance
from infernel.testing.inputs import Inputs
from infernel.testing.ops.cache import E4M3, E4M3_FNUZ, E5M2, HND, VLLM_LAYOUT

# The softmax weights are rounded to the values' dtype, which costs about two roundings of the result.
TOLERANCES = {
    torch.float16: Tolerance(2e-3, 2e-3),
    torch.bfloat16: Tolerance(1.6e-2, 1.6e-2),
    torch.float32: Tolerance(1e-5, 1e-5),
}
WILD_BLOCK = 2**30


def paged_batch(
    inputs: Inputs,
    lengths: Sequence[int],
    queries: Sequence[int] | None = None,
    *,
    heads: tuple[int, int] = (8, 2),
    size: int = 64,
    page_size: int = 16,
    layouts: tuple[str, str] = ("NHD", "NHD"),
    fp8: torch.dtype | None = None,
    fp8_query: bool = False,
    hostile: bool = True,
    per_head: Sequence[str] = (),
    **options: Any,
) -> Arguments:
    """Sequences on shuffled pages. If `hostile`, all that no query may see is NaN or a wild block id."""
    counts = torch.tensor([ceil_div(length, page_size) for length in lengths])
    used = torch.arange(max(counts.tolist(), default=0) + hostile) < counts[:, None]
    blocks = int(counts.sum()) + hostile
    table = torch.full(used.shape, WILD_BLOCK if hostile else 0, dtype=torch.int32)
    table[used] = torch.randperm(blocks, generator=torch.Generator().manual_seed(0), dtype=torch.int32)[hostile:]
    caches = [inputs.cache(layout, (blocks, page_size, heads[1], size), fp8) for layout in layouts]
    tokens = len(lengths) if queries is None else sum(queries)
    arguments = {
        "query": inputs.normal(tokens, heads[0] + 2 * hostile, size)[:, : heads[0]],
        "key_cache": caches[0],
        "value_cache": caches[1],
        "seq_lens": inputs.tensor(lengths),
        "out": inputs.poisoned(tokens, heads[0], size),
        **{name: inputs.normal(heads[0], dtype=torch.float32, std=0.05 if "alibi" in name else 2) for name in per_head},
        **options,
    }
    if queries is not None:
        arguments["query_starts"] = inputs.tensor([0, *accumulate(queries)])
    if fp8_query:
        arguments["query"] = arguments["query"].to(fp8)
    if fp8:
        arguments |= {"key_scale": inputs.tensor(0.11, torch.float32), "value_scale": 0.07}
    if hostile:
        _poison_unseen(table, caches, lengths, queries or [1] * len(lengths), options.get("window"))
        # That of an fp8 query has a precision of its own.
        arguments["lse"] = None if fp8_query else inputs.poisoned(tokens, heads[0], dtype=torch.float32)
    return arguments | {"block_table": table.to(inputs.device)}


def _poison_unseen(
    table: Tensor, caches: list[Tensor], lengths: Sequence[int], queries: Sequence[int], window: int | None
) -> None:
    blocks, page_size = by_slot(caches[0]).shape[:2]
    unseen = torch.ones(blocks, page_size, dtype=torch.bool)
    for row, length, count in zip(table, lengths, queries, strict=True):
        start = 0 if window is None else max(0, length - count + 1 - window)
        key = torch.arange(min(start, length), length)
        unseen[row[key // page_size], key % page_size] = False
        row[: start // page_size] = WILD_BLOCK
    for cache in caches:
        word = WORDS[cache.itemsize]
        by_slot(cache).view(word).masked_fill_(
            unseen.to(cache.device)[..., None, None, None], -1 if word.is_signed else 0xFF
        )


def partitioned_batch(inputs: Inputs, lengths: Sequence[int], **options: Any) -> Arguments:
    arguments = paged_batch(inputs, lengths, layouts=VLLM_LAYOUT, **options)
    sequences, heads, size = arguments["out"].shape
    shape = sequences, heads, ceil_div(max(lengths), PARTITION_SIZE)
    arguments.pop("lse", None)
    statistics = {name: inputs.poisoned(*shape, dtype=torch.float32) for name in ("max_logits", "exp_sums")}
    return arguments | statistics | {"partial_out": inputs.poisoned(*shape, size)}


def _odd_tensors(inputs: Inputs) -> Arguments:
    """64-bit strided indices, narrower values, a result to allocate and a negative scale."""
    arguments = paged_batch(inputs, [70, 9], [3, 9], size=46, page_size=7, scale=-0.2)
    table = arguments["block_table"].long().T.contiguous().T
    lengths = arguments["seq_lens"].long().repeat_interleave(2)[::2]
    return arguments | {
        "block_table": table,
        "seq_lens": lengths,
        "value_cache": arguments["value_cache"][..., :20],
        "out": None,
    }


def _draft_trees(inputs: Inputs) -> Arguments:
    return paged_batch(inputs, [300, 9], [7, 5], tree_mask=inputs.normal(12, 7) > 0)


def _packed_keys(inputs: Inputs) -> Arguments:
    key_cache, value_cache = inputs.normal(2, 230, 1, 2, 64)
    packed = {"key_cache": key_cache, "value_cache": value_cache, "key_starts": inputs.tensor([3, 190])}
    return paged_batch(inputs, [180, 40], [30, 45], lookahead=None) | packed | {"block_table": None}


def packed_sequences(
    inputs: Inputs,
    queries: Sequence[int],
    keys: Sequence[int] | None = None,
    heads: tuple[int, int] = (4, 2),
    sizes: tuple[int, int] = (64, 64),
    **options: Any,
) -> Arguments:
    return options | {
        "query": inputs.normal(sum(queries), heads[0], sizes[0]),
        "key": inputs.normal(sum(keys or queries), heads[1], sizes[0]),
        "value": inputs.normal(sum(keys or queries), heads[1], sizes[1]),
        "query_starts": inputs.tensor([*accumulate(queries, initial=0)]),
        "key_starts": keys and inputs.tensor([*accumulate(keys, initial=0)]),
        "out": inputs.poisoned(sum(queries), heads[0], sizes[1]),
    }


def _sample(name: str, *arguments: Any, every_target: bool = False, **options: Any) -> Sample:
    return Sample(name, lambda inputs: paged_batch(inputs, *arguments, **options), every_target=every_target)


ENTRIES = [
    Entry(
        "attention",
        paged_attention,
        TOLERANCES,
        samples=[
            _sample("decode, ragged", [5, 700, 0, 64, 131], size=128),
            _sample("decode, one long sequence", [1100], heads=(3, 1), page_size=1),
            _sample("decode, 71:1 heads", [77, 200], heads=(71, 1), size=72, page_size=48, layouts=HND),
            _sample(
                "decode, vLLM layout, ALiBi", [13, 333, 64], layouts=VLLM_LAYOUT, size=80, per_head=["alibi_slopes"]
            ),
            _sample("decode, window, softcap", [300, 20, 900], heads=(2, 2), page_size=4, window=201, softcap=3.0),
            _sample("decode, sinks, square-root ALiBi", [0, 500], per_head=["sinks", "alibi_slopes"], sqrt_alibi=True),
            _sample("decode, peaked softmax", [640, 3], heads=(7, 1), size=16, scale=2.0),
            _sample("decode, e4m3", [150, 400], size=128, fp8=E4M3, every_target=True),
            _sample("decode, e5m2, vLLM layout", [150, 33], layouts=VLLM_LAYOUT, fp8=E5M2),
            _sample("decode, fnuz", [70, 33], fp8=E4M3_FNUZ),
            _sample("decode, head size 256", [90, 260], heads=(4, 2), size=256, every_target=True),
            _sample("sparse by query head", [600, 70], heads=(4, 2), sparsity=BlockSparsity(64, 2, 4, 1)),
            _sample("sparse by KV head", [601, 5], layouts=VLLM_LAYOUT, sparsity=BlockSparsity(24, 0, 3, -1, 1)),
            _sample("four query tokens", [400, 4, 2], [4, 4, 4]),
            _sample("prefill", [150, 37], [150, 37], heads=(4, 1), size=128, every_target=True),
            _sample("mixed batch, plain", [90, 1100, 5, 0, 300], [90, 1, 0, 3, 70], heads=(7, 1), page_size=5),
            _sample("prefill, lookahead", [420], [140], heads=(2, 2), size=128, layouts=HND, lookahead=130),
            _sample("prefill, head size 256", [100], [100], heads=(2, 1), size=256, every_target=True),
            _sample("head size 512", [70, 150], [20, 1], heads=(2, 1), size=512, every_target=True),
            _sample("decode, head size 512", [150], heads=(8, 1), size=512),
            _sample("chunked prefill, split", [1200], [33], heads=(7, 1), size=32, per_head=["sinks"]),
            _sample("mixed batch", [90, 1100, 5, 0, 200], [90, 1, 0, 0, 70], heads=(7, 1), size=96, page_size=5),
            _sample("prefill, window, softcap", [330, 50], [200, 50], heads=(2, 1), window=100, softcap=20.0),
            _sample(
                "prefill, vLLM layout, window", [400], [80], layouts=VLLM_LAYOUT, window=190, per_head=["alibi_slopes"]
            ),
            _sample("prefill, e4m3", [140], [75], heads=(4, 2), fp8=E4M3),
            Sample(
                "prefill, fp8 queries",
                partial(paged_batch, lengths=[200, 9], queries=[40, 1], fp8=E4M3, fp8_query=True),
                BF16 + FP16,
            ),
            Sample("odd tensors", _odd_tensors),
            Sample("draft trees", _draft_trees),
            Sample("packed keys, not causal", _packed_keys),
            _sample("no tokens", [9], [0]),
        ],
    ),
    Entry(
        "attention",
        varlen_attention,
        TOLERANCES,
        samples=[
            Sample("other keys, causal", partial(packed_sequences, queries=[30, 0, 9], keys=[150, 7, 5], causal=True)),
            Sample("encoder, window", partial(packed_sequences, queries=[70, 1, 40], sizes=(80, 48), window=20)),
        ],
    ),
    Entry(
        "attention",
        partitioned_attention,
        TOLERANCES,
        samples=[
            Sample("ragged, ALiBi", partial(partitioned_batch, lengths=[1100, 0, 512, 7], per_head=["alibi_slopes"])),
            Sample("e4m3", partial(partitioned_batch, lengths=[600], heads=(2, 1), size=80, page_size=8, fp8=E4M3)),
            Sample(
                "a wholly hidden partition",
                partial(partitioned_batch, lengths=[1300], heads=(4, 2), sparsity=BlockSparsity(128, 1, 16, 3)),
            ),
        ],
    ),
]
