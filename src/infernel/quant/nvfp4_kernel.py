"""The NVFP4 quantization kernel."""

import triton
import triton.language as tl

from infernel.device.fp8 import fp8_as_bytes, fp8_format
from infernel.device.nvfp4 import encode_nvfp4, scale_word_offsets
from infernel.device.pdl import await_inputs
from infernel.device.scalars import Scalar, read_scalar, scalar_argument
from infernel.device.strided import Rows, row_pointers, rows_of
from infernel.quant.nvfp4 import BLOCK, QuantizeNvfp4
from infernel.quant.tuning import QUANTIZE_NVFP4, QuantizeNvfp4Config
from infernel.runtime.plan import Launch, Plan, ceil_div
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


@triton.jit(do_not_specialize=["row_count"])
def quantize_nvfp4_kernel(
    x: Rows,
    global_scale: Scalar,
    out: Rows,
    scales: tl.tensor,
    row_count: tl.int32,
    WIDTH: tl.constexpr,
    FP8: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program quantizes a ROWS x COLUMNS tile, which may lie in the scales' padding. Bandwidth limits it."""
    await_inputs(PDL)
    TILES_PER_ROW: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = tl.program_id(0) // TILES_PER_ROW * ROWS + tl.arange(0, ROWS)
    tile = tl.program_id(0) % TILES_PER_ROW
    column = tile * COLUMNS + tl.arange(0, COLUMNS)
    is_row = (row < row_count)[:, None]
    values = tl.load(row_pointers(x, row, column), is_row & (column < WIDTH)[None, :], 0.0).to(tl.float32)
    codes, block_scales = encode_nvfp4(values, read_scalar(global_scale.pointer, global_scale.number), FP8)
    byte = tile * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
    tl.store(row_pointers(out, row, byte), codes, is_row & (byte < WIDTH // 2)[None, :])
    block = tile * (COLUMNS // 16) + tl.arange(0, COLUMNS // 16)
    place = scales + 4 * scale_word_offsets(row, block // 4, WIDTH) + (block % 4)[None, :]
    tl.store(place, block_scales, (block < (WIDTH + 63) // 64 * 4)[None, :])


def _plan(call: QuantizeNvfp4, target: Target, config: QuantizeNvfp4Config) -> Plan:
    padded_rows, padded_blocks = call.scales.shape
    arguments = {
        "x": rows_of(call.x),
        "global_scale": scalar_argument(call.global_scale),
        "out": rows_of(call.out),
        "scales": fp8_as_bytes(call.scales),
        "row_count": call.x.shape[0],
        "WIDTH": call.x.shape[1],
        "FP8": fp8_format(call.scales.dtype, target),
        "ROWS": config.rows,
        "COLUMNS": config.columns,
    }
    programs = padded_rows // config.rows * ceil_div(padded_blocks * BLOCK, config.columns)
    return [Launch(quantize_nvfp4_kernel, (programs,), arguments, config.num_warps)]


PORTABLE = Variant(name="portable", configure=QUANTIZE_NVFP4, plan=_plan)
