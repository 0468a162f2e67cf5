"""The kernel that quantizes with one scale."""

import triton
import triton.language as tl

from infernel.device.absmax import divide, reciprocal
from infernel.device.fp8 import fp8_as_bytes, fp8_format, to_fp8
from infernel.device.pdl import await_inputs
from infernel.device.strided import walk_arguments, walk_pointers
from infernel.quant.per_tensor import QuantizePerTensor
from infernel.quant.tuning import PER_TENSOR, PerTensorConfig
from infernel.runtime.plan import Launch, Plan, ceil_div
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


@triton.jit
def _visit(source: tl.tensor, target: tl.tensor, scale: tl.tensor, mask: tl.tensor, FORMAT: tl.constexpr) -> None:
    values = (tl.load(source) if mask is None else tl.load(source, mask, 0.0)).to(tl.float32)
    if target is None:
        tl.atomic_max(scale, divide(tl.max(tl.abs(values)), FORMAT.largest), sem="relaxed")
    else:
        tl.store(target, to_fp8(values * reciprocal(tl.load(scale)), FORMAT), mask)


@triton.jit(do_not_specialize=["count"])
def per_tensor_kernel(
    x: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    count: tl.int64,
    WALK: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program quantizes TILE elements or, without `out`, raises the scale to fit them. Bandwidth limits it."""
    await_inputs(PDL)
    # The amax pass runs backwards, so that what the second pass reads first is still in the L2 cache.
    tile = tl.num_programs(0) - 1 - tl.program_id(0) if out is None else tl.program_id(0)
    start = tile.to(tl.int64) * TILE
    index = start + tl.arange(0, TILE)
    source = walk_pointers(x, index, WALK.sizes, WALK.source_strides)
    target = None if out is None else walk_pointers(out, index, WALK.sizes, WALK.target_strides)
    # A mask would stop the accesses from being vectorised.
    if start + TILE <= count:
        _visit(source, target, scale, None, FORMAT)
    else:
        _visit(source, target, scale, index < count, FORMAT)


def _plan(call: QuantizePerTensor, target: Target, config: PerTensorConfig) -> Plan:
    x, out = call.x, call.out
    source, destination, walk = walk_arguments((x, out), (x, fp8_as_bytes(out)))
    shared = {
        "x": source,
        "scale": call.scale,
        "count": x.numel(),
        "WALK": walk,
        "FORMAT": fp8_format(out.dtype, target),
    }

    def launch(result: object, tile: int, warps: int) -> Launch:
        return Launch(per_tensor_kernel, (ceil_div(x.numel(), tile),), shared | {"out": result, "TILE": tile}, warps)

    convert = launch(destination, config.tile_elements, config.num_warps)
    return [launch(None, config.amax_tile_elements, config.amax_warps), convert] if call.update_scale else [convert]


PORTABLE = Variant(name="portable", configure=PER_TENSOR, plan=_plan)
