"""The operands that Hopper's kernels for 4-bit GPTQ and AWQ weights take."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from infernel.device.gptq_operands import load_awq
from infernel.gemm.lowering import Gemm
from infernel.runtime.plan import Reinterpreted, ceil_div, in_aligned_rows
from infernel.runtime.target import Target
from infernel.runtime.view import Scratch

# The columns of K that are decoded together.
BLOCK_K = 128
# The rows of WGMMA's left operand, which is the weight.
WARPGROUP_N = 64
# The least `Layout.span`: a stage has a row of scales for each.
MIN_SPAN = 32


@dataclass(frozen=True, kw_only=True)
class Layout:
    n: int
    k: int
    steps: int
    span: int
    """Aligned runs of this many columns of a step lie in one group."""
    spans_per_group: int
    is_awq: bool
    """Its words are read as 16-bit halves, and `word_stride` counts those."""
    k_per_word: int
    n_per_word: int
    shuffled: bool
    zero_offset: int
    x_stride: int
    word_stride: int
    scale_stride: int
    zero_stride: int
    out_stride: int


def declines(gemm: Gemm, target: Target) -> str | None:
    words, scales, zeros, groups, layout = gemm.weight.arguments
    if layout.bits != 4:
        return f"bits is {layout.bits}, not 4"
    if groups is not None:
        return "groups is given"
    if layout.span < MIN_SPAN:
        return f"group_size is not a multiple of {MIN_SPAN}"
    if gemm.k % 8:
        return "weight's K is not a multiple of 8"
    x = gemm.x.arguments
    for name, tensor in {"x": x.pointer, "scales": scales, "out": gemm.out}.items():
        if isinstance(tensor, Tensor) and not in_aligned_rows(tensor.itemsize, tensor):
            return f"the rows of {name} are not dense and aligned to 16 bytes"
    for name, tensor in {"weight": words, "zeros": zeros}.items():
        if tensor.stride(1) != 1 or tensor.data_ptr() % 16:
            return f"the rows of {name} are not dense, or the first is not aligned to 16 bytes"
    weight_strides = words.stride(0) * (16 if is_awq(gemm) else 1), scales.stride(0), zeros.stride(0)
    if max(*weight_strides, x.layout.row_stride, gemm.out.stride(0), 8 * gemm.n) >= 2**23:
        return "the rows of an operand are too long for 32-bit offsets within a tile"
    return None


def is_awq(gemm: Gemm) -> bool:
    return gemm.weight.load is load_awq


def arguments_of(gemm: Gemm, out: Tensor | Scratch, out_stride: int) -> dict[str, Any]:
    words, scales, zeros, _, stored = gemm.weight.arguments
    span, awq = min(stored.span, BLOCK_K), is_awq(gemm)
    layout = Layout(
        n=gemm.n,
        k=gemm.k,
        steps=ceil_div(gemm.k, BLOCK_K),
        span=span,
        spans_per_group=ceil_div(stored.group_size, span),
        is_awq=awq,
        k_per_word=1 if awq else 8,
        n_per_word=4 if awq else 1,
        shuffled=stored.shuffled,
        zero_offset=stored.zero_offset,
        x_stride=gemm.x.arguments.layout.row_stride,
        word_stride=words.stride(0) * (2 if awq else 1),
        scale_stride=scales.stride(0),
        zero_stride=zeros.stride(0),
        out_stride=out_stride,
    )
    return {
        "x": gemm.x.arguments.pointer,
        "words": Reinterpreted(words, torch.int16) if awq else words,
        "scales": scales,
        "zeros": zeros,
        "epilogue": gemm.epilogue,
        "out": out,
        "m": gemm.m,
        "LAYOUT": layout,
    }
