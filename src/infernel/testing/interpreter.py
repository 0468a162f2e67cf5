"""Repairs Triton's interpreter, whose bf16 and fp8 results are silently wrong, by routing them through PyTorch."""

from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

# The interpreter keeps these types as unsigned integers.
_NARROW = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
    "fp8e5": (torch.float8_e5m2, torch.uint8),
}


def _widen(handle: Any) -> Any:
    if handle.dtype.scalar.name not in _NARROW:
        return handle
    dtype, _ = _NARROW[handle.dtype.scalar.name]
    return interpreter.TensorHandle(torch.from_numpy(handle.data.copy()).view(dtype).float().numpy(), tl.float32)


def _narrow(handle: Any, target: Any) -> Any:
    if target.name not in _NARROW:
        return interpreter.TensorHandle(handle.data.astype(interpreter._get_np_dtype(target)), target)
    dtype, bits = _NARROW[target.name]
    values = torch.from_numpy(handle.data.astype(np.float32))
    if dtype.itemsize == 1:  # The GPU's conversion saturates.
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return interpreter.TensorHandle(values.to(dtype).view(bits).numpy(), target)


def _dot(a: Any, b: Any, total: Any) -> Any:
    """Sums every row in the same order, as a GPU does. In BLAS the order depends on the row's place."""
    product = np.einsum("...ij,...jk->...ik", *(x.data.astype(total.data.dtype, order="C") for x in (a, b)))
    return interpreter.TensorHandle(product + total.data, total.dtype.scalar)


@cache
def repair_interpreter() -> None:
    builder = interpreter.InterpreterBuilder
    binary_op, masked_load, masked_store = builder.binary_op, builder.create_masked_load, builder.create_masked_store

    def cast(self: Any, source: Any, target: Any, rounding: Any = None) -> Any:
        return _narrow(_widen(source), target.scalar)

    def binary(self: Any, left: Any, right: Any, operation: Any) -> Any:
        if left.dtype.scalar.name not in _NARROW:
            return binary_op(self, left, right, operation)
        result = binary_op(self, _widen(left), _widen(right), operation)
        return result if result.data.dtype == np.bool_ else _narrow(result, left.dtype.scalar)

    builder.cast_impl = builder.create_fp_to_fp = cast
    builder.binary_op = binary
    builder.create_dot = lambda self, a, b, total, *options: _dot(_widen(a), _widen(b), total)
    builder.create_fneg = lambda self, x: _narrow(self.unary_op(_widen(x), np.negative), x.dtype.scalar)
    builder.get_bf16 = lambda self, value: _narrow(self.get_fp32(value), tl.bfloat16)
    # Triton 3.9 spreads a scalar comparison over a tile as integers, and then refuses that as a mask.
    builder.create_masked_load = lambda self, at, mask, *rest: masked_load(self, at, _narrow(mask, tl.int1), *rest)
    builder.create_masked_store = lambda self, at, value, mask, *rest: masked_store(
        self, at, value, _narrow(mask, tl.int1), *rest
    )
    _repair_scalars()
    _honour_int64_parameters()
    _patch_once_per_launch()


def _repair_scalars() -> None:
    """Triton 3.6 calls `int` on a one-element array, which NumPy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch


def _honour_int64_parameters() -> None:
    """The interpreter types a number by its value, so a product that the compiler makes in 64 bits would wrap."""
    launch = interpreter.GridExecutor.__call__

    def typed(value: Any, annotation: Any) -> Any:
        if annotation != "tl.int64" or not isinstance(value, int):
            return value
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.int64), tl.int64), tl.int64)

    def launch_typed(self: Any, *arguments: Any, **options: Any) -> Any:
        return launch(self, *map(typed, arguments, map(self.fn.__annotations__.get, self.arg_names)), **options)

    interpreter.GridExecutor.__call__ = launch_typed


def _patch_once_per_launch() -> None:
    """The interpreter patches the whole language anew at each device function call, which is most of its time."""
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    scopes: dict[bool, Any] = {}

    def patch(function: Any) -> Any:
        is_ours = function.__globals__.get("tl") is tl
        if is_ours not in scopes:
            scopes[is_ours] = patch_language(function)
        return scopes[is_ours]

    def launch_afresh(self: Any, *arguments: Any, **options: Any) -> Any:
        scopes.clear()
        with np.errstate(all="ignore"):  # Kernels rely on IEEE infinities, as a GPU gives them.
            return launch(self, *arguments, **options)

    interpreter._patch_lang = patch
    interpreter.GridExecutor.__call__ = launch_afresh
