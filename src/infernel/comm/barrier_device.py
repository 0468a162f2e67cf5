"""The barrier at which a program meets the same-numbered program of every other rank.

A call has two barriers, each with its own slots, since a peer can be one barrier ahead. A signal holds the
program's count of calls, which lives on the device so that graphs replay, and the message's length, so that ranks
which disagree on it never meet. A negative value in a slot says that some rank has given up.
"""

import triton
import triton.language as tl

from infernel.comm import reduce

MAX_RANKS = tl.constexpr(reduce.MAX_RANKS)
SLOT_COUNT = tl.constexpr(reduce.SLOT_COUNT)

# Thread r signals rank r and waits for it. Only loads and stores cross GPUs, since PCIe has no peer atomics.
# The threads' clocks differ, so the last instruction makes them agree on the outcome.
_BARRIER_PTX = tl.constexpr("""{
    .reg .pred idle, publishes, waits, missed;
    .reg .b32 lane;
    .reg .b64 step, there, here, seen, start, now;
    mov.u32 lane, %tid.x;
    setp.ge.s32 idle, lane, $7;
    setp.ne.s32 publishes, $8, 0;
    mov.b64 seen, $5;
    @idle bra MET;
    mul.wide.u32 step, lane, 8;
    add.s64 there, $1, step;
    ld.global.nc.b64 there, [there];
    add.s64 there, there, $2;
    add.s64 here, $3, $4;
    add.s64 here, here, step;
    @publishes st.release.sys.global.b64 [there], $5;
    @!publishes st.relaxed.sys.global.b64 [there], $5;
    mov.u64 start, %globaltimer;
POLL:
    ld.acquire.sys.global.b64 seen, [here];
    setp.ne.s64 waits, seen, $5;
    @!waits bra MET;
    mov.u64 now, %globaltimer;
    sub.s64 now, now, start;
    setp.lt.s64 waits, now, $6;
    setp.ge.and.s64 waits, seen, 0, waits;
    @waits bra POLL;
MET:
    setp.ne.s64 missed, seen, $5;
    barrier.red.or.pred missed, 0, missed;
    selp.b32 $0, 0, 1, missed;
}""")


@triton.jit
def _words(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.int64))


@triton.jit
def calls_pointer(workspace: tl.tensor) -> tl.tensor:
    """Where this program counts its calls."""
    return _words(workspace) + SLOT_COUNT + tl.program_id(0)


@triton.jit
def signal_of(calls: tl.tensor, length: tl.tensor) -> tl.tensor:
    return ((length & 0x7FFFFFFF) << 32) | (calls.to(tl.uint32).to(tl.int64))


@triton.jit
def peer_barrier(
    workspaces: tl.tensor,
    own: tl.tensor,
    rank: tl.tensor,
    signal: tl.tensor,
    timeout_ticks: tl.tensor,
    publishes: tl.tensor,
    BARRIER: tl.constexpr,
    RANKS: tl.constexpr,
    HAS_PTX: tl.constexpr,
) -> tl.tensor:
    """Whether all ranks came within `timeout_ticks`: nanoseconds on NVIDIA GPUs, and polls elsewhere.

    `publishes` makes what this program has written visible to the peers first, which costs a fence.
    """
    slots = (tl.program_id(0).to(tl.int64) * 2 + BARRIER) * MAX_RANKS
    tl.debug_barrier()
    if HAS_PTX:
        ranks = tl.full((), RANKS, tl.int32)
        operands = workspaces, (slots + rank) * 8, own, slots * 8, signal, timeout_ticks, ranks, publishes
        met = (
            tl.inline_asm_elementwise(_BARRIER_PTX, "=r,l,l,l,l,l,l,r,r", operands, tl.int32, is_pure=False, pack=1)
            != 0
        )
    else:
        for peer in range(RANKS):
            tl.atomic_xchg(_words(tl.load(workspaces + peer)) + slots + rank, signal, sem="release", scope="sys")
        # One thread performs a scalar atomic and hands all the result, so the whole program leaves together.
        arrived = tl.zeros((), tl.int32)
        while (arrived < RANKS) & (timeout_ticks > 0):
            seen = tl.atomic_add(_words(own) + slots + arrived, 0, sem="acquire", scope="sys")
            arrived += (seen == signal).to(tl.int32)
            timeout_ticks = tl.where(seen < 0, 0, timeout_ticks - (seen != signal).to(tl.int64))
        met = arrived == RANKS
    tl.debug_barrier()
    return met


@triton.jit
def give_up(workspaces: tl.tensor, reason: tl.tensor, RANKS: tl.constexpr) -> None:
    """Tells the host, and spoils every slot of every rank.

    So calls already queued do not each wait again, and a late peer cannot trust a signal whose data is gone.
    """
    for peer in range(RANKS):
        tl.store(_words(tl.load(workspaces + peer)) + tl.arange(0, SLOT_COUNT), -1)
    tl.store(tl.load(workspaces + MAX_RANKS).to(tl.pointer_type(tl.int32)), reason)
