"""The loader of QServe's W4A8 weights, as `operands` defines one."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from infernel.device.operands import (
    MAX_SPAN,
    Operand,
    Strides,
    Window,
    consecutive,
    gather_tile,
    load_tile,
    split_bytes,
    with_rows,
)
from infernel.runtime.formats import group_size_of
from infernel.runtime.plan import Reinterpreted
from infernel.runtime.symbols import gcd


@dataclass(frozen=True)
class QserveLayout:
    k: int
    n: int
    group_size: int
    span: int
    words: Strides
    """Its rows are bands of 32 along N."""
    groups: Strides


class Qserve(NamedTuple):
    words: Any
    scale_words: Any
    zero_words: Any
    layout: Any


def qserve_operand(weight: Tensor, scales: Tensor | None, zeros: Tensor | None, group_size: int | None) -> Operand:
    n, k = int(weight.shape[-2]), 2 * int(weight.shape[-1])
    groups = 1 if scales is None else int(scales.shape[-2])
    strides = Strides(n * k // 8, 4 * k, 1), Strides(groups * n // 4, 1, n // 4)
    size = group_size_of(groups, k, group_size)
    layout = QserveLayout(k, n, size, gcd(size, MAX_SPAN), *strides)
    words, scale_words, zero_words = (
        None if item is None else Reinterpreted(item, torch.int32) for item in (weight, scales, zeros)
    )
    return Operand(load_qserve, Qserve(words, scale_words, zero_words, layout), n, k, torch.int8, 4)


@triton.jit
def load_qserve(weight: Qserve, window: Window, start: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """int8. A thread's 16 stored bytes are just what the tensor cores want from that thread."""
    LAYOUT: tl.constexpr = weight.layout
    ROWS: tl.constexpr = window.rows.shape[0]
    bands = consecutive(window.matrix, window.first // 32, LAYOUT.n // 32, ROWS // 32)
    words = load_tile(weight.words, LAYOUT.words, bands, 4 * start, 4 * BLOCK_K, 4 * LAYOUT.k)
    words = (
        words.reshape(ROWS // 32, BLOCK_K // 32, 8, 4, 2, 2)
        .permute(0, 5, 2, 1, 4, 3)
        .reshape(ROWS // 32, 16, BLOCK_K // 4)
    )
    codes = (words[:, None, :, :] >> (4 * tl.arange(0, 2))[None, :, None, None]).reshape(ROWS, BLOCK_K // 4)
    if weight.scale_words is None:
        codes &= 0x0F0F0F0F
    else:
        SPAN: tl.constexpr = min(LAYOUT.span, BLOCK_K // 2)
        column = start + tl.arange(0, BLOCK_K // SPAN) * SPAN
        group, is_group = column // LAYOUT.group_size, column < LAYOUT.k
        fours = with_rows(window, (window.rows >> 5) * 8 + (window.rows & 7))
        shift = (window.rows & 24)[:, None]
        scale = ((gather_tile(weight.scale_words, LAYOUT.groups, fours, group, is_group) >> shift) & 255)[:, :, None]
        zero = ((gather_tile(weight.zero_words, LAYOUT.groups, fours, group, is_group) >> shift) & 255)[:, :, None]
        codes = codes.reshape(ROWS, BLOCK_K // SPAN, SPAN // 4)
        # Two bytes at a time, so that each wraps without carrying into its neighbour.
        even = (codes & 0x000F000F) * scale + zero * 0x10001
        odd = ((codes >> 8) & 0x000F000F) * scale + zero * 0x10001
        codes = ((even & 0x00FF00FF) | ((odd & 0x00FF00FF) << 8)).reshape(ROWS, BLOCK_K // 4)
    return split_bytes(codes).reshape(ROWS, BLOCK_K)
