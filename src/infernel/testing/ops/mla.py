"""Samples of MLA and its cache."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from infernel.attention.mla.cache import gather_mla_cache, write_mla_cache
from infernel.compat._ops.extended import mla_attention
from infernel.runtime.checks import FP8
from infernel.testing.entry import BF16, EXACT, FP16, FP32, Arguments, Entry, Sample
from infernel.testing.inputs import Inputs
from infernel.testing.ops.attention import TOLERANCES, paged_batch
from infernel.testing.ops.cache import E4M3, E4M3_FNUZ, E5M2

DEEPSEEK = 512, 64


def int8_codes(inputs: Inputs, *shape: int) -> Tensor:
    return inputs.poisoned(*shape, dtype=torch.int8).copy_(inputs.normal(*shape, std=50).clamp(-128, 127))


def int8_scales(inputs: Inputs, *shape: int) -> Tensor:
    return inputs.normal(*shape, std=0.4, dtype=torch.float32).exp_().mul_(0.02)


def mla_batch(
    inputs: Inputs,
    lengths: Sequence[int],
    queries: Sequence[int] | None = None,
    *,
    heads: int = 16,
    sizes: tuple[int, int] = DEEPSEEK,
    page_size: int = 64,
    codes: torch.dtype | None = None,
    int8_query: bool = False,
    append: bool = False,
    hostile: bool = True,
    **options: Any,
) -> Arguments:
    """`paged_batch` with one KV head, and a joined query passed as two slices."""
    fp8 = codes if codes in FP8 else None
    shape: Arguments = {"heads": (heads, 1), "size": sum(sizes), "page_size": page_size}
    batch = paged_batch(inputs, lengths, queries, fp8=fp8, hostile=hostile, **shape)
    query, cache = batch["query"], batch["key_cache"][:, :, 0]
    arguments = {name: batch[name] for name in batch.keys() & {"block_table", "seq_lens", "query_starts", "lse"}}
    if fp8:
        arguments["cache_scale"] = batch["key_scale"]
    elif codes:
        arguments["slot_scales"] = int8_scales(inputs, *cache.shape[:2], 2).masked_fill_(
            cache[..., :1].isnan(), torch.nan
        )
        cache = int8_codes(inputs, *cache.shape)
    if int8_query:
        query, arguments["query_scales"] = int8_codes(inputs, *query.shape), int8_scales(inputs, len(query), heads)
    if append:
        arguments["new_latent"], arguments["new_rope_key"] = inputs.normal(len(query), sum(sizes)).split(sizes, 1)
    arguments["query"], arguments["rope_query"] = query.split(sizes, 2)
    out = inputs.poisoned(len(query), heads, sizes[0])
    return arguments | {"cache": cache, "scale": sum(sizes) ** -0.5, "out": out, **options}


def _odd_tensors(inputs: Inputs, codes: torch.dtype | None = None) -> Arguments:
    """Head-major queries, rotary keys kept apart, 64-bit strided indices and a result to allocate."""
    arguments = mla_batch(inputs, [70, 9], [3, 9], heads=3, sizes=(45, 7), page_size=7, codes=codes, scale=-0.2)
    return arguments | {
        "query": inputs.normal(3, 12, 45).transpose(0, 1),
        "cache": arguments["cache"][..., :45],
        "rope_cache": arguments["cache"][..., 45:],
        "block_table": arguments["block_table"].long().T.contiguous().T,
        "out": None,
    }


def _sample(
    name: str, dtypes: Sequence[torch.dtype], *arguments: Any, every_target: bool = False, **options: Any
) -> Sample:
    """Few dtypes for each, because these kernels are slow to compile."""
    return Sample(name, lambda inputs: mla_batch(inputs, *arguments, **options), dtypes, every_target)


def new_rows(
    inputs: Inputs,
    tokens: int,
    sizes: tuple[int, int] = DEEPSEEK,
    codes: torch.dtype | None = None,
    padded: bool = True,
) -> Arguments:
    """If `padded`, one slot is negative, one lies past the cache, and two rows have none."""
    blocks, rows = tokens // 16 + 2, tokens + 2 * padded
    slots = inputs.permutation(blocks * 16)[:tokens]
    if padded:
        slots[1:3] = inputs.tensor([-1, blocks * 16], torch.int64)
    arguments: Arguments = {"slots": slots, "cache": inputs.poisoned(blocks, 16, sum(sizes), dtype=codes)}
    source = inputs.normal(rows, sum(sizes))
    if codes == torch.int8:
        source, scales = int8_codes(inputs, rows, sum(sizes)), int8_scales(inputs, rows, 2)
        arguments["slot_scales"] = inputs.poisoned(blocks, 16, 2, dtype=torch.float32)
        arguments["latent_scales"], arguments["rope_scales"] = scales.unbind(1)
    elif codes:
        arguments["cache_scale"] = inputs.tensor(0.005, torch.float32)
    arguments["latent"], arguments["rope_key"] = source.split(sizes, 1)
    return arguments


def rows_to_gather(
    inputs: Inputs,
    counts: Sequence[int],
    key_starts: Sequence[int] | None = None,
    *,
    sizes: tuple[int, int] = DEEPSEEK,
    page_size: int = 16,
    codes: torch.dtype | None = None,
    decode: bool = True,
    hostile: bool = True,
) -> Arguments:
    """If `hostile`, the table has wild ids, and the first and last rows of the result belong to no sequence."""
    batch = mla_batch(inputs, counts, heads=1, sizes=sizes, page_size=page_size, codes=codes, hostile=hostile)
    wanted = ["cache", "block_table", *(["cache_scale", "slot_scales"] if decode else [])]
    return {name: batch[name] for name in wanted if name in batch} | {
        "row_starts": inputs.tensor(list(accumulate(counts, initial=int(hostile)))),
        "out": inputs.poisoned(sum(counts) + 3 * hostile, sum(sizes), dtype=None if decode else codes),
        "key_starts": None if key_starts is None else inputs.tensor(key_starts, torch.int64),
        "latent_size": sizes[0],
    }


ENTRIES = [
    Entry(
        "mla",
        mla_attention,
        TOLERANCES,
        samples=[
            _sample("128 heads", BF16, [70, 300], heads=128),
            _sample("decode, ragged", BF16 + FP16, [5, 400, 0, 131], page_size=16),
            _sample("one long sequence, peaked softmax", FP16, [1100], heads=5, sizes=(32, 16), page_size=1, scale=2.0),
            _sample("several query tokens", FP32, [300, 4, 2, 9], [4, 4, 4, 0], heads=7, sizes=(96, 32), page_size=48),
            _sample("not causal, softcap", FP16, [300, 9], [2, 5], heads=5, sizes=(64, 16), causal=False, softcap=2.0),
            _sample("int8 cache and query", BF16, [290, 0, 40], codes=torch.int8, int8_query=True),
            _sample("int8 cache, 40 rows", FP16, [700], [2], heads=20, sizes=(64, 32), page_size=5, codes=torch.int8),
            _sample("e4m3, append", BF16, [150, 0, 401], sizes=(64, 32), codes=E4M3, append=True, every_target=True),
            Sample("odd tensors", _odd_tensors, BF16),
            Sample("odd tensors, e5m2", partial(_odd_tensors, codes=E5M2), FP32),
            _sample("no tokens", BF16, [9], [0]),
            _sample("fnuz, append", BF16, [70, 9], sizes=(64, 32), codes=E4M3_FNUZ, append=True),
        ],
    ),
    Entry(
        "mla",
        write_mla_cache,
        EXACT,
        samples=[
            Sample("plain", partial(new_rows, tokens=9)),
            Sample("int8", partial(new_rows, tokens=40, sizes=(45, 7), codes=torch.int8)),
            Sample("e4m3", partial(new_rows, tokens=21, sizes=(96, 32), codes=E4M3)),
            Sample("no tokens", partial(new_rows, tokens=0, padded=False)),
        ],
    ),
    Entry(
        "mla",
        gather_mla_cache,
        EXACT,
        samples=[
            Sample("ragged", partial(rows_to_gather, counts=[20, 0, 0, 7, 33])),
            Sample(
                "int8, starts past the table",
                partial(rows_to_gather, counts=[65, 0, 30], key_starts=[48, 999, 5], sizes=(45, 7), codes=torch.int8),
            ),
            Sample("e4m3", partial(rows_to_gather, counts=[9, 40], sizes=(96, 32), page_size=5, codes=E4M3)),
            Sample("e5m2 bits", partial(rows_to_gather, counts=[50], sizes=(32, 16), codes=E5M2, decode=False)),
            Sample("no rows", partial(rows_to_gather, counts=[0], hostile=False)),
            Sample("fnuz", partial(rows_to_gather, counts=[20], sizes=(32, 16), codes=E4M3_FNUZ), BF16),
        ],
    ),
]
