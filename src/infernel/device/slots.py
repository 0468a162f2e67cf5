"""A token's slot in a paged cache: given, or found through a block table."""

import triton
import triton.language as tl

from infernel.device.search import last_at_most
from infernel.device.strided import Heads, Vector, load_at, matrix_pointers


@triton.jit
def load_slots(slots: Vector, token: tl.tensor, is_token: tl.tensor, capacity: tl.tensor) -> tl.tuple:
    """Each token's slot, and whether to store the token."""
    slot = load_at(slots, token, is_token, -1)
    return slot, (slot >= 0) & (slot < capacity)


@triton.jit
def slot_at(
    block_table: Heads, sequence: tl.tensor, position: tl.tensor, known: tl.tensor, PAGE_SIZE: tl.constexpr
) -> tl.tensor:
    """The slot of each position of a sequence. It is -1 where not `known`, and where the block is negative."""
    block = tl.load(matrix_pointers(block_table, sequence, position // PAGE_SIZE), known, -1)
    return tl.where(block < 0, -1, block.to(tl.int64) * PAGE_SIZE + position % PAGE_SIZE)


@triton.jit
def table_slots(
    block_table: Heads,
    seq_lens: Vector,
    prompt_starts: Vector,
    sequences: tl.tensor,
    position_limit: tl.tensor,
    token: tl.tensor,
    is_token: tl.tensor,
    capacity: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> tl.tuple:
    """Each token's slot as `write_cache` defines it, and whether to store the token."""
    if prompt_starts is None:
        sequence = token
    else:
        sequence = last_at_most(prompt_starts.pointer, prompt_starts.stride, sequences, token)
    length = load_at(seq_lens, sequence, is_token)
    position = length - 1 if prompt_starts is None else token - load_at(prompt_starts, sequence, is_token)
    known = is_token & (position >= 0) & (position < length) & (position < position_limit)
    slot = slot_at(block_table, sequence, position, known, PAGE_SIZE)
    return slot, (slot >= 0) & (slot < capacity)
