"""The cache write kernel."""

import triton
import triton.language as tl

from infernel.cache.write import WriteCache
from infernel.device.paged_cache import Cache, cache_of, geometry_of, store_in_cache
from infernel.device.pdl import await_inputs
from infernel.device.slots import load_slots, table_slots
from infernel.device.strided import Heads, Vector, head_pointers, heads_of, vector_of
from infernel.runtime.plan import Launch, Plan, ceil_div, next_power_of_2
from infernel.runtime.target import Target

TILE = 1024
WARPS = 4
# From this many tokens on, a call is taken for a prefill, whose tokens have consecutive slots.
PREFILL_TOKENS = 1024
# A prefill's program takes this many tokens of one head, where the layout interleaves neighbouring slots.
RUN = 16


@triton.jit(do_not_specialize=["tokens", "capacity", "sequences", "position_limit"])
def write_cache_kernel(
    key: Heads,
    value: Heads,
    key_cache: Cache,
    value_cache: Cache,
    slots: Vector,
    block_table: Heads,
    seq_lens: Vector,
    prompt_starts: Vector,
    tokens: tl.int64,
    capacity: tl.int64,
    sequences: tl.int32,
    position_limit: tl.int64,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program stores ROWS (token, head) pairs of keys and of values. Memory bandwidth limits it.

    The pairs run through RUN tokens before the next head, so that stores to neighbouring slots fill whole sectors.
    """
    await_inputs(PDL)
    K: tl.constexpr = key_cache.geometry
    V: tl.constexpr = value_cache.geometry
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token, head = row // (RUN * K.heads) * RUN + row % RUN, row // RUN % K.heads
    is_token = token < tokens
    key_column, value_column = tl.arange(0, K.padded_size), tl.arange(0, V.padded_size)
    in_key, in_value = (key_column < K.head_size)[None, :], (value_column < V.head_size)[None, :]
    # These loads do not wait for the slots, so all three are in flight together.
    keys = tl.load(head_pointers(key, token, head, key_column), is_token[:, None] & in_key)
    values = tl.load(head_pointers(value, token, head, value_column), is_token[:, None] & in_value)
    if slots is None:
        slot, stored = table_slots(
            block_table, seq_lens, prompt_starts, sequences, position_limit, token, is_token, capacity, K.page_size
        )
    else:
        slot, stored = load_slots(slots, token, is_token, capacity)
    store_in_cache(key_cache, slot, head, key_column, keys, stored[:, None] & in_key, RUN > 1)
    store_in_cache(value_cache, slot, head, value_column, values, stored[:, None] & in_value, RUN > 1)


def cache_arguments(call: WriteCache, target: Target) -> dict[str, object]:
    return {
        "key": heads_of(call.key),
        "value": heads_of(call.value),
        "key_cache": cache_of(call.key_cache, call.key_scale, target),
        "value_cache": cache_of(call.value_cache, call.value_scale, target),
        "slots": vector_of(call.slots),
        "block_table": heads_of(call.block_table),
        "seq_lens": vector_of(call.seq_lens),
        "prompt_starts": vector_of(call.prompt_starts),
        "tokens": call.tokens(),
        "capacity": call.capacity(),
        "sequences": 0 if call.seq_lens is None else call.seq_lens.shape[0],
        "position_limit": call.position_limit(),
    }


def _run_length(call: WriteCache, target: Target) -> int:
    is_prefill = call.prompt_starts is not None or (call.slots is not None and call.slots.shape[0] >= PREFILL_TOKENS)
    geometries = [geometry_of(cache, target) for cache in (call.key_cache, call.value_cache)]
    return RUN if is_prefill and any(cache.slot_stride < cache.head_size for cache in geometries) else 1


def plan(call: WriteCache, target: Target) -> Plan:
    _, heads, head_size = call.key.shape
    run = _run_length(call, target)
    rows = max(run, TILE // next_power_of_2(head_size))
    programs = ceil_div(ceil_div(call.tokens(), run) * run * heads, rows)
    return [Launch(write_cache_kernel, (programs,), cache_arguments(call, target) | {"ROWS": rows, "RUN": run}, WARPS)]
