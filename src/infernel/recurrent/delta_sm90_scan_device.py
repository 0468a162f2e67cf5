"""The delta rule's scan on Hopper, in Gluon. Each consumer warpgroup keeps 64 rows of a state in registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from infernel.device.axes import Axes, rows_at
from infernel.device.pipeline import Pipeline, consumer_wait, synchronize
from infernel.device.strided import Heads
from infernel.recurrent.delta_sm90_device import CHUNK, Chunks, Stages, chunk_rows, lines_for, opaque
from infernel.recurrent.sequences_device import entry


@gluon.constexpr_function
def _accumulator(rows: int, columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [rows // 16, 1], [16, columns, 16])


@gluon.jit
def state_pointers(states: Axes, chunks: Chunks, tiles: Stages) -> gl.tensor:
    """To the strip that the grid's second axis names."""
    ROWS: gl.constexpr = tiles.value.shape[2]
    LAYOUT: gl.constexpr = _accumulator(ROWS, tiles.key.shape[2])
    row = opaque(gl.program_id(1) * ROWS) + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return rows_at(states, (chunks.slot, chunks.head, row), gl.arange(0, tiles.key.shape[2], gl.SliceLayout(0, LAYOUT)))


@gluon.jit
def load_state(states: Axes, has_state: Axes, chunks: Chunks, tiles: Stages) -> gl.tensor:
    return gl.load(state_pointers(states, chunks, tiles), entry(has_state, chunks.sequence, 1) != 0, 0.0).to(gl.float32)


@gluon.jit
def _as_left(x: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, _accumulator(x.shape[0], COLUMNS), 2)
    return gl.convert_layout(x.to(gl.bfloat16), LAYOUT, assert_trivial=True)


@gluon.jit
def _start_product(left: gl.tensor, right: gl.shared_memory_descriptor) -> gl.tensor:
    """`left @ right.T`."""
    zeros = gl.zeros((left.shape[0], CHUNK), gl.float32, _accumulator(left.shape[0], CHUNK))
    return warpgroup_mma(left, right.permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def _by_token(product: gl.tensor, gains: gl.shared_memory_descriptor, stage: gl.tensor) -> gl.tensor:
    return product * gains.index(stage).load(gl.SliceLayout(0, product.type.layout))[None, :]


@gluon.jit
def _decayed(state: gl.tensor, tiles: Stages, stage: gl.tensor) -> gl.tensor:
    return state * tiles.gains[2].index(stage).slice(0, 1).load(gl.SliceLayout(1, state.type.layout))[:, None]


@gluon.jit
def _start_outputs(queried: gl.tensor, errors: gl.tensor, tiles: Stages, stage: gl.tensor) -> gl.tensor:
    to_out = tiles.to_out.index(stage).permute((1, 0))
    return warpgroup_mma(errors, to_out, _by_token(queried, tiles.gains[1], stage), is_async=True)


@gluon.jit
def _store(result: gl.tensor, tile: gl.shared_memory_descriptor, out: Heads, chunks: Chunks, turn: gl.tensor) -> None:
    """Through `tile`, which transposes it."""
    ROWS: gl.constexpr = result.shape[0]
    LINES: gl.constexpr = lines_for(ROWS // 16)
    tile.permute((1, 0)).store(result.to(gl.bfloat16))
    synchronize()
    rows, is_token = chunk_rows(out, chunks.first + turn * CHUNK, chunks.end, chunks.head)
    column = gl.program_id(1) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(0, LINES))
    gl.store(rows[:, None] + column[None, :], tile.load(LINES), is_token[:, None])


@gluon.jit
def scan_chunk(state: gl.tensor, solved: Pipeline, out: Heads, chunks: Chunks, turn: gl.tensor) -> gl.tensor:
    """Takes the state through a chunk and writes the outputs. All warps are then done with the stage.

    Every product is the transpose of the formula's, so that its left operand is an earlier result, still in registers.
    A lone warpgroup overlaps its products. Two overlap each other's, and lack the registers for more.
    """
    IS_ALONE: gl.constexpr = state.shape[0] == 64
    tiles, stage = solved.tiles, consumer_wait(solved, opaque(turn))
    query, key, value = tiles.query.index(stage), tiles.key.index(stage), tiles.value.index(stage)
    rounded = _as_left(state, CHUNK)
    recalled = _start_product(rounded, key)
    if IS_ALONE:
        queried = _start_product(rounded, query)
    values = value.permute((1, 0)).load(_accumulator(state.shape[0], CHUNK))
    recalled = warpgroup_mma_wait(1 if IS_ALONE else 0, [recalled])
    errors = _as_left(_by_token(recalled, tiles.gains[0], stage) + values.to(gl.float32), CHUNK)
    if IS_ALONE:
        queried = warpgroup_mma_wait(0, [queried, rounded])[0]
        added = _start_product(errors, tiles.to_state.index(stage))
        result = _start_outputs(queried, errors, tiles, stage)
        # Any earlier, the assembler would wait for the products before it.
        state = _decayed(state, tiles, stage)
        added = _as_left(warpgroup_mma_wait(1, [added]), state.shape[1])
        pending = warpgroup_mma(added, key, state, is_async=True)
        _store(warpgroup_mma_wait(1, [result, errors])[0], value, out, chunks, turn)
        state = warpgroup_mma_wait(0, [pending, added])[0]
    else:
        added = _start_product(errors, tiles.to_state.index(stage))
        state = _decayed(state, tiles, stage)
        added = _as_left(warpgroup_mma_wait(0, [added]), state.shape[1])
        state = warpgroup_mma_wait(0, [warpgroup_mma(added, key, state, is_async=True), added])[0]
        queried = warpgroup_mma_wait(0, [_start_product(rounded, query), rounded])[0]
        result = _start_outputs(queried, errors, tiles, stage)
        _store(warpgroup_mma_wait(0, [result, errors])[0], value, out, chunks, turn)
    synchronize()
    return state
