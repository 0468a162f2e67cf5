"""NVFP4 for rows that are sorted by expert. Each expert's block scales start on a swizzled tile of their own."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.gemm.common import check_k, result_for
from infernel.gemm.nvfp4 import Nvfp4Matmul
from infernel.moe.pairs import check_expert_count
from infernel.moe.rows import row_bound, take_rows
from infernel.moe.segments import check_segments, check_starts, segment_bounds, segments
from infernel.moe.sort import most_blocks
from infernel.quant.absmax import E4M3
from infernel.quant.nvfp4 import BLOCK, QuantizeNvfp4
from infernel.quant.packing import SWIZZLE_ROWS, check_tiled, swizzle_scales, swizzled_shape
from infernel.runtime.bounds import Bounds, ascending
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, INDICES, check_tensor, require, require_tensor
from infernel.runtime.op import define_op
from infernel.runtime.plan import ceil_div


def grouped_quantize_nvfp4(
    x: Tensor, global_scales: Tensor, offsets: Tensor, *, out: Tensor | None = None, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`quantize_nvfp4` of each expert's rows, under that expert's global scale. Returns codes and block scales.

    The codes keep the rows' places. The experts' swizzled scales follow one another, each padded to a multiple of 128
    rows. That padding is not written, nor are the codes of rows that belong to no expert.

    Args:
        x: `[M, K]` in fp16, bf16 or fp32. K is a multiple of 16.
        global_scales: Positive floats `[E]`.
        offsets: Rising integers `[E + 1]`, as `grouped_matmul` takes them.
        out: uint8 `[M, K / 2]`. Allocated if absent.
        scales: Contiguous e4m3, with the rows that any offsets could need: `M + 127 * min(E, M)`, rounded down to a
            multiple of 128. It has `K / 16` columns, rounded up to a multiple of 4. Allocated if absent.
    """
    require_tensor("x", x)
    require_tensor("global_scales", global_scales)
    check_tensor("x", x, FLOATS, ["M", "K"])
    rows, width = x.shape
    if out is None:
        out = x.new_empty((rows, width // 2), dtype=torch.uint8)
    if scales is None:
        scales = x.new_empty(scales_shape(rows, global_scales.numel(), width), dtype=E4M3)
    run_quantize(x, None, global_scales, offsets, None, out, scales)
    return out, scales


def grouped_nvfp4_matmul(
    x: Tensor,
    weight: Tensor,
    x_scales: Tensor,
    weight_scales: Tensor,
    alphas: Tensor,
    offsets: Tensor,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`nvfp4_matmul` of each expert's rows and its matrix. Rows that belong to no expert stay as they are in `out`.

    Args:
        x: uint8 `[M, K / 2]`, from `grouped_quantize_nvfp4` with the same offsets.
        weight: uint8 `[E, N, K / 2]`.
        x_scales: The block scales that came with `x`.
        weight_scales: Each expert's swizzled block scales, stacked and contiguous.
        alphas: Floats `[E]`: the reciprocal of the product of each expert's two global scales.
        offsets: Rising integers `[E + 1]`, as `grouped_matmul` takes them.
        dtype: The result's: fp16, bf16 or fp32. By default that of `out`, or bf16.
        out: `[M, N]`. Allocated if absent.
    """
    out = result_for(x, weight, dtype, out)
    run_matmul(x, weight, x_scales, weight_scales, alphas, offsets, None, None, out)
    return out


def scales_shape(row_count: int, expert_count: int, width: int) -> tuple[int, int]:
    return swizzled_shape(most_blocks(row_count, expert_count, SWIZZLE_ROWS) * SWIZZLE_ROWS, width // BLOCK)


def _check_scales(name: str, scales: Tensor, scale_offsets: Tensor | None, shape: tuple[int, int]) -> None:
    """A caller that places the scales itself may know that it needs fewer rows."""
    check_tensor(name, scales, E4M3, ["rows", shape[1]])
    check_tiled(name, scales)
    if scale_offsets is None:
        require(scales.shape[0] >= shape[0], name, f"have at least {shape[0]} rows", scales.shape[0])


def _scaled_segments(
    offsets: Tensor, counts: Tensor | None, row_count: int, scale_offsets: Tensor | None, scales: Tensor
) -> Iterator[tuple[int, slice, Tensor]]:
    """`segments`, and the tiles of each one's scales. It ends early where they would leave the buffer."""
    tile, tile_count = 0, len(scales) // SWIZZLE_ROWS
    for expert, rows in segments(offsets, counts, row_count):
        if scale_offsets is not None:
            tile = int(scale_offsets[expert]) // SWIZZLE_ROWS
        if 0 <= tile < tile_count:
            tiles = min(ceil_div(rows.stop - rows.start, SWIZZLE_ROWS), tile_count - tile)
            kept = slice(rows.start, min(rows.stop, rows.start + tiles * SWIZZLE_ROWS))
            yield expert, kept, scales[tile * SWIZZLE_ROWS : (tile + tiles) * SWIZZLE_ROWS]
            tile += tiles


@dataclass
class GroupedQuantizeNvfp4(Call):
    x: Tensor
    index: Tensor | None
    """The row of `x` for each sorted row, as in `gather_rows`."""
    global_scales: Tensor
    offsets: Tensor
    scale_offsets: Tensor | None
    """Each expert's first row of scales, a multiple of 128."""
    out: Tensor
    scales: Tensor

    variants = ("infernel.moe.nvfp4_kernel:QUANTIZE",)
    writes = ("out", "scales")

    def check(self) -> None:
        check_tensor("x", self.x, FLOATS, ["M", "K"])
        check_tensor("index", self.index, INDICES, ["M"])
        rows, width = (self.x if self.index is None else self.index).shape[0], self.x.shape[1]
        require(width % BLOCK == 0, "x", f"have a multiple of {BLOCK} columns", width)
        check_tensor("global_scales", self.global_scales, FLOATS, ["experts"])
        check_expert_count("global_scales", experts := self.global_scales.shape[0])
        check_segments(self.offsets, None, experts, rows)
        check_starts("scale_offsets", self.scale_offsets, experts)
        check_tensor("out", self.out, torch.uint8, [rows, width // 2])
        _check_scales("scales", self.scales, self.scale_offsets, scales_shape(rows, experts, width))

    def bounds(self) -> Bounds:
        yield row_bound("index", self.index, "x", self.x)
        yield from segment_bounds(self.offsets, None, self.out.shape[0])
        yield from ascending("scale_offsets", self.scale_offsets, self.scales.shape[0], "scales")

    def reference(self, precision: torch.dtype) -> None:
        x = self.x if self.index is None else take_rows(self.x, self.index)
        for expert, rows, tiles in _scaled_segments(self.offsets, None, len(x), self.scale_offsets, self.scales):
            scales = torch.empty_like(tiles)
            QuantizeNvfp4(x[rows], self.global_scales[expert], self.out[rows], scales).reference(precision)
            is_real = swizzle_scales(torch.ones_like(x[rows, ::BLOCK]).to(E4M3)).view(torch.uint8) != 0
            tiles.view(torch.uint8)[is_real] = scales.view(torch.uint8)[is_real]

    def is_empty(self) -> bool:
        return 0 in self.out.shape


@dataclass
class GroupedNvfp4Matmul(Call):
    x: Tensor
    weight: Tensor
    x_scales: Tensor
    weight_scales: Tensor
    alphas: Tensor
    offsets: Tensor
    counts: Tensor | None
    scale_offsets: Tensor | None
    out: Tensor

    variants = (
        "infernel.moe.nvfp4_kernel:LARGE_TILES",
        "infernel.moe.nvfp4_kernel:PORTABLE",
    )
    writes = ("out",)

    def check(self) -> None:
        check_tensor("x", self.x, torch.uint8, ["M", "K / 2"])
        check_k(self.x)
        rows, k = self.x.shape[0], 2 * self.x.shape[1]
        require(k % BLOCK == 0, "x", f"hold a multiple of {BLOCK} codes in a row", k)
        check_tensor("weight", self.weight, torch.uint8, ["experts", "N", k // 2])
        experts, n, _ = self.weight.shape
        check_expert_count("weight", experts)
        _check_scales("x_scales", self.x_scales, self.scale_offsets, scales_shape(rows, experts, k))
        check_tensor("weight_scales", self.weight_scales, E4M3, [experts, *swizzled_shape(n, k // BLOCK)])
        check_tiled("weight_scales", self.weight_scales)
        check_tensor("alphas", self.alphas, FLOATS, [experts])
        check_segments(self.offsets, self.counts, experts, rows)
        check_starts("scale_offsets", self.scale_offsets, experts)
        check_tensor("out", self.out, FLOATS, [rows, n])

    def bounds(self) -> Bounds:
        yield from segment_bounds(self.offsets, self.counts, self.x.shape[0])
        yield from ascending("scale_offsets", self.scale_offsets, self.x_scales.shape[0], "x_scales")

    def reference(self, precision: torch.dtype) -> None:
        for _, rows in segments(self.offsets, self.counts, self.x.shape[0]):
            # What a row gets if its scales are outside the buffer.
            self.out[rows] = 0
        placed = _scaled_segments(self.offsets, self.counts, self.x.shape[0], self.scale_offsets, self.x_scales)
        for expert, rows, tiles in placed:
            operands = self.x[rows], self.weight[expert], tiles, self.weight_scales[expert]
            Nvfp4Matmul(*operands, self.alphas[expert], None, self.out[rows]).reference(precision)

    def is_empty(self) -> bool:
        return 0 in self.out.shape


run_quantize = define_op("grouped_quantize_nvfp4", GroupedQuantizeNvfp4)
run_matmul = define_op("grouped_nvfp4_matmul", GroupedNvfp4Matmul)
