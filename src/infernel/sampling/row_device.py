"""Reads rows of logits or probabilities, and their settings.

A token's *value* is its logit or probability, and ranks it. Its *weight* is proportional to its probability. A token
that is masked, NaN or impossible is *absent*: its value is below `lowest` and its weight is 0.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from infernel.device.softmax import LOG2_E
from infernel.device.strided import matrix_strides, offsets_along
from infernel.sampling.filters import TEMPERATURE_RANGE, Setting

INFINITY = tl.constexpr(float("inf"))
LARGEST = tl.constexpr(torch.finfo(torch.float32).max)
MIN_TEMPERATURE, MAX_TEMPERATURE = map(tl.constexpr, TEMPERATURE_RANGE)
# How far apart the keys of two values of each dtype are, at the least.
_KEY_SPACINGS = {torch.float32: 1, torch.float16: 2**13, torch.bfloat16: 2**16}


@dataclass(frozen=True)
class Format:
    is_logits: bool
    key_spacing: int
    has_rows: bool = False
    rows_stride: int = 0
    masked_width: int = 0


class Source(NamedTuple):
    """The values, which row each draw takes, and the bitmask. A tuple cannot hold None, so 0 stands for it."""

    pointer: Any
    row_stride: int
    column_stride: tl.constexpr | int
    format: Format
    rows: Any = 0
    row_count: int = 0
    bitmask: Any = 0
    bitmask_stride: int = 0
    word_stride: tl.constexpr | int = tl.constexpr(0)


class PerRow(NamedTuple):
    """A `Setting`."""

    value: Any
    """A pointer or a number."""
    stride: tl.constexpr
    """-1 for a number."""


def source_of(values: Tensor, is_logits: bool, rows: Tensor | None = None, bitmask: Tensor | None = None) -> Source:
    source = Source(values, *matrix_strides(values), Format(is_logits, _KEY_SPACINGS[values.dtype]))
    if rows is not None:
        indexed = replace(source.format, has_rows=True, rows_stride=rows.stride(0))
        source = source._replace(format=indexed, rows=rows, row_count=values.shape[0])
    if bitmask is not None:
        masked = replace(source.format, masked_width=32 * bitmask.shape[1])
        row_stride, word_stride = matrix_strides(bitmask)
        source = source._replace(format=masked, bitmask=bitmask, bitmask_stride=row_stride, word_stride=word_stride)
    return source


def per_row(setting: Setting | None) -> PerRow | None:
    if isinstance(setting, Tensor):
        return PerRow(setting, tl.constexpr(setting.stride(0) if setting.numel() > 1 else 0))
    return None if setting is None else PerRow(float(setting), tl.constexpr(-1))


@triton.jit
def read_setting(setting: PerRow, draw: tl.tensor) -> tl.tensor:
    if setting.stride < 0:
        return tl.full((), setting.value, tl.float32)
    else:
        return tl.load(setting.value + draw * setting.stride).to(tl.float32)


@triton.jit
def read_scale_log2(temperature: PerRow, draw: tl.tensor) -> tl.tensor:
    """`log2(e) / temperature`, for `exp2`. A greedy row has that of temperature 1."""
    if temperature is None:
        return tl.full((), 1.0, tl.float32)
    else:
        value = read_setting(temperature, draw)
        return LOG2_E / tl.where(value > 0, tl.minimum(tl.maximum(value, MIN_TEMPERATURE), MAX_TEMPERATURE), 1.0)


@triton.jit
def find_row(source: Source, draw: tl.tensor) -> tl.tensor:
    """Negative if it does not exist."""
    if not source.format.has_rows:
        return draw
    else:
        row = tl.load(source.rows + draw * source.format.rows_stride).to(tl.int64)
        return tl.where(row < source.row_count, row, -1)


@triton.jit
def to_key(value: tl.tensor) -> tl.tensor:
    """Numbers the fp32 values in rising order."""
    bits = value.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def from_key(key: tl.tensor) -> tl.tensor:
    bits = key.to(tl.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def lowest(source: Source) -> tl.tensor:
    if source.format.is_logits:
        return tl.full((), -LARGEST, tl.float32)
    else:
        return from_key(tl.full((), 1, tl.int32))


@triton.jit
def absent(source: Source) -> tl.tensor:
    return tl.full((), -INFINITY if source.format.is_logits else 0.0, tl.float32)


@triton.jit
def weight_of(source: Source, value: tl.tensor, row_max: tl.tensor, scale_log2: tl.tensor) -> tl.tensor:
    if source.format.is_logits:
        return tl.exp2((value - row_max) * scale_log2)
    else:
        return value


@triton.jit
def load_values(source: Source, row: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if source.format.has_rows:
        mask = tl.where(row >= 0, mask, False)
    pointer = source.pointer + row * source.row_stride + offsets_along(column, source.column_stride)
    if source.format.is_logits:
        value = tl.load(pointer, mask, -INFINITY).to(tl.float32)
        is_present = value >= -LARGEST
        if source.format.masked_width > 0:
            words = source.bitmask + row * source.bitmask_stride
            word_mask = mask & (column < source.format.masked_width)
            word = tl.load(words + offsets_along(column >> 5, source.word_stride), word_mask, -1)
            is_present &= (word >> (column & 31)) & 1 != 0
        return tl.where(is_present, tl.minimum(value, LARGEST), -INFINITY)
    else:
        value = tl.load(pointer, mask, 0.0).to(tl.float32)
        return tl.where(value > 0, value, 0.0)


@triton.jit
def load_unrolled(
    source: Source, row: tl.tensor, column: tl.tensor, end: tl.tensor, STEP: tl.constexpr, UNROLL: tl.constexpr
) -> tl.tuple:
    """UNROLL vectors, STEP columns apart. With one element of each in a thread, work across them needs no shuffle."""
    values = ()
    for index in tl.static_range(UNROLL):
        values += (load_values(source, row, column + index * STEP, column < end - index * STEP),)  # type: ignore[assignment]
    return values
