"""Forward passes of every kind that generation makes, for `warm_up`."""

from copy import copy
from itertools import product

import torch

from infernel.models.decode_loop import PREFILL_CHUNK, DecodeLoop, Sampling, prefill
from infernel.models.decoder import Decoder
from infernel.models.kv_cache import PAGE_SIZE, KvCache
from infernel.runtime.plan import ceil_div

# Attention has a kernel of its own for tables that are too narrow to fill the GPU.
SHORT_CONTEXT = 64
SAMPLINGS = [Sampling(top_k=top_k, top_p=top_p) for top_k, top_p in product((-1, 1), (1.0, 0.5))]


def telling_counts(most: int) -> list[int]:
    """The ends of each doubling. An op's tokens or requests reach all of its kernels at these counts."""
    return sorted({min(2**power + extra, most) for power in range(most.bit_length()) for extra in (0, 1)} | {most})


@torch.inference_mode()
def rehearse(decoder: Decoder, max_batch: int, penalized: bool = False) -> None:
    """Only inside `warm_up`: the sequences all share one block."""
    page = decoder.allocate_cache([PAGE_SIZE])
    contexts = min(SHORT_CONTEXT, decoder.max_positions), decoder.max_positions
    # In a prefill two sequences stand for any number, given tables with as much room.
    several = [(2, contexts[0]), (2, max_batch * contexts[1])] if max_batch > 1 else []
    for batch, context in *product([1], contexts), *several:
        cache = _stretched(page, batch, context)
        for tokens in telling_counts(min(PREFILL_CHUNK, batch * context)):
            logits = prefill(decoder, cache, [[0] * ((tokens + index) // batch) for index in range(batch)])
    for batch, context in product(telling_counts(max_batch), contexts):
        cache, rows = _stretched(page, batch, context), logits.new_zeros(batch, logits.shape[1])
        DecodeLoop(decoder, cache, [0] * batch, rows).advance()
        for sampling in SAMPLINGS:
            # A repetition penalty gives the sampler fp32.
            DecodeLoop(decoder, cache, [0] * batch, rows.float() if penalized else rows, sampling)


def _stretched(page: KvCache, batch: int, context: int) -> KvCache:
    cache = copy(page)
    cache.capacities = [context] * batch
    cache.block_table = page.block_table.new_zeros(batch, ceil_div(context, PAGE_SIZE))
    return cache
