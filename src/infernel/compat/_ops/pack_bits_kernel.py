"""The bit packing kernel."""

import torch
import triton
import triton.language as tl

from infernel.compat._ops.pack_bits import PackBits
from infernel.device.pdl import await_inputs
from infernel.device.strided import Vector, load_at, vector_of
from infernel.runtime.plan import Launch, Plan, Reinterpreted, ceil_div, clamp
from infernel.runtime.target import Target

BYTES = 256
MAX_PROGRAMS_PER_SEGMENT = 1024


@triton.jit(do_not_specialize=["flag_count", "byte_count"])
def pack_bits_kernel(
    flags: Vector,
    starts: Vector,
    out_starts: Vector,
    out: Vector,
    flag_count: tl.int64,
    byte_count: tl.int64,
    BYTES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The programs of one segment take turns at BYTES bytes. Segments are unaligned, so one-byte loads limit it."""
    await_inputs(PDL)
    segment = tl.program_id(0).to(tl.int64)
    start = tl.maximum(tl.load(starts.pointer + segment * starts.stride).to(tl.int64), 0)
    end = tl.minimum(tl.load(starts.pointer + (segment + 1) * starts.stride).to(tl.int64), flag_count)
    out_start = tl.load(out_starts.pointer + segment * out_starts.stride).to(tl.int64)
    for first in range(tl.program_id(1).to(tl.int64) * BYTES, (end - start + 7) // 8, tl.num_programs(1) * BYTES):
        byte = first + tl.arange(0, BYTES).to(tl.int64)
        source, place = start + 8 * byte, out_start + byte
        packed = tl.zeros((BYTES,), tl.int32)
        for bit in tl.static_range(8):
            packed |= (load_at(flags, source + bit, source < end - bit) != 0).to(tl.int32) << bit
        tl.store(out.pointer + place * out.stride, packed, (source < end) & (place >= 0) & (place < byte_count))


def plan(call: PackBits, target: Target) -> Plan:
    segments = call.out_starts.shape[0]
    if not segments:
        return []
    arguments = {
        "flags": Vector(Reinterpreted(call.flags, torch.uint8), tl.constexpr(call.flags.stride(0))),
        **{name: vector_of(getattr(call, name)) for name in ("starts", "out_starts", "out")},
        "flag_count": call.flags.shape[0],
        "byte_count": call.out.shape[0],
        "BYTES": BYTES,
    }
    programs = clamp(ceil_div(call.flags.shape[0], 8 * BYTES * segments), 1, MAX_PROGRAMS_PER_SEGMENT)
    return [Launch(pack_bits_kernel, (segments, programs), arguments)]
