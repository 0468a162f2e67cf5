"""The GEMMs' epilogue: the scales and the bias that are applied to the accumulator."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from infernel.device.operands import Window
from infernel.device.pdl import prefetch


class Epilogue(NamedTuple):
    """`acc * gain * weight_scale * x_scale - weight_offset * x_sum + bias`. Each pointer may be None."""

    x_scale: Any
    weight_scale: Any
    x_sum: Any
    weight_offset: Any
    bias: Any
    x_scale_stride: tl.constexpr
    weight_scale_stride: tl.constexpr
    x_sum_stride: tl.constexpr
    weight_offset_stride: tl.constexpr
    bias_stride: tl.constexpr
    gain: tl.constexpr


def vector_stride(vector: Tensor | None) -> int:
    """Of a tensor with at most one dimension longer than 1. A single element serves every row."""
    strides = () if vector is None else vector.squeeze().stride()
    return strides[0] if strides else 0


def epilogue_of(
    *,
    x_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    x_sum: Tensor | None = None,
    weight_offset: Tensor | None = None,
    bias: Tensor | None = None,
    gain: float = 1.0,
) -> Epilogue:
    vectors = [x_scale, weight_scale, x_sum, weight_offset, bias]
    return Epilogue._make([*vectors, *map(tl.constexpr, [*map(vector_stride, vectors), gain])])


@triton.jit
def _vector(pointer: tl.tensor, STRIDE: tl.constexpr, window: Window) -> tl.tensor:
    return tl.load(pointer + window.rows.to(tl.int64) * STRIDE, window.is_row, 0).to(tl.float32)


@triton.jit
def _prefetch_vector(pointer: tl.tensor, STRIDE: tl.constexpr, window: Window) -> None:
    if pointer is not None:
        prefetch(pointer + tl.where(window.is_row, window.rows, 0).to(tl.int64) * STRIDE)


@triton.jit
def prefetch_epilogue(epilogue: Epilogue, m_window: Window, n_window: Window) -> None:
    """Spares a short kernel one trip to memory at its end. NVIDIA only."""
    _prefetch_vector(epilogue.x_scale, epilogue.x_scale_stride, m_window)
    _prefetch_vector(epilogue.x_sum, epilogue.x_sum_stride, m_window)
    _prefetch_vector(epilogue.weight_scale, epilogue.weight_scale_stride, n_window)
    _prefetch_vector(epilogue.weight_offset, epilogue.weight_offset_stride, n_window)
    _prefetch_vector(epilogue.bias, epilogue.bias_stride, n_window)


@triton.jit
def apply_epilogue(acc: tl.tensor, epilogue: Epilogue, m_window: Window, n_window: Window) -> tl.tensor:
    """The result in fp32."""
    result = acc.to(tl.float32) * epilogue.gain
    if epilogue.weight_scale is not None:
        result *= _vector(epilogue.weight_scale, epilogue.weight_scale_stride, n_window)[None, :]
    if epilogue.x_scale is not None:
        result *= _vector(epilogue.x_scale, epilogue.x_scale_stride, m_window)[:, None]
    if epilogue.weight_offset is not None:
        offset = _vector(epilogue.weight_offset, epilogue.weight_offset_stride, n_window)
        result -= offset[None, :] * _vector(epilogue.x_sum, epilogue.x_sum_stride, m_window)[:, None]
    if epilogue.bias is not None:
        result += _vector(epilogue.bias, epilogue.bias_stride, n_window)[None, :]
    return result
