"""The kernel that advances a decode step."""

import triton
import triton.language as tl

from infernel.cache.step import AdvanceStep
from infernel.cache.tuning import STEP, StepConfig
from infernel.device.pdl import await_inputs
from infernel.device.slots import slot_at
from infernel.device.strided import Heads, Vector, heads_of, load_at, store_at, vector_of
from infernel.runtime.plan import Launch, Plan, ceil_div
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


@triton.jit(do_not_specialize=["live", "sequences", "position_limit"])
def advance_step_kernel(
    sampled: Vector,
    tokens: Vector,
    positions: Vector,
    seq_lens: Vector,
    slots: Vector,
    block_table: Heads,
    live: tl.int64,
    sequences: tl.int64,
    position_limit: tl.int64,
    PAGE_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program advances TILE sequences. Its launch is most of its time."""
    await_inputs(PDL)
    sequence = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    is_live, is_sequence = sequence < live, sequence < sequences
    token, position = load_at(sampled, sequence, is_live), load_at(seq_lens, sequence, is_live)
    slot = slot_at(block_table, sequence, position, is_live & (position >= 0) & (position < position_limit), PAGE_SIZE)
    store_at(tokens, sequence, token, is_sequence)
    store_at(positions, sequence, position, is_sequence)
    store_at(slots, sequence, slot, is_sequence)
    # Several warps may hold one sequence, and none of them may read its length after it has been advanced.
    tl.debug_barrier()
    store_at(seq_lens, sequence, position + 1, is_live)


def _plan(call: AdvanceStep, target: Target, config: StepConfig) -> Plan:
    arguments = {
        **{name: vector_of(getattr(call, name)) for name in ("sampled", *call.writes)},
        "block_table": heads_of(call.block_table),
        "live": call.sampled.shape[0],
        "sequences": call.seq_lens.shape[0],
        "position_limit": call.block_table.shape[1] * call.page_size,
        "PAGE_SIZE": call.page_size,
        "TILE": config.sequences_per_program,
    }
    programs = ceil_div(call.seq_lens.shape[0], config.sequences_per_program)
    return [Launch(advance_step_kernel, (programs,), arguments, config.num_warps)]


PORTABLE = Variant(name="portable", configure=STEP, plan=_plan)
