"""A warpgroup's step of the delta rule's scan on Hopper, in Gluon, and how a chunk's tiles reach it."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from infernel.device.pipeline import LINES, copy_rows, mma_layout, synchronize
from infernel.device.strided import Heads, matrix_pointers
from infernel.recurrent.delta_sm90_solve_device import CHUNK

STRIP = gl.constexpr(64)
"""The rows of a state that one warpgroup holds."""
GAINS = gl.constexpr(4)
"""A chunk's vectors: the keys' gain, the queries', the decay, and one that makes them a power of two."""


class Stages(NamedTuple):
    query: gl.shared_memory_descriptor
    key: gl.shared_memory_descriptor
    value: gl.shared_memory_descriptor
    """A tile for each consumer, through which its outputs also leave."""
    matrices: gl.shared_memory_descriptor
    gains: gl.shared_memory_descriptor
    gates: gl.shared_memory_descriptor


@gluon.jit
def chunk_rows(x: Heads, first: gl.tensor, count: gl.tensor, head: gl.tensor) -> gl.tuple:
    """A pointer to each of a chunk's rows, and whether it is one of the `count` tokens from `first`."""
    row = gl.arange(0, CHUNK, gl.SliceLayout(1, LINES))
    return matrix_pointers(x, first, head) + row.to(gl.int64) * (x.token_stride * x.unit), row < count


@gluon.jit
def copy_chunk(
    tile: gl.shared_memory_descriptor, x: Heads, first: gl.tensor, count: gl.tensor, head: gl.tensor, column: gl.tensor
) -> None:
    """Not by TMA, which would bring the next sequence's rows: they may hold NaN, which survives a 0."""
    rows, is_token = chunk_rows(x, first, count, head)
    copy_rows(tile, rows + column, is_token)


@gluon.jit
def _as_left(x: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x.to(gl.bfloat16), gl.DotOperandLayout(0, mma_layout(COLUMNS), 2), assert_trivial=True)


@gluon.jit
def _start_product(left: gl.tensor, right: gl.shared_memory_descriptor) -> gl.tensor:
    """`left @ right.T`."""
    zeros = gl.zeros((STRIP, CHUNK), gl.float32, mma_layout(CHUNK))
    return warpgroup_mma(left, right.permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def scan_chunk(
    state: gl.tensor,
    tiles: Stages,
    stage: gl.tensor,
    value: gl.shared_memory_descriptor,
    rows: gl.tensor,
    is_token: gl.tensor,
    OVERLAPS: gl.constexpr,
) -> gl.tensor:
    """Takes a strip of the state through a chunk, and writes the outputs to `rows`.

    Every product is the transpose of the formula's, so that its left operand is an earlier result, still in registers.
    With OVERLAPS the queries' product runs while the errors are formed, which takes 32 more registers.
    """
    BY_TOKEN: gl.constexpr = gl.SliceLayout(0, mma_layout(CHUNK))
    query, key, gains = tiles.query.index(stage), tiles.key.index(stage), tiles.gains
    rounded = _as_left(state, CHUNK)
    recalled = _start_product(rounded, key)
    if OVERLAPS:
        result = _start_product(rounded, query)
    values = value.permute((1, 0)).load(mma_layout(CHUNK))
    key_gain = gains.index(GAINS * stage).load(BY_TOKEN)
    recalled = warpgroup_mma_wait(1 if OVERLAPS else 0, [recalled])
    errors = _as_left(recalled * key_gain[None, :] + values.to(gl.float32), CHUNK)
    if not OVERLAPS:
        result = _start_product(rounded, query)
    result = warpgroup_mma_wait(0, [result, rounded])[0]
    added = _start_product(errors, tiles.matrices.index(2 * stage))
    result *= gains.index(GAINS * stage + 1).load(BY_TOKEN)[None, :]
    result = warpgroup_mma(errors, tiles.matrices.index(2 * stage + 1).permute((1, 0)), result, is_async=True)
    state *= gains.index(GAINS * stage + 2).load(gl.SliceLayout(1, state.type.layout))[:, None]
    added = _as_left(warpgroup_mma_wait(1, [added]), state.shape[1])
    pending = warpgroup_mma(added, key, state, is_async=True)
    result = warpgroup_mma_wait(1, [result, errors])[0]
    value.permute((1, 0)).store(result.to(value.dtype))
    synchronize()
    column = gl.arange(0, STRIP, gl.SliceLayout(0, LINES))
    gl.store(rows[:, None] + column[None, :], value.load(LINES), is_token[:, None])
    return warpgroup_mma_wait(0, [pending, added])[0]
