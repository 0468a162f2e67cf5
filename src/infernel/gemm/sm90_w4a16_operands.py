"""The operands that Hopper's two kernels for 4-bit GPTQ weights take."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from infernel.gemm.lowering import Gemm
from infernel.runtime.plan import in_aligned_rows
from infernel.runtime.target import Target
from infernel.runtime.view import Scratch

# The columns of K that are decoded together. They lie in one group.
BLOCK_K = 128
# The rows of WGMMA's left operand, which is the weight.
WARPGROUP_N = 64


@dataclass(frozen=True, kw_only=True)
class Layout:
    n: int
    steps: int
    steps_per_group: int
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
    if layout.span < BLOCK_K:
        return f"group_size is not a multiple of {BLOCK_K}"
    if gemm.k % BLOCK_K or gemm.n % WARPGROUP_N:
        return f"weight's K is not a multiple of {BLOCK_K}, or its N of {WARPGROUP_N}"
    x = gemm.x.arguments.pointer
    for name, tensor in {"x": x, "weight": words, "scales": scales, "zeros": zeros, "out": gemm.out}.items():
        if isinstance(tensor, Tensor) and not in_aligned_rows(tensor.itemsize, tensor):
            return f"the rows of {name} are not dense and aligned to 16 bytes"
    if max(words.stride(0), gemm.out.stride(0), 8 * gemm.n) >= 2**23:
        return "the rows of weight or out are too long for 32-bit offsets within a tile"
    return None


def arguments_of(gemm: Gemm, out: Tensor | Scratch, out_stride: int) -> dict[str, Any]:
    words, scales, zeros, _, stored = gemm.weight.arguments
    layout = Layout(
        n=gemm.n,
        steps=gemm.k // BLOCK_K,
        steps_per_group=stored.group_size // BLOCK_K,
        shuffled=stored.shuffled,
        zero_offset=stored.zero_offset,
        x_stride=gemm.x.arguments.layout.row_stride,
        word_stride=words.stride(0),
        scale_stride=scales.stride(0),
        zero_stride=zeros.stride(0),
        out_stride=out_stride,
    )
    return {
        "x": gemm.x.arguments.pointer,
        "words": words,
        "scales": scales,
        "zeros": zeros,
        "epilogue": gemm.epilogue,
        "out": out,
        "m": gemm.m,
        "LAYOUT": layout,
    }
