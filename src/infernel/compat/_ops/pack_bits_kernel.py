"""The bit packing kernel."""

import torch
import triton
import triton.language as tl

from infernel.compat._ops.pack_bits import PackBits
from infernel.compat._ops.tuning import PACK_BITS, PackBitsConfig
from infernel.device.pdl import await_inputs
from infernel.device.strided import Vector, load_at, vector_of
from infernel.runtime.plan import Launch, Plan, Reinterpreted, ceil_div, clamp
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


@triton.jit(do_not_specialize=["flag_count", "byte_count"])
def pack_bits_kernel(
    flags: Vector,
    starts: Vector,
    out_starts: Vector,
    out: Vector,
    flag_count: tl.int64,
    byte_count: tl.int64,
    BLOCK_BYTES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program packs blocks of one segment, in a grid-stride loop.

    Segments are unaligned, so one-byte loads limit it.
    """
    await_inputs(PDL)
    segment = tl.program_id(0).to(tl.int64)
    start = tl.maximum(tl.load(starts.pointer + segment * starts.stride).to(tl.int64), 0)
    end = tl.minimum(tl.load(starts.pointer + (segment + 1) * starts.stride).to(tl.int64), flag_count)
    out_start = tl.load(out_starts.pointer + segment * out_starts.stride).to(tl.int64)
    for first in range(
        tl.program_id(1).to(tl.int64) * BLOCK_BYTES, (end - start + 7) // 8, tl.num_programs(1) * BLOCK_BYTES
    ):
        byte = first + tl.arange(0, BLOCK_BYTES).to(tl.int64)
        source, place = start + 8 * byte, out_start + byte
        packed = tl.zeros((BLOCK_BYTES,), tl.int32)
        for bit in tl.static_range(8):
            packed |= (load_at(flags, source + bit, source < end - bit) != 0).to(tl.int32) << bit
        tl.store(out.pointer + place * out.stride, packed, (source < end) & (place >= 0) & (place < byte_count))


def _plan(call: PackBits, target: Target, config: PackBitsConfig) -> Plan:
    segments = call.out_starts.shape[0]
    arguments = {
        "flags": Vector(Reinterpreted(call.flags, torch.uint8), tl.constexpr(call.flags.stride(0))),
        **{name: vector_of(getattr(call, name)) for name in ("starts", "out_starts", "out")},
        "flag_count": call.flags.shape[0],
        "byte_count": call.out.shape[0],
        "BLOCK_BYTES": config.block_bytes,
    }
    programs = clamp(
        ceil_div(call.flags.shape[0], 8 * config.block_bytes * segments), 1, config.max_programs_per_segment
    )
    return [Launch(pack_bits_kernel, (segments, programs), arguments)]


PORTABLE = Variant(name="portable", configure=PACK_BITS, plan=_plan)
