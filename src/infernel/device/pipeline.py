"""Hopper's producer-consumer pipelines in shared memory, TMA and ping-pong scheduling, in Gluon."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from infernel.runtime.plan import TmaDescriptor, ceil_div
from infernel.runtime.ptx_edits import NARROW
from infernel.runtime.view import Scratch

copy_async = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)
tma_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)
tma_store = getattr(tma, "async_store", tma.async_copy_shared_to_global)
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
synchronize = getattr(gl, "barrier", None) or gl.thread_barrier


class Pipeline(NamedTuple):
    """It has an mbarrier of each kind for every stage. Both ends count the tiles that pass."""

    tiles: Any
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


def tma_descriptor(
    buffer: Tensor | Scratch, shape: Sequence[int], row_stride: int, box: Sequence[int]
) -> TmaDescriptor:
    """A matrix from which TMA moves boxes to or from `make_tiles`. Outside it, it reads zeros."""
    layout = _swizzled(int(box[1]), 8 * buffer.dtype.itemsize)
    describe = partial(TensorDescriptor, block_shape=[*map(int, box)], layout=layout)
    return TmaDescriptor(buffer, tuple(shape), (row_stride, 1), describe)


def register_limit(consumers: int, consumer_registers: int, producer_registers: int) -> dict[str, int]:
    """A launch's options. Without them Triton gives a warp-specialised kernel all of an SM's registers."""
    return {"maxnreg": 8 * ceil_div(consumers * consumer_registers + producer_registers, 8 * (consumers + 1))}


@gluon.constexpr_function
def lines(bits: int) -> gl.BlockedLayout:
    """A warpgroup's hold on a tile with elements of so many bits: eight threads to 128 bytes of a row."""
    return gl.BlockedLayout([1, 128 // bits], [4, 8], [4, 1], [1, 0])


LINES = gl.constexpr(lines(16))
"""That of a 16-bit tile."""
# Triton numbers its own barriers from 0, and needs one for each warpgroup and one more.
PING_PONG_BARRIER = gl.constexpr(8)


@gluon.constexpr_function
def mma_layout(columns: int, operand_bits: int = 16) -> gl.NVMMADistributedLayout:
    """Of a warpgroup's 64 rows of a WGMMA accumulator."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // operand_bits])


@gluon.constexpr_function
def _swizzled(columns: int, bits: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(128, columns * bits // 8), bits, 2)


@gluon.jit
def make_tiles(DTYPE: gl.constexpr, SHAPE: gl.constexpr) -> gl.shared_memory_descriptor:
    """`[count, rows, columns]`, as the tensor cores read them."""
    return gl.allocate_shared_memory(DTYPE, SHAPE, _swizzled(SHAPE[2], DTYPE.primitive_bitwidth))


@gluon.jit
def as_boxes(tile: gl.shared_memory_descriptor, ROWS: gl.constexpr) -> gl.shared_memory_descriptor:
    """A 16-bit tile as boxes of ROWS rows and up to 128 bytes: first down the tile, and then across."""
    COLUMNS: gl.constexpr = 64 if tile.shape[1] > 64 else tile.shape[1]
    COUNT: gl.constexpr = tile.shape[0] * tile.shape[1] // (ROWS * COLUMNS)
    return reinterpret(tile, tile.dtype, (COUNT, ROWS, COLUMNS), _swizzled(COLUMNS, 16))


@gluon.jit
def rows_of_tile(
    tile: gl.shared_memory_descriptor, FIRST: gl.constexpr, ROWS: gl.constexpr
) -> gl.shared_memory_descriptor:
    """As a target for TMA. FIRST is a multiple of ROWS."""
    SHAPE: gl.constexpr = (tile.shape[0] // ROWS, ROWS, tile.shape[1])
    LAYOUT: gl.constexpr = _swizzled(tile.shape[1], tile.dtype.primitive_bitwidth)
    return reinterpret(tile, tile.dtype, SHAPE, LAYOUT).index(FIRST // ROWS)


@gluon.jit
def emit(PTX: gl.constexpr) -> None:
    gl.inline_asm_elementwise(PTX, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.constexpr_function
def narrowing(width: int) -> str:
    """To `emit` in a kernel whose WGMMAs have the next power of two as their width: see `ptx_edits`."""
    return f"{NARROW}{width}"


@gluon.jit
def make_vectors(DTYPE: gl.constexpr, SHAPE: gl.constexpr) -> gl.shared_memory_descriptor:
    """`[count, length]`."""
    return gl.allocate_shared_memory(DTYPE, SHAPE, gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _allocate_barriers(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.int64, (COUNT, 1), mbarrier.MBarrierLayout())


@gluon.jit
def _make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = _allocate_barriers(COUNT)
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def make_pipeline(
    tiles: gl.shared_memory_descriptor, STAGES: gl.constexpr, PRODUCERS: gl.constexpr = 128, CONSUMERS: gl.constexpr = 2
) -> Pipeline:
    """Both count warpgroups, but PRODUCERS counts threads if they call `producer_commit_copies`.

    CONSUMERS must be 0 if they call `release_by_barrier`. Triton gives an unused mbarrier's memory to other buffers,
    and the hardware may write the mbarrier back over them, as when the GPU switches between processes.
    """
    full = _make_barriers(STAGES, PRODUCERS)
    return Pipeline(tiles, full, _make_barriers(STAGES, CONSUMERS) if CONSUMERS > 0 else full)


@gluon.jit
def make_pipeline_by_stage(
    tiles: gl.shared_memory_descriptor, STAGES: gl.constexpr, PRODUCERS: gl.constexpr
) -> Pipeline:
    """`make_pipeline` for two consumers, in another order. It is for a kernel whose loop that order aligns better."""
    pipeline = Pipeline(tiles, _allocate_barriers(STAGES), _allocate_barriers(STAGES))
    for stage in gl.static_range(STAGES):
        mbarrier.init(pipeline.full.index(stage), PRODUCERS)
        mbarrier.init(pipeline.empty.index(stage), 2)
    return pipeline


@gluon.jit
def producer_acquire(pipeline: Pipeline, count: gl.tensor) -> gl.tensor:
    """The stage for the `count`-th tile, once it is free."""
    STAGES: gl.constexpr = pipeline.full.shape[0]
    mbarrier.wait(pipeline.empty.index(count % STAGES), count // STAGES & 1 ^ 1)
    return count % STAGES


@gluon.jit
def copy_rows(tile: gl.shared_memory_descriptor, rows: gl.tensor, used: gl.tensor = None) -> None:
    """Starts copying from a pointer to each row. Rows that are not `used` become zeros."""
    column = gl.arange(0, tile.shape[1], gl.SliceLayout(0, rows.type.layout.parent))
    copy_async(tile, rows[:, None] + column[None, :], None if used is None else used[:, None], cache_modifier=".cg")


@gluon.jit
def producer_commit_copies(pipeline: Pipeline, stage: gl.tensor) -> None:
    """The stage becomes full when the copies started so far have landed."""
    async_copy.mbarrier_arrive(pipeline.full.index(stage), increment_count=False)


@gluon.jit
def expect_bytes(pipeline: Pipeline, stage: gl.tensor, BYTES: gl.constexpr) -> gl.shared_memory_descriptor:
    """The barrier for `tma_load`. It counts as one producer, which is done when that many bytes have landed."""
    mbarrier.expect(pipeline.full.index(stage), BYTES)
    return pipeline.full.index(stage)


@gluon.jit
def finish_copies() -> None:
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def producer_commit(pipeline: Pipeline, stage: gl.tensor) -> None:
    mbarrier.arrive(pipeline.full.index(stage))


@gluon.jit
def consumer_wait(pipeline: Pipeline, count: gl.tensor) -> gl.tensor:
    """The stage of the `count`-th tile, once it is there."""
    STAGES: gl.constexpr = pipeline.full.shape[0]
    mbarrier.wait(pipeline.full.index(count % STAGES), count // STAGES & 1)
    return count % STAGES


@gluon.jit
def consumer_release(pipeline: Pipeline, stage: gl.tensor) -> None:
    mbarrier.arrive(pipeline.empty.index(stage))


@gluon.jit
def _meet(INSTRUCTION: gl.constexpr, barrier: gl.tensor, THREADS: gl.constexpr) -> None:
    operands = [gl.to_tensor(barrier), gl.to_tensor(THREADS)]
    gl.inline_asm_elementwise(INSTRUCTION + " $1, $2;", "=r,r,n", operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def release_by_barrier(stage: gl.tensor, BARRIERS: gl.constexpr, THREADS: gl.constexpr) -> None:
    """`consumer_release` on a named barrier for each stage, from BARRIERS on, for THREADS with the producer's.

    Each warp arrives by itself. Before an mbarrier's one arrival, Triton makes the warpgroup wait for its slowest warp.
    """
    _meet("bar.arrive", BARRIERS + stage, THREADS)


@gluon.jit
def acquire_by_barrier(
    pipeline: Pipeline, count: gl.tensor, BARRIERS: gl.constexpr, THREADS: gl.constexpr
) -> gl.tensor:
    STAGES: gl.constexpr = pipeline.full.shape[0]
    if count >= STAGES:
        _meet("bar.sync", BARRIERS + count % STAGES, THREADS)
    return count % STAGES


@gluon.jit
def drain_by_barrier(pipeline: Pipeline, count: gl.tensor, BARRIERS: gl.constexpr, THREADS: gl.constexpr) -> None:
    """After `count` tiles, so that no barrier is left half way."""
    STAGES: gl.constexpr = pipeline.full.shape[0]
    for more in gl.static_range(STAGES):
        acquire_by_barrier(pipeline, count + more, BARRIERS, THREADS)


@gluon.jit
def ping_pong_wait(CONSUMER: gl.constexpr) -> None:
    """FlashAttention 3's ping-pong: warpgroups take turns on the tensor cores. The last one signals first."""
    _meet("bar.sync", PING_PONG_BARRIER + CONSUMER, 256)


@gluon.jit
def ping_pong_signal(CONSUMER: gl.constexpr, CONSUMERS: gl.constexpr = 2) -> None:
    _meet("bar.arrive", PING_PONG_BARRIER + (CONSUMER + 1) % CONSUMERS, 256)
