"""The kernel that applies token lists, a bias and penalties to logits."""

from dataclasses import replace

import triton
import triton.language as tl

from infernel.device.pdl import await_inputs
from infernel.device.strided import Heads, Vector, heads_of, matrix_pointers, vector_of
from infernel.runtime.plan import Launch, Plan, ceil_div
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant
from infernel.sampling.process import LISTS, PENALTIES, ProcessLogits
from infernel.sampling.requests_kernel import plan_gather
from infernel.sampling.row_device import INFINITY, PerRow, per_row, read_setting
from infernel.sampling.tuning import PROCESS, ProcessConfig


@triton.jit
def _list_length(lens: Vector, row: tl.tensor, longest: tl.tensor) -> tl.tensor:
    if lens is None:
        return tl.zeros((), tl.int32)
    else:
        return tl.minimum(tl.maximum(tl.load(lens.pointer + row * lens.stride), 0), longest).to(tl.int32)


@triton.jit
def _load_listed(
    tokens: Heads, request: tl.tensor, entry: tl.tensor, length: tl.tensor, start: tl.tensor, end: tl.tensor
) -> tl.tuple:
    """Some of a list's tokens, and which of them lie in this program's block."""
    token = tl.load(matrix_pointers(tokens, request, entry), entry < length, -1)
    return token, (token >= start) & (token < end)


@triton.jit
def _mark_hits(
    hits: tl.tensor, tokens: Heads, request: tl.tensor, length: tl.tensor, start: tl.tensor, end: tl.tensor
) -> tl.tensor:
    if tokens is not None:
        for first in range(0, length, hits.shape[0]):
            _, is_mine = _load_listed(tokens, request, first + tl.arange(0, hits.shape[0]), length, start, end)
            hits |= is_mine.to(tl.int32)
    return hits


@triton.jit(do_not_specialize=["request_count", "longest_allowed", "longest_banned", "longest_bias"])
def process_logits_kernel(
    logits: Heads,
    out: Heads,
    requests: Vector,
    allowed_tokens: Heads,
    allowed_lens: Vector,
    banned_tokens: Heads,
    banned_lens: Vector,
    bias_tokens: Heads,
    bias_lens: Vector,
    bias: Heads,
    repetition_penalty: PerRow,
    frequency_penalty: PerRow,
    presence_penalty: PerRow,
    output_counts: Heads,
    prompt_mask: Heads,
    request_count: tl.int64,
    longest_allowed: tl.int32,
    longest_banned: tl.int32,
    longest_bias: tl.int32,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ENTRIES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program processes BLOCK_SIZE tokens of a row. Memory bandwidth limits it.

    Registers cannot be indexed, so a block that has listed tokens is edited in `out`, while in L2, and read back.
    """
    await_inputs(PDL)
    BLOCKS: tl.constexpr = (WIDTH + BLOCK_SIZE - 1) // BLOCK_SIZE
    row, start = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * BLOCK_SIZE
    end = tl.minimum(start + BLOCK_SIZE, WIDTH)
    word = tl.program_id(0) % BLOCKS * (BLOCK_SIZE // 32) + tl.arange(0, BLOCK_SIZE // 32)
    # A thread takes 4 neighbours whatever their dtype, so that nothing passes through shared memory.
    bit = tl.max_contiguous(tl.arange(0, 32), 4)[None, :]
    column = 32 * word[:, None] + bit
    in_row = column < WIDTH
    x = tl.load(matrix_pointers(logits, row, column), in_row).to(tl.float32)
    request = row if requests is None else tl.load(requests.pointer + row * requests.stride).to(tl.int64)
    allowed_count = _list_length(allowed_lens, row, longest_allowed)
    banned_count = _list_length(banned_lens, row, longest_banned)
    bias_count = _list_length(bias_lens, row, longest_bias)
    if output_counts is not None:
        repetition = read_setting(repetition_penalty, row)
        frequency, presence = read_setting(frequency_penalty, row), read_setting(presence_penalty, row)
        exists = (request >= 0) & (request < request_count)
        is_penalised = exists & ((repetition != 1) | (frequency != 0) | (presence != 0))
        counts = tl.load(matrix_pointers(output_counts, request, column), in_row & is_penalised, 0)
        if prompt_mask is not None:
            words = tl.load(matrix_pointers(prompt_mask, request, word), (32 * word < WIDTH) & is_penalised, 0)

    result = matrix_pointers(out, row, column)
    hits = _mark_hits(tl.zeros((ENTRIES,), tl.int32), allowed_tokens, request, allowed_count, start, end)
    hits = _mark_hits(hits, banned_tokens, request, banned_count, start, end)
    hits = _mark_hits(hits, bias_tokens, request, bias_count, start, end)
    x = tl.where(allowed_count > 0, -INFINITY, x)
    if tl.max(hits) > 0:
        tl.store(result, x, in_row)
        tl.debug_barrier()
        entry = tl.arange(0, ENTRIES)
        if allowed_tokens is not None:
            for first in range(0, allowed_count, ENTRIES):
                token, is_mine = _load_listed(allowed_tokens, request, first + entry, allowed_count, start, end)
                logit = tl.load(matrix_pointers(logits, row, token), is_mine)
                tl.store(matrix_pointers(out, row, token), logit.to(tl.float32), is_mine)
            tl.debug_barrier()
        if bias_tokens is not None:
            for first in range(0, bias_count, ENTRIES):
                biased, is_biased = _load_listed(bias_tokens, request, first + entry, bias_count, start, end)
                added = tl.load(matrix_pointers(bias, request, first + entry), first + entry < bias_count)
                tl.atomic_add(matrix_pointers(out, row, biased), added.to(tl.float32), is_biased, sem="relaxed")
            tl.debug_barrier()
        if banned_tokens is not None:
            for first in range(0, banned_count, ENTRIES):
                banned, is_banned = _load_listed(banned_tokens, request, first + entry, banned_count, start, end)
                tl.store(matrix_pointers(out, row, banned), -INFINITY, is_banned)
            tl.debug_barrier()
        x = tl.load(result, in_row, cache_modifier=".cg")

    if output_counts is not None:
        is_seen = counts > 0
        if prompt_mask is not None:
            is_seen |= (words[:, None] >> bit) & 1 != 0
        reciprocal = tl.div_rn(1.0, tl.where(is_penalised, repetition, 1.0))
        x = tl.where(is_seen, x * tl.where(x > 0, reciprocal, repetition), x)
        x = tl.where(counts > 0, x - (frequency * counts.to(tl.float32) + presence), x)
    tl.store(result, x, in_row)


def _plan(call: ProcessLogits, target: Target, config: ProcessConfig) -> Plan:
    (rows, width), request_count = call.logits.shape, call.request_count()
    vectors = {name: tensor for name, tensor in call.request_tensors().items() if tensor.ndim == 1}
    launches, gathered = plan_gather(vectors, call.requests)
    call = replace(call, **gathered)
    matrices = "logits", "out", "bias", "output_counts", "prompt_mask"
    arguments: dict[str, object] = {
        **{name: heads_of(getattr(call, name)) for name in matrices},
        **{name: per_row(getattr(call, name)) for name in PENALTIES},
        "requests": vector_of(call.requests),
        "request_count": request_count,
        "WIDTH": width,
        "BLOCK_SIZE": config.block_size,
        "ENTRIES": config.num_warps * target.warp_size,
    }
    for kind in LISTS:
        tokens, lens = call.token_list(kind) or (None, None)
        longest = 0 if tokens is None else tokens.shape[1]
        arguments |= {f"{kind}_tokens": heads_of(tokens), f"{kind}_lens": vector_of(lens), f"longest_{kind}": longest}
    grid = (rows * ceil_div(width, config.block_size),)
    return [*launches, Launch(process_logits_kernel, grid, arguments, config.num_warps)]


PORTABLE = Variant(name="portable", configure=PROCESS, plan=_plan)
