"""The chunked delta rule on Hopper, in Gluon: two warpgroups solve chunks ahead of those that scan them."""

from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from infernel.device.axes import Axes
from infernel.device.pdl import await_inputs
from infernel.device.pipeline import (
    LINES,
    Pipeline,
    consumer_wait,
    finish_copies,
    make_pipeline,
    producer_commit_copies,
    synchronize,
)
from infernel.device.strided import Heads, Vector
from infernel.recurrent.delta_chunk_kernel import CHUNKED
from infernel.recurrent.delta_device import GAINS, Sizes, delta_arguments, record_scratch
from infernel.recurrent.delta_rule import GatedDeltaRule
from infernel.recurrent.delta_sm90_device import (
    CHUNK,
    Chunks,
    copy_chunk,
    find_chunks,
    make_stages,
    opaque,
    record_of,
    record_pointers,
)
from infernel.recurrent.delta_sm90_scan_device import load_state, scan_chunk, state_pointers
from infernel.recurrent.delta_sm90_scan_kernel import CLEARED, delta_clear_kernel, delta_sm90_scan_kernel
from infernel.recurrent.delta_sm90_solve_device import key_solver, make_exchange, query_solver
from infernel.recurrent.delta_step_kernel import step_launch
from infernel.recurrent.sequences_device import COUNTS, tile_count
from infernel.recurrent.tuning import DELTA_STEP, DeltaSm90Config, delta_sm90_config
from infernel.runtime.plan import Launch, Plan, ceil_div, in_aligned_rows
from infernel.runtime.target import Feature, Target
from infernel.runtime.variants import Variant
from infernel.runtime.view import Scratch

HEAD_SIZE = 128


@gluon.jit
def _fetch(
    loaded: Pipeline, query: Heads, key: Heads, value: Heads, chunks: Chunks, turn: gl.tensor, sizes: Sizes
) -> None:
    """Starts copying a chunk, if there is one, to its stage, which must be free."""
    if turn < chunks.count:
        stage = opaque(turn) % loaded.full.shape[0]
        copy_chunk(loaded.tiles, stage, query, key, value, chunks, turn, sizes)
        producer_commit_copies(loaded, stage)


@gluon.jit
def _consumer(
    loaded: Pipeline,
    solved: Pipeline,
    query: Heads,
    key: Heads,
    value: Heads,
    states: Axes,
    has_state: Axes,
    out: Heads,
    chunks: Chunks,
    sizes: Sizes,
) -> None:
    """It refills each stage itself, since no registers are left for a producer."""
    STAGES: gl.constexpr = loaded.full.shape[0]
    if chunks.count > 0:
        for turn in range(STAGES):
            _fetch(loaded, query, key, value, chunks, turn, sizes)
        state = load_state(states, has_state, chunks, loaded.tiles)
        for turn in range(chunks.count):
            state = scan_chunk(state, solved, out, chunks, turn)
            _fetch(loaded, query, key, value, chunks, turn + STAGES, sizes)
        gl.store(state_pointers(states, chunks, loaded.tiles), state)
        finish_copies()


@gluon.jit
def _exporter(
    loaded: Pipeline,
    solved: Pipeline,
    query: Heads,
    key: Heads,
    matrices: gl.tensor,
    gains: gl.tensor,
    flags: gl.tensor,
    chunks: Chunks,
    sizes: Sizes,
) -> None:
    """In the consumers' place, it writes each solution to scratch and sets its flag."""
    STAGES: gl.constexpr = loaded.full.shape[0]
    tiles = loaded.tiles
    for turn in range(STAGES):
        _fetch(loaded, query, key, None, chunks, turn, sizes)
    for turn in range(chunks.count):
        stage, record = consumer_wait(solved, opaque(turn)), record_of(chunks, turn, sizes)
        matrix, in_triangle, gain = record_pointers(matrices, gains, record)
        gl.store(matrix, tiles.to_state.index(stage).load(LINES), in_triangle)
        gl.store(matrix + CHUNK * CHUNK, tiles.to_out.index(stage).load(LINES), in_triangle)
        for index in gl.static_range(GAINS):
            gl.store(gain + index * CHUNK, tiles.gains[index].index(stage).load(gain.type.layout))
        synchronize()
        gl.atomic_xchg(flags + record, 1, sem="release")
        _fetch(loaded, query, key, None, chunks, turn + STAGES, sizes)
    finish_copies()


@gluon.jit(do_not_specialize=COUNTS)
def delta_sm90_kernel(
    query: Heads,
    key: Heads,
    value: Heads,
    a: Heads,
    b: Heads,
    a_log: Vector,
    dt_bias: Vector,
    states: Axes,
    out: Heads,
    matrices: gl.tensor,
    gains: gl.tensor,
    flags: gl.tensor,
    slots: Axes,
    query_starts: Axes,
    has_state: Axes,
    accepted: Axes,
    slot_count: gl.int32,
    padding_slot: gl.int32,
    sizes: Sizes,
    CONFIG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """One program solves a sequence's chunks for one head, and takes a strip of its state through them.

    With `flags` it only solves its share of them, for `delta_sm90_scan_kernel`. The solvers' latency limits it.
    """
    STAGES: gl.constexpr = CONFIG.num_stages
    tiles = make_stages(STAGES, sizes.key, CONFIG.rows)
    loaded = make_pipeline(tiles, STAGES, PRODUCERS=32 * gl.num_warps(), CONSUMERS=0)
    solved = make_pipeline(tiles, STAGES, PRODUCERS=2, CONSUMERS=0)
    halfway = make_exchange()
    await_inputs(PDL)
    chunks = find_chunks(slots, query_starts, accepted, slot_count, padding_slot, sizes, flags is not None)
    gl.warp_specialize(
        [
            (_consumer, (loaded, solved, query, key, value, states, has_state, out, chunks, sizes))
            if flags is None
            else (_exporter, (loaded, solved, query, key, matrices, gains, flags, chunks, sizes)),
            (key_solver, (loaded, halfway, solved, b, chunks)),
            (query_solver, (loaded, halfway, solved, a, b, a_log, dt_bias, chunks)),
        ],
        [4, 4],
        [CONFIG.key_registers, CONFIG.query_registers],
    )


def _plan(call: GatedDeltaRule, target: Target, config: DeltaSm90Config) -> Plan:
    heads, warps = call.states.shape[1], config.rows // 16
    states, strips = call.slots.shape[0] * heads, HEAD_SIZE // config.rows
    arguments: dict[str, Any] = delta_arguments(call) | {"CONFIG": config}
    step = step_launch(call, target, DELTA_STEP[target], skip_chunked=True)
    if not config.solve_programs:
        arguments |= dict.fromkeys(("matrices", "gains", "flags"))
        return [Launch(delta_sm90_kernel, (states, strips), arguments, warps), step]
    records = tile_count(call, CHUNK.value) * heads
    arguments |= {
        **record_scratch(records, CHUNK.value, torch.bfloat16),
        "flags": Scratch(records, torch.int32),
        "records": records,
    }
    return [
        Launch(delta_clear_kernel, (ceil_div(records, CLEARED.value),), arguments),
        Launch(delta_sm90_kernel, (states, config.solve_programs), arguments),
        Launch(delta_sm90_scan_kernel, (states, strips), arguments, warps),
        step,
    ]


def _declines(call: GatedDeltaRule, target: Target) -> str | None:
    if call.query.dtype != torch.bfloat16:
        return "query is not bf16"
    for name in "query", "key", "value", "out":
        tensor = getattr(call, name)
        if tensor.shape[2] != HEAD_SIZE or not in_aligned_rows(2, tensor):
            return f"{name} does not have dense heads of {HEAD_SIZE} that start at multiples of 16 bytes"
    return CHUNKED.declines(call, target)


HOPPER = Variant(
    name="hopper",
    needs=Feature.WGMMA,
    batch_invariant=False,
    declines=_declines,
    defers=CHUNKED.defers,
    configure=delta_sm90_config,
    plan=_plan,
)
