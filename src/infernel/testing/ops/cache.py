"""Samples of the cache writes, and of advancing a decode step."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from infernel.cache.step import advance_step
from infernel.compat._ops.extended import write_cache
from infernel.runtime.plan import ceil_div
from infernel.testing.entry import BF16, EXACT, FP16, Arguments, Entry, Sample
from infernel.testing.inputs import Inputs

HND = ("HND", "HND")
VLLM_LAYOUT = ("SPLIT", "TRANSPOSED")
COLOSSAL_LAYOUT = ("SPLIT", "HND")
E4M3, E5M2, E4M3_FNUZ = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz


def cache_write(
    inputs: Inputs,
    tokens: int = 21,
    shape: tuple[int, int, int, int] = (7, 16, 3, 64),
    layouts: tuple[str, str] = ("NHD", "NHD"),
    fp8: torch.dtype | None = None,
    hostile: bool = True,
) -> Arguments:
    """Keys and values cut from one projection. If `hostile`, one slot is padding and one lies past the cache."""
    blocks, page_size, heads, size = shape
    key, value = inputs.normal(tokens, 2 * heads, size).chunk(2, 1)
    slots = inputs.permutation(blocks * page_size)[:tokens]
    if hostile and tokens:
        slots[1], slots[-2] = -1, blocks * page_size
    scales = {"key_scale": inputs.tensor([0.003], torch.float32), "value_scale": 0.3} if fp8 else {}
    key_cache, value_cache = (inputs.cache(layout, shape, fp8) for layout in layouts)
    return {"key": key, "value": value, "key_cache": key_cache, "value_cache": value_cache, "slots": slots, **scales}


def _padded_batch(inputs: Inputs) -> Arguments:
    arguments = cache_write(inputs, shape=(9, 5, 2, 46))
    key_cache, value_cache = inputs.normal(9, 2, 5, 2, 46).unbind(1)
    slots = arguments["slots"].int()[:18]
    narrow = {"value": arguments["value"][..., :30], "value_cache": value_cache[..., :30]}
    return arguments | narrow | {"key_cache": key_cache, "slots": slots}


def table_write(
    inputs: Inputs,
    lengths: Sequence[int] = (18, 0, 1, 37, 16, 40),
    prompts: bool = False,
    page_size: int = 16,
    heads: int = 3,
    size: int = 72,
    hostile: bool = True,
    **write: Any,
) -> Arguments:
    """Sequences on shuffled pages.

    If `hostile`, the first one's last block is -1, the last one outruns the table, and prompts have gaps between them.
    """
    width = ceil_div(max(lengths), page_size)
    shape = len(lengths) * width, page_size, heads, size
    starts = [*accumulate((length + 2 * hostile for length in lengths), initial=int(hostile))]
    arguments = cache_write(inputs, starts[-1] if prompts else len(lengths), shape, hostile=False, **write)
    del arguments["slots"]
    table = inputs.permutation(shape[0], torch.int32).view(-1, width)
    if hostile:
        table[0, (lengths[0] - 1) // page_size] = -1
        lengths = [*lengths[:-1], width * page_size + 1]
    arguments |= {"block_table": table, "seq_lens": inputs.tensor(lengths)}
    return arguments | ({"prompt_starts": inputs.tensor(starts)} if prompts else {})


def _capped_prompts(inputs: Inputs) -> Arguments:
    """64-bit strided indices, too."""
    arguments = table_write(inputs, [7, 3, 0, 0, 9, 1, 12, 5, 2, 8, 13], True, page_size=5, heads=1, size=16)
    table = arguments["block_table"].long().T.contiguous().T
    starts = arguments["prompt_starts"].long().repeat_interleave(2)[::2]
    return arguments | {"block_table": table, "prompt_starts": starts, "max_length": 11}


def whole_pages(inputs: Inputs, blocks: int, heads: int, size: int, **write: Any) -> Arguments:
    """A prefill's slots."""
    arguments = cache_write(inputs, blocks * 16, (blocks, 16, heads, size), hostile=False, **write)
    slots = inputs.permutation(blocks)[:, None] * 16 + torch.arange(16, device=inputs.device)
    return arguments | {"slots": slots.flatten()}


def decode_step(inputs: Inputs, sequences: int, live: int, page_size: int = 16) -> Arguments:
    """Some blocks are negative, and some lengths lie past the table."""
    return {
        "sampled": inputs.permutation(1000)[:live],
        "tokens": inputs.permutation(2 * sequences)[::2],
        "positions": inputs.permutation(sequences),
        "seq_lens": inputs.permutation(sequences, torch.int32) % (7 * page_size),
        "slots": inputs.permutation(sequences),
        "block_table": ((inputs.permutation(sequences * 6, torch.int32) - 40) * 2**20).view(sequences, 6),
        "page_size": page_size,
    }


ENTRIES = [
    Entry(
        "cache",
        write_cache,
        EXACT,
        samples=[
            Sample("NHD", cache_write),
            Sample("HND, page size 1", partial(cache_write, shape=(50, 1, 3, 80), layouts=HND)),
            Sample("SPLIT and TRANSPOSED", partial(cache_write, shape=(7, 8, 3, 120), layouts=VLLM_LAYOUT)),
            Sample("e4m3", partial(cache_write, layouts=VLLM_LAYOUT, fp8=E4M3), every_target=True),
            Sample("e5m2", partial(cache_write, layouts=("SPLIT", "HND"), fp8=E5M2)),
            Sample("fnuz", partial(cache_write, fp8=E4M3_FNUZ), BF16),
            Sample("spare rows, odd head sizes, interleaved caches", _padded_batch),
            Sample("no tokens", partial(cache_write, tokens=0)),
            Sample("last tokens by table", partial(table_write, layouts=COLOSSAL_LAYOUT)),
            Sample("prompts by table", partial(table_write, prompts=True, layouts=VLLM_LAYOUT), FP16),
            Sample("prompts by table, e5m2", partial(table_write, prompts=True, layouts=COLOSSAL_LAYOUT, fp8=E5M2)),
            Sample("prompts cut at a maximum length", _capped_prompts),
            Sample("heads of 512", partial(cache_write, shape=(3, 8, 2, 512), layouts=HND, fp8=E4M3)),
            Sample(
                "a prefill's slots",
                partial(whole_pages, blocks=65, heads=1, size=16, layouts=VLLM_LAYOUT),
                FP16,
            ),
        ],
    ),
    Entry(
        "cache",
        advance_step,
        EXACT,
        samples=[
            Sample("padded", partial(decode_step, sequences=150, live=141), BF16),
            Sample("page size 5", partial(decode_step, sequences=40, live=40, page_size=5), BF16),
            Sample("only padding", partial(decode_step, sequences=3, live=0), BF16),
        ],
    ),
]
