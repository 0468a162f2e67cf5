"""Top log-probabilities with no sort: a row's k largest logits lie in the k groups with the largest maxima."""

from dataclasses import dataclass

import triton
import triton.language as tl

from infernel.device.pdl import await_inputs
from infernel.device.softmax import LN_2, LOG2_E
from infernel.device.strided import Vector, vector_of
from infernel.runtime.plan import Launch, Plan, ceil_div, clamp, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant
from infernel.runtime.view import Scratch
from infernel.sampling.logprobs import TopLogprobs
from infernel.sampling.row_device import INFINITY, Source, load_values, lowest, source_of, to_key, weight_of
from infernel.sampling.tuning import LOGPROBS, LogprobsConfig

# What each chunk leaves in scratch. All of it is fp32, which holds every count exactly.
CHUNK_MAX, CHUNK_SUM, CHUNK_RANK, FIELDS = map(tl.constexpr, range(4))


@dataclass(frozen=True, kw_only=True)
class Grouping:
    width: int
    group: int
    """The neighbouring tokens that share a maximum."""
    groups_per_chunk: int
    chunks: int
    padded_chunks: int


@triton.jit
def _load_given(source: Source, tokens: Vector, row: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    token = tl.load(tokens.pointer + row * tokens.stride)
    return token, load_values(source, row, token, (token >= 0) & (token < WIDTH))


@triton.jit
def summarise_kernel(
    source: Source,
    tokens: Vector,
    group_maxes: tl.tensor,
    summaries: tl.tensor,
    GROUPING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program finds a chunk's group maxima and its share of the row sum and the rank. Bandwidth limits it."""
    await_inputs(PDL)
    GROUPS: tl.constexpr = GROUPING.groups_per_chunk
    program = tl.program_id(0).to(tl.int64)
    row, chunk = program // GROUPING.chunks, tl.program_id(0) % GROUPING.chunks
    group = tl.arange(0, GROUPS)
    column = (chunk * GROUPS + group)[:, None] * GROUPING.group + tl.arange(0, GROUPING.group)[None, :]
    values = load_values(source, row, column, column < GROUPING.width)
    _, given = _load_given(source, tokens, row, GROUPING.width)
    maxes = tl.max(values, 1)
    chunk_max = tl.maximum(tl.max(maxes), lowest(source))
    chunk_sum = tl.sum(weight_of(source, values, chunk_max, LOG2_E))
    # Columns past the row count too if the given logit is -inf. The rank is clamped later.
    chunk_rank = tl.sum(tl.where(values >= given, 1.0, 0.0))
    tl.store(group_maxes + program * GROUPS + group, maxes)
    tl.store(summaries + program * FIELDS + CHUNK_MAX, chunk_max)
    tl.store(summaries + program * FIELDS + CHUNK_SUM, chunk_sum)
    tl.store(summaries + program * FIELDS + CHUNK_RANK, chunk_rank)


@triton.jit
def _largest(source: Source, values: tl.tensor, index: tl.tensor, count: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    """The indices of the `count` largest values in falling order, and then indices past the last, all different.

    A key holds a value above its index, so one reduction finds the next. 16-bit logits leave room for both in 32 bits.
    """
    SIZE: tl.constexpr = values.numel
    keys = to_key(tl.where(values == 0, 0.0, values))
    if source.format.key_spacing >= SIZE:
        NONE: tl.constexpr = -(2**31)
        keys &= -source.format.key_spacing
    else:
        NONE: tl.constexpr = -(2**63)  # type: ignore[no-redef]
        keys = keys.to(tl.int64) << 32
    keys |= SIZE - 1 - index
    slot = tl.arange(0, SLOTS)
    found = SIZE + slot
    for place in range(count):
        best = tl.max(keys)
        keys = tl.where(keys == best, NONE, keys)
        found = tl.where(slot == place, SIZE - 1 - (best & (SIZE - 1)).to(tl.int32), found)
    return found


@triton.jit
def _pick(values: tl.tensor, places: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """For each that is wanted, the value that has that place."""
    return tl.sum(tl.where(places[None, :] == wanted[:, None], values[None, :], 0), 1)


@triton.jit
def _logprob(value: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    return tl.where(value > -INFINITY, value - row_max - tl.log2(tl.maximum(row_sum, 1.0)) * LN_2, -INFINITY)


@triton.jit(do_not_specialize=["count"])
def select_kernel(
    source: Source,
    tokens: Vector,
    group_maxes: tl.tensor,
    summaries: tl.tensor,
    ids: tl.tensor,
    logprobs: tl.tensor,
    ranks: tl.tensor,
    count: tl.int32,
    GROUPING: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    SLOTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program picks a row's best groups, and then the best of their tokens. Its reductions' latency limits it."""
    await_inputs(PDL)
    GROUP: tl.constexpr = GROUPING.group
    GROUPS: tl.constexpr = GROUPING.chunks * GROUPING.groups_per_chunk
    row = tl.program_id(0).to(tl.int64)
    group, chunk = tl.arange(0, PADDED_GROUPS), tl.arange(0, GROUPING.padded_chunks)
    maxes = tl.load(group_maxes + row * GROUPS + group, group < GROUPS, -INFINITY)
    summary, is_chunk = summaries + (row * GROUPING.chunks + chunk) * FIELDS, chunk < GROUPING.chunks
    chunk_maxes = tl.load(summary + CHUNK_MAX, is_chunk, lowest(source))
    chunk_sums, chunk_ranks = tl.load(summary + CHUNK_SUM, is_chunk, 0.0), tl.load(summary + CHUNK_RANK, is_chunk, 0.0)
    token, given = _load_given(source, tokens, row, GROUPING.width)

    # The groups are laid out in the row's order, so that ties still go to the lowest token.
    slot, inside = tl.arange(0, SLOTS), tl.arange(0, GROUP)[None, :]
    groups = _largest(source, maxes, group, count, SLOTS)
    places = tl.sum((groups[None, :] < groups[:, None]).to(tl.int32), 1)
    column = groups[:, None] * GROUP + inside
    candidates = load_values(source, row, column, column < GROUPING.width)
    best = _largest(source, candidates, places[:, None] * GROUP + inside, count, SLOTS)
    likeliest = _pick(groups, places, best // GROUP) * GROUP + best % GROUP
    values = load_values(source, row, likeliest, slot < count)

    row_max = tl.max(chunk_maxes)
    row_sum = tl.sum(chunk_sums * weight_of(source, chunk_maxes, row_max, LOG2_E))
    first = row * (1 + count)
    tl.store(ids + first, token)
    tl.store(logprobs + first, _logprob(given, row_max, row_sum))
    tl.store(ids + first + 1 + slot, likeliest, slot < count)
    tl.store(logprobs + first + 1 + slot, _logprob(values, row_max, row_sum), slot < count)
    tl.store(ranks + row, tl.minimum(tl.sum(chunk_ranks).to(tl.int32), GROUPING.width))


def _plan(call: TopLogprobs, target: Target, config: LogprobsConfig) -> Plan:
    rows, width = call.logits.shape
    chunks, per_chunk = ceil_div(width, config.chunk), config.chunk // config.group
    grouping = Grouping(
        width=width,
        group=config.group,
        groups_per_chunk=per_chunk,
        chunks=chunks,
        padded_chunks=next_power_of_2(chunks),
    )
    shared = {
        "source": source_of(call.logits, is_logits=True),
        "tokens": vector_of(call.tokens),
        "group_maxes": Scratch(rows * chunks * per_chunk),
        "summaries": Scratch(rows * chunks * FIELDS.value),
        "GROUPING": grouping,
    }
    slots = config.min_slots if call.count <= config.min_slots else next_power_of_2(call.count)
    padded_groups = max(slots, next_power_of_2(chunks * per_chunk))
    results = {"ids": call.ids, "logprobs": call.logprobs, "ranks": call.ranks, "count": call.count}
    arguments = shared | results | {"PADDED_GROUPS": padded_groups, "SLOTS": slots}
    warps = clamp(max(padded_groups, slots * config.group) // config.keys_per_warp, 1, 16)
    return [
        Launch(summarise_kernel, (rows * chunks,), shared, config.num_warps),
        Launch(select_kernel, (rows,), arguments, warps),
    ]


PORTABLE = Variant(name="portable", configure=LOGPROBS, plan=_plan)
