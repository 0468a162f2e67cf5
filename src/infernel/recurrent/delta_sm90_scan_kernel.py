"""The delta rule's scan on Hopper for few sequences, in Gluon. It runs beside the solve, which has the other SMs."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents

from infernel.device.axes import Axes
from infernel.device.pdl import await_inputs
from infernel.device.pipeline import (
    Pipeline,
    consumer_release,
    copy_async,
    finish_copies,
    make_pipeline,
    producer_acquire,
    producer_commit_copies,
)
from infernel.device.strided import Heads
from infernel.recurrent.delta_device import GAINS, Sizes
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
from infernel.recurrent.sequences_device import COUNTS

CLEARED = tl.constexpr(1024)
PRODUCER_REGISTERS = gl.constexpr(96)


@triton.jit(do_not_specialize=["records"])
def delta_clear_kernel(flags: tl.tensor, records: tl.int32, PDL: tl.constexpr) -> None:
    """One program clears CLEARED flags. Its launch limits it."""
    await_inputs(PDL)
    index = tl.program_id(0) * CLEARED + tl.arange(0, CLEARED)
    tl.store(flags + index, 0, index < records)


@gluon.jit
def _solved_from(turn: gl.tensor, flags: gl.tensor, chunks: Chunks, sizes: Sizes) -> gl.tensor:
    """How many of the next 32 chunks are solved, with no gap. Each warp looks for itself."""
    ahead = gl.arange(0, 32, gl.BlockedLayout([1], [32], [4], [0]))
    flag = flags + record_of(chunks, gl.minimum(turn + ahead, chunks.count - 1), sizes)
    ACQUIRE: gl.constexpr = "ld.acquire.gpu.global.b32 $0, [$1];"
    is_set = gl.inline_asm_elementwise(ACQUIRE, "=r,l", [flag], gl.int32, is_pure=False, pack=1) != 0
    return gl.min(gl.where(is_set, 32, ahead), 0)


@gluon.jit
def _producer(
    pipeline: Pipeline,
    query: Heads,
    key: Heads,
    value: Heads,
    matrices: gl.tensor,
    gains: gl.tensor,
    flags: gl.tensor,
    chunks: Chunks,
    sizes: Sizes,
) -> None:
    tiles, solved = pipeline.tiles, 0
    for turn in range(chunks.count):
        while solved <= turn:
            solved = turn + _solved_from(turn, flags, chunks, sizes)
        stage = producer_acquire(pipeline, opaque(turn))
        copy_chunk(tiles, stage, query, key, value, chunks, turn, sizes)
        matrix, in_triangle, gain = record_pointers(matrices, gains, record_of(chunks, turn, sizes))
        copy_async(tiles.to_state.index(stage), matrix, in_triangle, cache_modifier=".cg")
        copy_async(tiles.to_out.index(stage), matrix + CHUNK * CHUNK, in_triangle, cache_modifier=".cg")
        for index in gl.static_range(GAINS):
            copy_async(tiles.gains[index].index(stage), gain + index * CHUNK, cache_modifier=".cg")
        producer_commit_copies(pipeline, stage)
    finish_copies()


@gluon.jit
def _consumer(pipeline: Pipeline, states: Axes, has_state: Axes, out: Heads, chunks: Chunks) -> None:
    if chunks.count > 0:
        state = load_state(states, has_state, chunks, pipeline.tiles)
        for turn in range(chunks.count):
            state = scan_chunk(state, pipeline, out, chunks, turn)
            consumer_release(pipeline, opaque(turn) % pipeline.full.shape[0])
        gl.store(state_pointers(states, chunks, pipeline.tiles), state)


@gluon.jit(do_not_specialize=COUNTS)
def delta_sm90_scan_kernel(
    query: Heads,
    key: Heads,
    value: Heads,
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
    """One program takes a strip of one head's state through a sequence. The chain of its products limits it.

    It waits for each chunk's flag, and only at its end for the solve. That cannot deadlock: all the solve's programs
    have begun, and have seen the inputs arrive, before the first of these does, and none of them waits for one.
    """
    if PDL:
        gdc_launch_dependents()
    chunks = find_chunks(slots, query_starts, accepted, slot_count, padding_slot, sizes, False)
    pipeline = make_pipeline(make_stages(CONFIG.num_stages, sizes.key, CONFIG.rows), CONFIG.num_stages, CONSUMERS=1)
    gl.warp_specialize(
        [
            (_consumer, (pipeline, states, has_state, out, chunks)),
            (_producer, (pipeline, query, key, value, matrices, gains, flags, chunks, sizes)),
        ],
        [4],
        [PRODUCER_REGISTERS],
    )
    await_inputs(PDL, RELEASES=False)
