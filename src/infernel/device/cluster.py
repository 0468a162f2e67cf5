"""Hopper's clusters of two programs, in Gluon: TMA multicast, and sums through distributed shared memory (DSMEM).

A kernel that uses them has its PTX edited: see `runtime.ptx_edits`. A cluster's barrier counts every warp, so the
producer's warpgroup is filled up with partitions that only come to it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from infernel.device.pipeline import PING_PONG_BARRIER, Pipeline, emit, producer_acquire, tma_load
from infernel.runtime.ptx_edits import ADDRESS, MIRROR, MULTICAST, PAIRS

_RELAXED = f"barrier.cluster.arrive.relaxed; barrier.cluster.wait; {PAIRS}\n"
_JOIN = gl.constexpr(f"fence.mbarrier_init.release.cluster; {_RELAXED}{MIRROR}")
_MEET = gl.constexpr(_RELAXED)
# Fences for shared memory alone. A plain release would wait for the whole GPU's memory system.
_PUBLISH = gl.constexpr(
    f"fence.release.sync_restrict::shared::cta.cluster; {_RELAXED}fence.acquire.sync_restrict::shared::cluster.cluster;"
)
_MULTICAST = gl.constexpr(MULTICAST)
_ADDRESS = gl.constexpr(f"mov.u32 $0, 0; {ADDRESS}")


@gluon.jit
def rank() -> gl.tensor:
    return gl.program_id(0) & 1


@gluon.jit
def join_pipelines(MULTICASTS: gl.constexpr) -> None:
    """Waits until both programs have made their pipelines, whose CONSUMERS count those of both. Every warp calls it."""
    if MULTICASTS:
        emit(_JOIN)


@gluon.jit
def load_box(
    descriptor: tma.tensor_descriptor,
    row: gl.tensor,
    column: gl.tensor,
    landed: gl.shared_memory_descriptor,
    target: gl.shared_memory_descriptor,
    count: gl.tensor,
    IS_SHARED: gl.constexpr,
) -> None:
    """For the `count`-th tile. The programs take turns to multicast what they share, and both expect its bytes."""
    if IS_SHARED:
        emit(_MULTICAST)
        tma_load(descriptor, [row, column], landed, target, pred=count & 1 == rank())
    else:
        tma_load(descriptor, [row, column], landed, target)


@gluon.jit
def leave_pipelines(pipeline: Pipeline, count: gl.tensor, MULTICASTS: gl.constexpr) -> None:
    """After `count` tiles. The producer keeps its program alive until the other one's last release has reached it."""
    STAGES: gl.constexpr = pipeline.full.shape[0]
    if MULTICASTS:
        for more in gl.static_range(STAGES):
            producer_acquire(pipeline, count + more)


@gluon.jit
def address_of(
    tile: gl.shared_memory_descriptor, descriptor: tma.tensor_descriptor, barrier: gl.shared_memory_descriptor
) -> gl.tensor:
    """In shared memory. The other two must suit a TMA load into the tile, which does not take place."""
    tma_load(descriptor, [0, 0], barrier, tile)
    return gl.inline_asm_elementwise(_ADDRESS, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _slots(address: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """A thread's four values of every eight columns go together, in 16 bytes beside those of the next thread."""
    row = gl.arange(0, acc.shape[0], gl.SliceLayout(1, acc.type.layout))
    column = gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))
    return (address + (row >> 4) * 512 + (row & 7) * 64)[:, None] + ((column >> 3) * 2048 + (column & 6) * 8)[None, :]


@gluon.jit
def leave_pair() -> None:
    """Once the results of `exchange` are used. It keeps this program's memory alive for the other one."""
    emit(_MEET)


@gluon.jit
def stand_by() -> None:
    """For the warps that take no part in `exchange`."""
    emit(_MEET)
    leave_pair()


@gluon.constexpr_function
def _gathering(warpgroups: int) -> str:
    """On the named barrier after those of the ping-pong."""
    return f"bar.sync {PING_PONG_BARRIER.value + warpgroups}, {128 * warpgroups};"


@gluon.jit
def exchange(accs: gl.tuple, address: gl.tensor, WARPGROUPS: gl.constexpr) -> gl.tuple:
    """Swaps a warpgroup's accumulators for those of the other program's, through shared memory at that address."""
    other = gl.inline_asm_elementwise(
        "mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r", [address, rank() ^ 1], gl.int32, is_pure=True, pack=1
    )
    # Until then another warp's mainloop may still use that memory.
    emit(_gathering(WARPGROUPS))
    for part in gl.static_range(len(accs)):
        gl.inline_asm_elementwise(
            "st.shared.v4.b32 [$4], {$8, $9, $10, $11};",
            "=r,=r,=r,=r,r,r,r,r,r,r,r,r",
            [_slots(address + part * 4 * accs[0].numel, accs[part]), accs[part].to(gl.int32, bitcast=True)],
            gl.int32,
            is_pure=False,
            pack=4,
        )
    emit(_PUBLISH)
    received: gl.tuple = ()
    for part in gl.static_range(len(accs)):
        bits = gl.inline_asm_elementwise(
            "ld.shared::cluster.v4.b32 {$0, $1, $2, $3}, [$4];",
            "=r,=r,=r,=r,r,r,r,r",
            [_slots(other + part * 4 * accs[0].numel, accs[part])],
            gl.int32,
            is_pure=False,
            pack=4,
        )
        received += (bits.to(accs[part].dtype, bitcast=True),)
    return received
