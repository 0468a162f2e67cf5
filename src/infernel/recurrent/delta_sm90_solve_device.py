"""A warpgroup's solve of one chunk of the delta rule on Hopper, in Gluon: `delta_solve_kernel`'s matrices and gains.

The triangular inverse goes by blocks of 16 x 16 on warp-level MMAs, which skip the blocks that are 0. Each warp
inverts one block of the diagonal, and substitution gives the rest, a column of blocks at a time.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from infernel.device.pipeline import make_tiles, make_vectors, mma_layout, synchronize
from infernel.device.strided import Heads, Vector
from infernel.recurrent.delta_device import inverse_norm, load_gates
from infernel.recurrent.delta_solve_kernel import LEAST_LOG2_DECAY

CHUNK, BLOCK, BLOCKS = gl.constexpr(64), gl.constexpr(16), gl.constexpr(4)
GATES = gl.constexpr(3)
"""The vectors of `store_gates`."""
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


class Workspace(NamedTuple):
    """A solver's own shared memory."""

    blocks: gl.tuple
    """The triangle's first three columns of blocks, and the inverses of its diagonal's."""
    key_scale: gl.shared_memory_descriptor
    query_scale: gl.shared_memory_descriptor


@gluon.jit
def make_workspace() -> Workspace:
    # Apart, since Triton puts a barrier between any two stores to one allocation.
    blocks: gl.tuple = ()
    for _ in gl.static_range(BLOCKS):
        blocks += (make_tiles(gl.float16, (1, CHUNK, BLOCK)),)
    return Workspace(blocks, make_vectors(gl.float32, (1, CHUNK)), make_vectors(gl.float32, (1, CHUNK)))


@gluon.jit
def _add(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    return x + y


@gluon.jit
def chunk_gates(
    a: Heads, b: Heads, a_log: Vector, dt_bias: Vector, first: gl.tensor, count: gl.tensor, head: gl.tensor
) -> gl.tuple:
    """For `count` tokens from `first`: the log2 of the decay since the chunk's start, beta, and the whole decay's."""
    index = gl.arange(0, CHUNK, IN_EVERY_WARP)
    log_decay, beta = load_gates(a, b, a_log, dt_bias, first + index, head, index < count)
    since_start = gl.associative_scan(gl.where(log_decay < LEAST_LOG2_DECAY, LEAST_LOG2_DECAY, log_decay), 0, _add)
    return since_start, beta, gl.sum(gl.where(index == CHUNK - 1, since_start, 0.0), 0)


@gluon.jit
def store_gates(vectors: gl.shared_memory_descriptor, first: gl.tensor, gates: gl.tuple) -> gl.tensor:
    """Fills GATES vectors from `first`, and returns the whole chunk's decay as one more."""
    since_start, beta, whole = gates
    vectors.index(first).store(since_start)
    vectors.index(first + 1).store(beta)
    vectors.index(first + 2).store(beta * gl.exp2(whole - since_start))
    return gl.zeros_like(beta) + gl.exp2(whole)


@gluon.jit
def _split(matrix: gl.tensor) -> gl.tuple:
    """Its columns of blocks."""
    even, odd = gl.split(matrix.reshape(CHUNK, 2, 2, BLOCK).permute(0, 3, 1, 2))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    parts, columns = (first, second, third, fourth), ()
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
def _inverse_norms(gram: gl.tuple) -> gl.tensor:
    return inverse_norm(gl.sum(gl.where(_is_diagonal(), _on_diagonal(gram), 0.0), 1))


@gluon.jit
def anew(x: gl.tensor) -> gl.tensor:
    """Keeps what follows from it inside the caller's loop, where it takes no registers for long."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=1)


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
def _block(work: Workspace, ROW: gl.constexpr, COLUMN: gl.constexpr) -> gl.tensor:
    return work.blocks[COLUMN].index(0).slice(ROW * BLOCK, BLOCK).load(gl.DotOperandLayout(1, WARP_MMA, 2))


@gluon.jit
def _across(vector: gl.shared_memory_descriptor, COLUMN: gl.constexpr) -> gl.tensor:
    """Its part for a column of blocks."""
    return vector.slice(COLUMN * BLOCK, BLOCK).load(BY_COLUMN)[None, :]


@gluon.jit
def solve_chunk(
    query: gl.shared_memory_descriptor,
    key: gl.shared_memory_descriptor,
    vectors: gl.shared_memory_descriptor,
    first: gl.tensor,
    work: Workspace,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """`to_state`, `to_out`, and the gains of keys and queries. The gates are in `vectors` from `first`."""
    zeros = gl.zeros((CHUNK, CHUNK), gl.float32, mma_layout(CHUNK))
    if CONFIG.gram_norms:
        squares = warpgroup_mma(query, query.permute((1, 0)), zeros, use_acc=False, is_async=True)
    gram = warpgroup_mma(key, key.permute((1, 0)), zeros, use_acc=False, is_async=True)
    if CONFIG.gram_norms:
        query_scale = _inverse_norms(_split(warpgroup_mma_wait(1, [squares])))
    else:
        q = query.load(mma_layout(query.shape[1])).to(gl.float32)
        query_scale = inverse_norm(gl.convert_layout(gl.sum(q * q, 1), BY_ROW, assert_trivial=True))
    # Stored, or the assembler would put it off and keep what it needs in registers.
    work.query_scale.index(0).store(query_scale * query.shape[1] ** -0.5)
    scores = warpgroup_mma(query, key.permute((1, 0)), zeros, use_acc=False, is_async=True)
    gram = _split(warpgroup_mma_wait(1, [gram]))
    key_scale = _inverse_norms(gram)
    work.key_scale.index(0).store(key_scale)
    synchronize()

    # Beta scales the rows, so that the diagonal is 1. It and the decays are applied to the inverse's columns.
    row_gain = -key_scale * vectors.index(first + 1).load(BY_ROW)
    lower = ()
    for j in gl.static_range(BLOCKS):
        lower += (gram[j] * row_gain[:, None] * _across(work.key_scale.index(0), j),)
    for j in gl.static_range(BLOCKS - 1):
        work.blocks[j].index(0).store(lower[j].to(gl.float16))
    scores = _split(warpgroup_mma_wait(0, [scores]))
    if CONFIG.skip & 4:
        work.blocks[BLOCKS - 1].index(0).store(_on_diagonal(lower).to(gl.float16))
    else:
        work.blocks[BLOCKS - 1].index(0).store(_invert_blocks(_on_diagonal(lower)).to(gl.float16))
    synchronize()

    row, column = gl.arange(0, CHUNK, BY_ROW)[:, None], gl.arange(0, BLOCK, BY_COLUMN)[None, :]
    query_scale, reach = work.query_scale.index(0).load(BY_ROW), anew(row - (column & 6))
    # The inverse, and the scores times it, by the same substitution. Columns are listed from the one last found.
    since_start = vectors.index(first).load(BY_ROW)
    inverses, products, to_state, to_out = (), (), (), ()
    for j in gl.static_range(BLOCKS - 1, -1, -1):
        product = scores[j] * query_scale[:, None] * _across(work.key_scale.index(0), j)
        inverse, product = gl.zeros_like(product), gl.where(reach >= (column & ~6) + j * BLOCK, product, 0.0)
        for i in gl.static_range(BLOCKS - 1, j, -1):
            below = _block(work, i, j)
            inverse, product = mma_v2(inverses[i - j - 1], below, inverse), mma_v2(products[i - j - 1], below, product)
        inverse = gl.where(_is_diagonal() & (row // BLOCK == j), 1.0, inverse)
        diagonal = _block(work, j, BLOCKS - 1)
        inverse = mma_v2(_as_left(inverse), diagonal, gl.zeros_like(inverse))
        product = mma_v2(_as_left(product), diagonal, gl.zeros_like(product))
        inverses, products = (_as_left(inverse),) + inverses, (_as_left(product),) + products
        between = gl.exp2(gl.minimum(since_start[:, None] - _across(vectors.index(first), j), 0.0))
        to_state = ((inverse * key_scale[:, None] * _across(vectors.index(first + 2), j)).to(key.dtype),) + to_state
        to_out = ((product * between * _across(vectors.index(first + 1), j)).to(key.dtype),) + to_out
    decay = gl.exp2(since_start)
    return _joined(to_state), _joined(to_out), -decay * key_scale, decay * query_scale
