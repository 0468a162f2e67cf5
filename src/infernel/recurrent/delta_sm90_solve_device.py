"""The two warpgroups that solve chunks of the delta rule on Hopper, in Gluon. Their results are `delta_solve_kernel`'s.

The triangular inverse goes by blocks of 16 x 16 on warp-level MMAs, which skip the blocks that are 0. Each warp inverts
one block of the diagonal, and substitution gives the rest. Beta scales the triangle's rows, so that its diagonal is 1
and fp16 holds the inverse. The decays factor out, and are applied to the results.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from infernel.device.pipeline import (
    Pipeline,
    consumer_wait,
    make_pipeline,
    make_tiles,
    make_vectors,
    mma_layout,
    producer_commit,
    synchronize,
)
from infernel.device.strided import Heads, Vector
from infernel.recurrent.delta_device import LEAST_LOG2_DECAY, beta_of, inverse_norm, load_gate, load_rate, log_decay_of
from infernel.recurrent.delta_sm90_device import BLOCK, CHUNK, Chunks, opaque

BLOCKS = gl.constexpr(CHUNK.value // BLOCK.value)
WARP_MMA = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
"""Of a column of blocks, with one for each warp."""
BY_ROW, BY_COLUMN = gl.constexpr(gl.SliceLayout(1, WARP_MMA.value)), gl.constexpr(gl.SliceLayout(0, WARP_MMA.value))
IN_EVERY_WARP = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))

_BLOCK_PRODUCT = gl.constexpr(
    """{
    .reg .b32 b<4>;
    movmatrix.sync.aligned.m8n8.trans.b16 b0, $12;
    movmatrix.sync.aligned.m8n8.trans.b16 b1, $13;
    movmatrix.sync.aligned.m8n8.trans.b16 b2, $14;
    movmatrix.sync.aligned.m8n8.trans.b16 b3, $15;
    mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {$0,$1,$2,$3}, {$8,$9,$10,$11}, {b0,b1}, {$16,$17,$18,$19};
    mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {$4,$5,$6,$7}, {$8,$9,$10,$11}, {b2,b3}, {$20,$21,$22,$23};
    }"""
)
_BLOCK_OPERANDS = gl.constexpr(",".join(["=f"] * 8 + ["r"] * 8 + ["f"] * 8))


class Exchange(NamedTuple):
    """What the solvers tell each other half way through a chunk. Chunks use its two copies in turn."""

    blocks: gl.tuple
    """The triangle's first three columns of blocks, and the inverses of its diagonal's."""
    key_scale: gl.shared_memory_descriptor
    since_start: gl.shared_memory_descriptor
    """The log2 of the decay."""
    beta: gl.shared_memory_descriptor
    kept: gl.shared_memory_descriptor
    """Beta times the decay up to the chunk's end."""


@gluon.jit
def make_exchange() -> Pipeline:
    """Each buffer is apart, since Triton puts a barrier between any two stores to one allocation."""
    blocks: gl.tuple = ()
    vectors: gl.tuple = ()
    for _ in gl.static_range(BLOCKS):
        blocks += (make_tiles(gl.float16, (2, CHUNK, BLOCK)),)
        vectors += (make_vectors(gl.float32, (2, CHUNK)),)
    return make_pipeline(Exchange(blocks, vectors[0], vectors[1], vectors[2], vectors[3]), 1, PRODUCERS=2, CONSUMERS=0)


@gluon.jit
def _meet(halfway: Pipeline, count: gl.tensor) -> None:
    synchronize()
    producer_commit(halfway, 0)
    consumer_wait(halfway, count)


@gluon.jit
def _publish(solved: Pipeline, stage: gl.tensor) -> None:
    fence_async_shared()
    synchronize()
    producer_commit(solved, stage)


@gluon.jit
def _add(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    return x + y


@gluon.jit
def _split(matrix: gl.tensor) -> gl.tuple:
    """Its columns of blocks."""
    even, odd = gl.split(matrix.reshape(CHUNK, 2, 2, BLOCK).permute(0, 3, 1, 2))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    parts = first, second, third, fourth
    columns: gl.tuple = ()
    for j in gl.static_range(BLOCKS):
        columns += (gl.convert_layout(parts[j], WARP_MMA, assert_trivial=True),)
    return columns


@gluon.jit
def _joined(columns: gl.tuple) -> gl.tensor:
    matrix = gl.join(gl.join(columns[0], columns[2]), gl.join(columns[1], columns[3]))
    return gl.convert_layout(matrix.permute(0, 2, 3, 1).reshape(CHUNK, CHUNK), mma_layout(CHUNK), assert_trivial=True)


@gluon.jit
def _on_diagonal(columns: gl.tuple) -> gl.tensor:
    """Each warp's block of the diagonal."""
    warp = gl.arange(0, CHUNK, BY_ROW)[:, None] // BLOCK
    return gl.where(warp < 2, gl.where(warp == 0, columns[0], columns[1]), gl.where(warp == 2, columns[2], columns[3]))


@gluon.jit
def _block_product(left: gl.tensor, right: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """Each warp multiplies its own two blocks, in fp16. Gluon would take the right one through shared memory."""
    operands = [left.to(gl.float16), right.to(gl.float16), acc]
    return gl.inline_asm_elementwise(_BLOCK_PRODUCT, _BLOCK_OPERANDS, operands, gl.float32, is_pure=False, pack=8)


@gluon.jit
def _in_block() -> gl.tuple:
    return gl.arange(0, CHUNK, BY_ROW)[:, None] & (BLOCK - 1), gl.arange(0, BLOCK, BY_COLUMN)[None, :]


@gluon.jit
def _is_diagonal() -> gl.tensor:
    """Bit 3 of an index is the same in every thread. Kept apart, it leaves few masks to hold in registers."""
    row, column = _in_block()
    return (row & 8 == column & 8) & (row & 7 == column & 7)


@gluon.jit
def _is_join(LEVEL: gl.constexpr) -> gl.tensor:
    """The lower left quarters of the diagonal's blocks of `2 << LEVEL`."""
    row, column = _in_block()
    is_quarter = (row >> LEVEL & 1) > (column >> LEVEL & 1)
    if LEVEL < 3:
        is_quarter &= (row & 8 == column & 8) & ((row & 7) >> LEVEL + 1 == (column & 7) >> LEVEL + 1)
    return is_quarter


@gluon.jit
def _invert_blocks(lower: gl.tensor) -> gl.tensor:
    """Each warp's inverse of `1 - lower`, of which it reads the part below the diagonal. Each level joins pairs."""
    inverse = gl.where(_is_diagonal(), 1.0, gl.where(_is_join(0), lower, 0.0))
    for level in gl.static_range(1, 4):
        joins = gl.where(_is_join(level), lower, 0.0)
        inverse = _block_product(_block_product(inverse, joins, gl.zeros_like(lower)), inverse, inverse)
    return inverse


@gluon.jit
def _as_left(column: gl.tensor) -> gl.tensor:
    return gl.convert_layout(column.to(gl.float16), gl.DotOperandLayout(0, WARP_MMA, 2), assert_trivial=True)


@gluon.jit
def _substitute(column: gl.tensor, found: gl.tuple, blocks: gl.tuple, copy: gl.tensor) -> gl.tensor:
    """A column of blocks of `X @ inverse`, from that of X and those of the result that lie to its right."""
    COLUMN: gl.constexpr = BLOCKS - 1 - len(found)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, WARP_MMA, 2)
    for row in gl.static_range(BLOCKS - 1, COLUMN, -1):
        below = blocks[COLUMN].index(copy).slice(row * BLOCK, BLOCK).load(RIGHT)
        column = mma_v2(_as_left(found[row - COLUMN - 1]), below, column)
    diagonal = blocks[BLOCKS - 1].index(copy).slice(COLUMN * BLOCK, BLOCK).load(RIGHT)
    return mma_v2(_as_left(column), diagonal, gl.zeros_like(column))


@gluon.jit
def _across(vectors: gl.shared_memory_descriptor, copy: gl.tensor, COLUMN: gl.constexpr) -> gl.tensor:
    """A vector's part for a column of blocks."""
    return vectors.index(copy).slice(COLUMN * BLOCK, BLOCK).load(BY_COLUMN)[None, :]


@gluon.jit
def _start_gram(left: gl.shared_memory_descriptor, key: gl.shared_memory_descriptor) -> gl.tensor:
    zeros = gl.zeros((CHUNK, CHUNK), gl.float32, mma_layout(CHUNK))
    return warpgroup_mma(left, key.permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def key_solver(loaded: Pipeline, halfway: Pipeline, solved: Pipeline, b: Heads, chunks: Chunks) -> None:
    """Inverts the diagonal's blocks, and finds `to_state`. Its chain of small products limits it."""
    tiles, shared, index = loaded.tiles, halfway.tiles, gl.arange(0, CHUNK, BY_ROW)
    logit = load_gate(b, chunks.first + index, chunks.head, index < chunks.end - chunks.first)
    for turn in range(chunks.count):
        count, first = opaque(turn), chunks.first + turn * chunks.step
        stage, copy = consumer_wait(loaded, count), count % 2
        pending = _start_gram(tiles.key.index(stage), tiles.key.index(stage))
        beta = beta_of(logit, index < chunks.end - first)
        logit = load_gate(b, first + chunks.step + index, chunks.head, index < chunks.end - first - chunks.step)
        gram = _split(warpgroup_mma_wait(0, [pending]))
        key_scale = inverse_norm(gl.sum(gl.where(_is_diagonal(), _on_diagonal(gram), 0.0), 1))
        shared.key_scale.index(copy).store(key_scale)
        synchronize()
        lower: gl.tuple = ()
        for j in gl.static_range(BLOCKS):
            lower += (gram[j] * (-beta * key_scale)[:, None] * _across(shared.key_scale, copy, j),)
        for j in gl.static_range(BLOCKS - 1):
            shared.blocks[j].index(copy).store(lower[j].to(gl.float16))
        shared.blocks[BLOCKS - 1].index(copy).store(_invert_blocks(_on_diagonal(lower)).to(gl.float16))
        _meet(halfway, count)

        inverse: gl.tuple = ()
        to_state: gl.tuple = ()
        warp = opaque(index // BLOCK)[:, None]
        for j in gl.static_range(BLOCKS - 1, -1, -1):
            identity = gl.where(warp == j, _is_diagonal().to(gl.float32), 0.0)
            inverse = (_substitute(identity, inverse, shared.blocks, copy),) + inverse
            to_state = ((inverse[0] * key_scale[:, None] * _across(shared.kept, copy, j)).to(gl.bfloat16),) + to_state
        tiles.to_state.index(stage).store(_joined(to_state))
        _publish(solved, stage)


@gluon.jit
def _gate_inputs(a: Heads, b: Heads, chunks: Chunks, first: gl.tensor) -> gl.tuple:
    index = gl.arange(0, CHUNK, IN_EVERY_WARP)
    token, is_token = first + index, index < chunks.end - first
    return load_gate(a, token, chunks.head, is_token), load_gate(b, token, chunks.head, is_token)


@gluon.jit
def query_solver(
    loaded: Pipeline,
    halfway: Pipeline,
    solved: Pipeline,
    a: Heads,
    b: Heads,
    a_log: Vector,
    dt_bias: Vector,
    chunks: Chunks,
) -> None:
    """Finds the gates, `to_out` and the gains. The gates' inputs are loaded a chunk ahead."""
    tiles, shared, index = loaded.tiles, halfway.tiles, gl.arange(0, CHUNK, IN_EVERY_WARP)
    SIZE: gl.constexpr = tiles.query.shape[2]
    x, logit = _gate_inputs(a, b, chunks, chunks.first)
    rate, bias = load_rate(a_log, dt_bias, chunks.head)
    for turn in range(chunks.count):
        count, first = opaque(turn), chunks.first + turn * chunks.step
        copy, is_token = count % 2, index < chunks.end - first
        log_decay, beta = log_decay_of(x, rate, bias, is_token), beta_of(logit, is_token)
        x, logit = _gate_inputs(a, b, chunks, first + chunks.step)
        sums = gl.associative_scan(gl.where(log_decay < LEAST_LOG2_DECAY, LEAST_LOG2_DECAY, log_decay), 0, _add)
        whole = gl.sum(gl.where(index == CHUNK - 1, sums, 0.0), 0)
        shared.since_start.index(copy).store(sums)
        shared.beta.index(copy).store(beta)
        shared.kept.index(copy).store(beta * gl.exp2(whole - sums))

        stage = consumer_wait(loaded, count)
        pending = _start_gram(tiles.query.index(stage), tiles.key.index(stage))
        q = tiles.query.index(stage).load(mma_layout(SIZE)).to(gl.float32)
        squares = gl.convert_layout(gl.sum(q * q, 1), BY_ROW, assert_trivial=True)
        query_scale = opaque(inverse_norm(squares) * SIZE**-0.5)
        scores = _split(warpgroup_mma_wait(0, [pending]))
        _meet(halfway, count)

        since_start = shared.since_start.index(copy).load(BY_ROW)
        tiles.gains[0].index(stage).store(-gl.exp2(since_start) * shared.key_scale.index(copy).load(BY_ROW))
        tiles.gains[1].index(stage).store(gl.exp2(since_start) * query_scale)
        tiles.gains[2].index(stage).store(gl.zeros_like(sums) + gl.exp2(whole))
        # Only bits 1 and 2 of a column depend on the thread. The rest are then constants, and take no registers.
        column = gl.arange(0, BLOCK, BY_COLUMN)[None, :]
        reach = opaque(gl.arange(0, CHUNK, BY_ROW)[:, None] - (column & 6))
        product: gl.tuple = ()
        to_out: gl.tuple = ()
        for j in gl.static_range(BLOCKS - 1, -1, -1):
            weights = scores[j] * query_scale[:, None] * _across(shared.key_scale, copy, j)
            weights = gl.where(reach >= (column & ~6) + j * BLOCK, weights, 0.0)
            product = (_substitute(weights, product, shared.blocks, copy),) + product
            between = gl.exp2(gl.minimum(since_start[:, None] - _across(shared.since_start, copy, j), 0.0))
            to_out = ((product[0] * between * _across(shared.beta, copy, j)).to(gl.bfloat16),) + to_out
        tiles.to_out.index(stage).store(_joined(to_out))
        _publish(solved, stage)
