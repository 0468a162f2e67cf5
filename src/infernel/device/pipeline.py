"""Rings of shared memory, through which one of Hopper's warpgroups hands tiles to others. In Gluon.

A ring is `(tiles, full, empty)`, with one barrier of each kind for every stage. Both ends count the tiles that pass.
"""

from collections.abc import Sequence
from functools import partial

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from infernel.runtime.plan import TmaDescriptor
from infernel.runtime.view import Scratch

copy_async = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)
load_box = getattr(tma, "async_load", tma.async_copy_global_to_shared)
store_box = getattr(tma, "async_store", tma.async_copy_shared_to_global)
synchronize = getattr(gl, "barrier", None) or gl.thread_barrier


def boxes_of(buffer: Tensor | Scratch, shape: Sequence[int], row_stride: int, box: Sequence[int]) -> TmaDescriptor:
    """A matrix from which the copy engine moves boxes to or from `make_tiles`. Outside it, it reads zeros."""
    layout = gl.NVMMASharedLayout(128, 8 * buffer.dtype.itemsize, 2)
    describe = partial(TensorDescriptor, block_shape=[*map(int, box)], layout=layout)
    return TmaDescriptor(buffer, tuple(shape), (row_stride, 1), describe)


LINES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
"""A warpgroup's hold on a 16-bit tile, with eight threads to 128 bytes of a row."""
# Triton numbers its own barriers from 0, and needs one for each warpgroup and one more.
TURN_BARRIER = gl.constexpr(8)


@gluon.constexpr_function
def product_layout(columns: int, operand_bits: int = 16) -> gl.NVMMADistributedLayout:
    """Of a warpgroup's 64 rows of a product."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // operand_bits])


@gluon.jit
def make_tiles(DTYPE: gl.constexpr, SHAPE: gl.constexpr) -> gl.shared_memory_descriptor:
    """`[count, rows, columns]`, as the tensor cores read them."""
    return gl.allocate_shared_memory(DTYPE, SHAPE, gl.NVMMASharedLayout(128, DTYPE.primitive_bitwidth, 2))


@gluon.jit
def make_vectors(DTYPE: gl.constexpr, SHAPE: gl.constexpr) -> gl.shared_memory_descriptor:
    """`[count, length]`."""
    return gl.allocate_shared_memory(DTYPE, SHAPE, gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def make_ring(
    tiles: gl.shared_memory_descriptor, STAGES: gl.constexpr, WRITERS: gl.constexpr = 128, READERS: gl.constexpr = 2
) -> gl.tuple:
    """WRITERS counts threads if they `send_copies`, and warpgroups if they `send`. READERS counts warpgroups."""
    full = gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), WRITERS)
        mbarrier.init(empty.index(stage), READERS)
    return tiles, full, empty


@gluon.jit
def await_empty(ring: gl.tuple, count: gl.tensor) -> gl.tensor:
    """The stage for the `count`-th tile, once it is free."""
    STAGES: gl.constexpr = ring[1].shape[0]
    mbarrier.wait(ring[2].index(count % STAGES), count // STAGES & 1 ^ 1)
    return count % STAGES


@gluon.jit
def copy_rows(tile: gl.shared_memory_descriptor, rows: gl.tensor, used: gl.tensor = None) -> None:
    """Starts copying from a pointer to each row. Rows that are not `used` become zeros."""
    column = gl.arange(0, tile.shape[1], gl.SliceLayout(0, rows.type.layout.parent))
    copy_async(tile, rows[:, None] + column[None, :], None if used is None else used[:, None], cache_modifier=".cg")


@gluon.jit
def send_copies(ring: gl.tuple, stage: gl.tensor) -> None:
    """The stage becomes full when the copies started so far have landed."""
    async_copy.mbarrier_arrive(ring[1].index(stage), increment_count=False)


@gluon.jit
def expect_bytes(ring: gl.tuple, stage: gl.tensor, BYTES: gl.constexpr) -> gl.shared_memory_descriptor:
    """The barrier for `load_box`. It counts as one writer, who is done when that many bytes have landed."""
    mbarrier.expect(ring[1].index(stage), BYTES)
    return ring[1].index(stage)


@gluon.jit
def finish_copies() -> None:
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def send(ring: gl.tuple, stage: gl.tensor) -> None:
    mbarrier.arrive(ring[1].index(stage))


@gluon.jit
def await_full(ring: gl.tuple, count: gl.tensor) -> gl.tensor:
    """The stage of the `count`-th tile, once it is there."""
    STAGES: gl.constexpr = ring[1].shape[0]
    mbarrier.wait(ring[1].index(count % STAGES), count // STAGES & 1)
    return count % STAGES


@gluon.jit
def release(ring: gl.tuple, stage: gl.tensor) -> None:
    mbarrier.arrive(ring[2].index(stage))


@gluon.jit
def _meet(INSTRUCTION: gl.constexpr, HALF: gl.constexpr) -> None:
    barrier = gl.to_tensor(TURN_BARRIER + HALF)
    gl.inline_asm_elementwise(INSTRUCTION + " $1, 256;", "=r,r", [barrier], gl.int32, is_pure=False, pack=1)


@gluon.jit
def await_turn(HALF: gl.constexpr) -> None:
    """Two warpgroups, halves 0 and 1, take turns on the tensor cores. Half 1 begins by passing."""
    _meet("bar.sync", HALF)


@gluon.jit
def pass_turn(HALF: gl.constexpr) -> None:
    _meet("bar.arrive", 1 - HALF)
