"""The fp8 conversion kernel."""

import triton
import triton.language as tl

from infernel.device.fp8 import encode_fp8, fp8_as_bytes, fp8_format, from_fp8
from infernel.device.pdl import await_inputs
from infernel.device.scalars import Scalar, read_scalar, scalar_argument
from infernel.device.strided import walk_arguments, walk_pointers
from infernel.quant.fp8 import ConvertFp8
from infernel.quant.tuning import CONVERT_FP8, ConvertConfig
from infernel.runtime.checks import FP8
from infernel.runtime.plan import Launch, Plan, ceil_div
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


@triton.jit(do_not_specialize=["count"])
def convert_fp8_kernel(
    x: tl.tensor,
    out: tl.tensor,
    scale: Scalar,
    count: tl.int64,
    WALK: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program converts TILE elements. Memory bandwidth limits it."""
    await_inputs(PDL)
    start = tl.program_id(0).to(tl.int64) * TILE
    index = start + tl.arange(0, TILE)
    source = walk_pointers(x, index, WALK.sizes, WALK.source_strides)
    target = walk_pointers(out, index, WALK.sizes, WALK.target_strides)
    factor = read_scalar(scale.pointer, scale.number)
    # Only unmasked accesses are vectorised, since the count's alignment is not compiled in.
    if start + TILE <= count:
        tl.store(target, _convert(tl.load(source), factor, FORMAT))
    else:
        tl.store(target, _convert(tl.load(source, index < count), factor, FORMAT), index < count)


@triton.jit
def _convert(x: tl.tensor, scale: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if x.dtype == tl.uint8:
        return from_fp8(x, FORMAT).to(tl.float32) * scale
    else:
        return encode_fp8(x, scale, FORMAT)


def _plan(call: ConvertFp8, target: Target, config: ConvertConfig) -> Plan:
    x, out = call.x, call.out
    source, destination, walk = walk_arguments((x, out), (fp8_as_bytes(x), fp8_as_bytes(out)))
    arguments = {
        "x": source,
        "out": destination,
        "scale": scalar_argument(call.scale),
        "count": x.numel(),
        "WALK": walk,
        "FORMAT": fp8_format(x.dtype if x.dtype in FP8 else out.dtype, target),
        "TILE": config.tile_elements,
    }
    return [Launch(convert_fp8_kernel, (ceil_div(x.numel(), config.tile_elements),), arguments, config.num_warps)]


PORTABLE = Variant(name="portable", configure=CONVERT_FP8, plan=_plan)
