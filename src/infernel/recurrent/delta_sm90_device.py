"""What the delta rule's Hopper kernels share, in Gluon: a program's chunks, and their way through shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from infernel.device.axes import Axes, pointer_at
from infernel.device.pipeline import LINES, copy_rows, make_tiles, make_vectors
from infernel.device.strided import Heads, matrix_pointers
from infernel.recurrent.delta_device import GAINS, Sizes, gains_at, is_chunked, matrix_at
from infernel.recurrent.sequences_device import entry, first_tile, is_slot, span_of

CHUNK, BLOCK = gl.constexpr(64), gl.constexpr(16)


class Chunks(NamedTuple):
    """Those that a program takes, of one head of one sequence."""

    sequence: gl.tensor
    slot: gl.tensor
    head: gl.tensor
    first: gl.tensor
    step: gl.tensor
    end: gl.tensor
    """These three are in tokens."""
    count: gl.tensor
    record: gl.tensor
    """The first one's place in scratch."""


class Stages(NamedTuple):
    query: gl.shared_memory_descriptor
    key: gl.shared_memory_descriptor
    value: gl.shared_memory_descriptor
    """The outputs leave through it too."""
    to_state: gl.shared_memory_descriptor
    to_out: gl.shared_memory_descriptor
    gains: gl.tuple
    """The keys', the queries', and the whole chunk's decay."""


@gluon.jit
def make_stages(STAGES: gl.constexpr, KEY_SIZE: gl.constexpr, ROWS: gl.constexpr) -> Stages:
    gains: gl.tuple = ()
    for _ in gl.static_range(GAINS):
        gains += (make_vectors(gl.float32, (STAGES, CHUNK)),)
    return Stages(
        make_tiles(gl.bfloat16, (STAGES, CHUNK, KEY_SIZE)),
        make_tiles(gl.bfloat16, (STAGES, CHUNK, KEY_SIZE)),
        make_tiles(gl.bfloat16, (STAGES, CHUNK, ROWS)),
        make_tiles(gl.bfloat16, (STAGES, CHUNK, CHUNK)),
        make_tiles(gl.bfloat16, (STAGES, CHUNK, CHUNK)),
        gains,
    )


@gluon.jit
def find_chunks(
    slots: Axes,
    query_starts: Axes,
    accepted: Axes,
    slot_count: gl.tensor,
    padding_slot: gl.tensor,
    sizes: Sizes,
    IN_TURN: gl.constexpr,
) -> Chunks:
    """The grid's first axis is the sequences' heads. With IN_TURN, the programs on its second share out the chunks."""
    sequence, head = gl.program_id(0) // sizes.heads, gl.program_id(0) % sizes.heads
    start, length = span_of(query_starts, sequence)
    slot = gl.load(pointer_at(slots, (sequence,)))
    is_taken = is_chunked(length, entry(accepted, sequence, 0), is_slot(slot, slot_count, padding_slot))
    skipped, step = (gl.program_id(1), gl.num_programs(1) * CHUNK) if IN_TURN else (0, gl.to_tensor(CHUNK))
    first, end = start + skipped * CHUNK, start + gl.where(is_taken, length, 0)
    record = (first_tile(start, sequence, CHUNK) + skipped).to(gl.int64) * sizes.heads + head
    return Chunks(sequence, slot, head, first, step, end, gl.cdiv(gl.maximum(end - first, 0), step), record)


@gluon.jit
def opaque(x: gl.tensor) -> gl.tensor:
    """The compiler then moves neither it nor what follows from it, which would hold registers for longer."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=1)


@gluon.constexpr_function
def lines_for(warps: int) -> gl.BlockedLayout:
    """`pipeline.LINES`, for any number of warps."""
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def chunk_rows(x: Heads, first: gl.tensor, end: gl.tensor, head: gl.tensor) -> gl.tuple:
    """A pointer to each of a chunk's rows, and whether it is a token's."""
    row = gl.arange(0, CHUNK, gl.SliceLayout(1, lines_for(gl.num_warps())))
    return matrix_pointers(x, first, head) + row.to(gl.int64) * (x.token_stride * x.unit), row < end - first


@gluon.jit
def copy_chunk(
    tiles: Stages,
    stage: gl.tensor,
    query: Heads,
    key: Heads,
    value: Heads,
    chunks: Chunks,
    turn: gl.tensor,
    sizes: Sizes,
) -> None:
    """Not by TMA, which would bring the next sequence's rows: they may hold NaN, which survives a 0."""
    first = chunks.first + turn * chunks.step
    rows, is_token = chunk_rows(key, first, chunks.end, chunks.head // sizes.group)
    copy_rows(tiles.key.index(stage), rows, is_token)
    rows, is_token = chunk_rows(query, first, chunks.end, chunks.head // sizes.group)
    copy_rows(tiles.query.index(stage), rows, is_token)
    if value is not None:
        rows, is_token = chunk_rows(value, first, chunks.end, chunks.head)
        copy_rows(tiles.value.index(stage), rows + gl.program_id(1) * tiles.value.shape[2], is_token)


@gluon.jit
def record_of(chunks: Chunks, turn: gl.tensor, sizes: Sizes) -> gl.tensor:
    return chunks.record + (turn * (chunks.step // CHUNK)).to(gl.int64) * sizes.heads


@gluon.jit
def record_pointers(matrices: gl.tensor, gains: gl.tensor, record: gl.tensor) -> gl.tuple:
    """`matrix_tile`, and pointers to the record's first gains, as one warpgroup holds them."""
    row = gl.arange(0, CHUNK, gl.SliceLayout(1, LINES))[:, None]
    column = gl.arange(0, CHUNK, gl.SliceLayout(0, LINES))[None, :]
    matrix = matrix_at(matrices, record, row, column, CHUNK)
    gain = gains_at(gains, record, CHUNK) + gl.arange(0, CHUNK, gl.BlockedLayout([4], [32], [4], [0]))
    return matrix, column < (row // BLOCK + 1) * BLOCK, gain
