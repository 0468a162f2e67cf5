"""The cache write kernel."""

import triton
import triton.language as tl

from infernel.cache.layout_device import Cache, cache_of, store_in_cache
from infernel.cache.write import WriteCache
from infernel.runtime.device import await_inputs
from infernel.runtime.gpu import Gpu
from infernel.runtime.plan import Launch, Plan, ceil_div, next_power_of_2
from infernel.runtime.strided import Heads, Vector, head_pointers, heads_of, load_at, vector_of

TILE = 1024
WARPS = 4


@triton.jit
def load_slots(slots: Vector, token: tl.tensor, is_token: tl.tensor, capacity: tl.tensor) -> tl.tuple:
    """Each token's slot, and whether to store the token."""
    slot = load_at(slots, token, is_token, -1)
    return slot, (slot >= 0) & (slot < capacity)


@triton.jit(do_not_specialize=["tokens", "capacity"])
def write_cache_kernel(
    key: Heads,
    value: Heads,
    key_cache: Cache,
    value_cache: Cache,
    slots: Vector,
    tokens: tl.int64,
    capacity: tl.int64,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program stores ROWS (token, head) pairs of keys and of values. Memory bandwidth limits it."""
    await_inputs(OVERLAP)
    K: tl.constexpr = key_cache.geometry
    V: tl.constexpr = value_cache.geometry
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token, head = row // K.heads, row % K.heads
    is_token = token < tokens
    key_column, value_column = tl.arange(0, K.padded_size), tl.arange(0, V.padded_size)
    in_key, in_value = (key_column < K.head_size)[None, :], (value_column < V.head_size)[None, :]
    # These loads do not wait for the slots, so all three are in flight together.
    keys = tl.load(head_pointers(key, token, head, key_column), is_token[:, None] & in_key)
    values = tl.load(head_pointers(value, token, head, value_column), is_token[:, None] & in_value)
    slot, stored = load_slots(slots, token, is_token, capacity)
    store_in_cache(key_cache, slot, head, key_column, keys, stored[:, None] & in_key)
    store_in_cache(value_cache, slot, head, value_column, values, stored[:, None] & in_value)


def cache_arguments(call: WriteCache, gpu: Gpu) -> dict[str, object]:
    return {
        "key": heads_of(call.key),
        "value": heads_of(call.value),
        "key_cache": cache_of(call.key_cache, call.key_scale, gpu),
        "value_cache": cache_of(call.value_cache, call.value_scale, gpu),
        "slots": vector_of(call.slots),
        "tokens": len(call.slots),
        "capacity": call.capacity(),
    }


def plan(call: WriteCache, gpu: Gpu) -> Plan:
    _, heads, head_size = call.key.shape
    rows = max(1, TILE // next_power_of_2(head_size))
    programs = ceil_div(len(call.slots) * heads, rows)
    return [Launch(write_cache_kernel, (programs,), cache_arguments(call, gpu) | {"ROWS": rows}, WARPS)]
