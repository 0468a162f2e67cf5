"""The cache write kernel."""

import triton
import triton.language as tl

from infernel.cache.tuning import WRITE, WriteConfig
from infernel.cache.write import WriteCache
from infernel.device.paged_cache import Cache, cache_of, geometry_of, store_in_cache
from infernel.device.pdl import release_and_await
from infernel.device.slots import load_slots, table_slots
from infernel.device.strided import Heads, Vector, head_pointers, heads_of, vector_of
from infernel.runtime.plan import Launch, Plan, ceil_div, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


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
    release_and_await(PDL)
    KEYS: tl.constexpr = key_cache.geometry
    VALUES: tl.constexpr = value_cache.geometry
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token, head = row // (RUN * KEYS.heads) * RUN + row % RUN, row // RUN % KEYS.heads
    is_token = token < tokens
    key_column, value_column = tl.arange(0, KEYS.padded_size), tl.arange(0, VALUES.padded_size)
    in_key, in_value = (key_column < KEYS.head_size)[None, :], (value_column < VALUES.head_size)[None, :]
    # These loads do not wait for the slots, so all three are in flight together.
    keys = tl.load(head_pointers(key, token, head, key_column), is_token[:, None] & in_key)
    values = tl.load(head_pointers(value, token, head, value_column), is_token[:, None] & in_value)
    if slots is None:
        slot, stored = table_slots(
            block_table, seq_lens, prompt_starts, sequences, position_limit, token, is_token, capacity, KEYS.page_size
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


def _run_length(call: WriteCache, target: Target, config: WriteConfig) -> int:
    geometries = [geometry_of(cache, target) for cache in (call.key_cache, call.value_cache)]
    if all(cache.slot_stride >= cache.head_size for cache in geometries):
        return 1
    is_prefill = call.prompt_starts is not None or (call.slots is not None and call.tokens() >= config.prefill_tokens)
    return config.prefill_run if is_prefill else 1


def _plan(call: WriteCache, target: Target, config: WriteConfig) -> Plan:
    _, heads, head_size = call.key.shape
    run = _run_length(call, target, config)
    rows = max(run, config.tile_elements // next_power_of_2(head_size))
    padded_tokens = call.tokens() if run == 1 else ceil_div(call.tokens(), run) * run
    arguments = cache_arguments(call, target) | {"ROWS": rows, "RUN": run}
    return [Launch(write_cache_kernel, (ceil_div(padded_tokens * heads, rows),), arguments, config.num_warps)]


PORTABLE = Variant(name="portable", configure=WRITE, plan=_plan)
