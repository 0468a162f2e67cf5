"""A GEMM followed by a gated activation, by a norm, or by rope and the cache write."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from infernel.activation.gated import GatedActivation
from infernel.cache.layout import cache_shape, check_caches
from infernel.cache.write import WriteCache
from infernel.fused.projection import Projection, outputs_of
from infernel.norm.rms import RmsNorm
from infernel.quant.absmax import RANGES
from infernel.quant.fused import RmsNormAndQuantize
from infernel.rope.rotary import Rope, RopeAndWriteCache
from infernel.runtime.bounds import Bounds
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, check_tensor, require, require_tensor
from infernel.runtime.op import define_op
from infernel.runtime.view import Allocate, scratch_tensor


def matmul_and_activation(
    x: Tensor,
    weight: Tensor,
    *,
    activation: str = "silu",
    x_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    weight_zeros: Tensor | None = None,
    bias: Tensor | None = None,
    group_size: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`gated_activation` of a GEMM's result, which is first rounded to the dtype of `out`, as it is between two calls.

    Args:
        x: `[M, K]`, as the GEMM takes it.
        weight: The gate's outputs, then those of `up`. `[N, K]` as for `scaled_matmul`, or int32 `[K / 8, N]` as for
            `gptq_matmul` with 4 bits, `shuffled=True` and `zero_offset=0`.
        activation: As for `gated_activation`.
        x_scale: That of `scaled_matmul`, or the `x_scales` of `block_scaled_matmul`.
        weight_scale: Likewise, or the `scales` of `gptq_matmul`.
        weight_zeros: Its `zeros`.
        bias: N elements.
        group_size: That of `gptq_matmul`. With an fp8 weight, 128 chooses `block_scaled_matmul`.
        out: `[M, N / 2]`. By default in the dtype of a 16-bit `x`, or else in bf16.
    """
    if out is None:
        width = outputs_of(x, weight) // 2
        out = x.new_empty((x.shape[0], width), dtype=x.dtype if x.dtype in FLOATS else torch.bfloat16)
    _run_activation(x, weight, x_scale, weight_scale, weight_zeros, bias, group_size, out, activation)
    return out


def matmul_and_rms_norm(
    x: Tensor,
    weight: Tensor,
    residual: Tensor,
    norm_weight: Tensor,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    x_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    weight_zeros: Tensor | None = None,
    bias: Tensor | None = None,
    group_size: int | None = None,
    out: Tensor | None = None,
    out_scale: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Tensor:
    """`rms_norm` of a GEMM's result, which is first rounded to the dtype of `residual`.

    The GEMM's arguments are those of `matmul_and_activation`.

    Args:
        residual: `[M, N]`, overwritten with its sum with the GEMM's result.
        norm_weight: `[N]`.
        eps: As for `rms_norm`.
        weight_offset: Likewise.
        out: Like `residual`. Allocated if absent. In fp8 or int8, it gets the codes of `rms_norm_and_quantize`.
        out_scale: fp32 `[M, groups]` for the scales of those codes. The groups divide a row evenly.
        residual_out: Like `residual`. If it is another tensor, it gets the sum, and `residual` is left as it was.
    """
    if out is None:
        require_tensor("residual", residual)
        out = torch.empty_like(residual)
    residual_out = None if residual_out is residual else residual_out
    norm = residual, norm_weight, out, out_scale, residual_out, eps, weight_offset
    _run_norm(x, weight, x_scale, weight_scale, weight_zeros, bias, group_size, *norm)
    return out


def matmul_and_rope(
    x: Tensor,
    weight: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *,
    interleaved: bool = False,
    key_scale: Tensor | float = 1.0,
    value_scale: Tensor | float = 1.0,
    x_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    weight_zeros: Tensor | None = None,
    bias: Tensor | None = None,
    group_size: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`rope_and_write_cache` of a GEMM's result, which is first rounded to the dtype of `out`. Returns the queries.

    The GEMM's arguments are those of `matmul_and_activation`, and the rest are those of `rope_and_write_cache`.

    Args:
        weight: Its outputs are the queries, the keys and the values. The caches give the heads' size, and the number of
            keys and values.
        out: `[M, heads, head_size]`. By default in the dtype of a 16-bit `x` or cache, or else in bf16.
    """
    if out is None:
        require_tensor("key_cache", key_cache)
        require(key_cache.ndim in (4, 5), "key_cache", "have 4 or 5 dimensions", list(key_cache.shape))
        _, _, kv_heads, size = cache_shape(key_cache)
        heads = max(outputs_of(x, weight) // max(size, 1) - 2 * kv_heads, 0)
        dtype = next(dtype for dtype in (x.dtype, key_cache.dtype, torch.bfloat16) if dtype in FLOATS)
        out = x.new_empty((x.shape[0], heads, size), dtype=dtype)
    rope = cos_sin, positions, key_cache, value_cache, slots, out, interleaved, key_scale, value_scale
    _run_rope(x, weight, x_scale, weight_scale, weight_zeros, bias, group_size, *rope)
    return out


@dataclass
class MatmulAndActivation(Projection):
    out: Tensor
    activation: str

    variants = ("infernel.fused.paired_kernel:ACTIVATION_IN_EPILOGUE", "infernel.fused.steps_plan:STEPS")
    writes = ("out",)

    def check(self) -> None:
        require(self.n and self.n % 2 == 0, "weight", "have an even N, not 0", self.n)
        check_tensor("out", self.out, FLOATS, [self.x.shape[0], self.n // 2])
        self.check_steps()

    def steps(self, allocate: Allocate) -> tuple[Call, Call]:
        both = allocate((self.x.shape[0], self.n), self.out.dtype)
        return self.gemm(both), GatedActivation(both, None, self.out, self.activation)


@dataclass
class MatmulAndRmsNorm(Projection):
    residual: Tensor
    norm_weight: Tensor
    out: Tensor
    out_scale: Tensor | None
    residual_out: Tensor | None
    eps: float
    weight_offset: float

    variants = ("infernel.fused.reduce_kernel:NORM_IN_REDUCTION", "infernel.fused.steps_plan:STEPS")
    writes = ("residual", "out", "out_scale", "residual_out")

    def check(self) -> None:
        require(self.n, "weight", "have an N of at least 1", 0)
        dtypes = (self.x.dtype,) if self.weight.dtype == torch.int32 and self.x.dtype in FLOATS else FLOATS
        check_tensor("residual", self.residual, dtypes, [self.x.shape[0], self.n])
        check_tensor("norm_weight", self.norm_weight, FLOATS, [self.n])
        check_tensor("out", self.out, (self.residual.dtype, *RANGES), self.residual.shape)
        check_tensor("residual_out", self.residual_out, self.residual.dtype, self.residual.shape)
        is_given = self.out_scale is not None
        expectation = "be given if and only if out has 8 bits"
        require(is_given == (self.out.dtype in RANGES), "out_scale", expectation, "a tensor" if is_given else None)
        if self.out_scale is not None:
            check_tensor("out_scale", self.out_scale, torch.float32, [self.x.shape[0], "groups"])
            groups = self.out_scale.shape[1]
            require(groups and self.n % groups == 0, "out_scale", f"have groups that divide {self.n}", groups)
        self.check_steps()

    def steps(self, allocate: Allocate) -> tuple[Call, Call]:
        """A norm leaves the sum in its own residual, and that may be either term."""
        if self.residual_out is None:
            result = term = allocate(self.residual.shape, self.residual.dtype)
            total = self.residual
        else:
            result, term, total = self.residual_out, self.residual, self.residual_out
        if self.out_scale is None:
            return self.gemm(result), RmsNorm(term, self.norm_weight, total, self.out, self.eps, self.weight_offset)
        groups = self.out_scale.shape[1]
        codes = self.out, self.out_scale, None if groups == 1 else self.n // groups, False, 0.0, *RANGES[self.out.dtype]
        options = self.norm_weight, total, self.eps, self.weight_offset
        return self.gemm(result), RmsNormAndQuantize(term, *codes, False, *options)


@dataclass(kw_only=True)
class RopeIntoQuery(RopeAndWriteCache):
    """It leaves `query` as it was."""

    query_out: Tensor

    def steps(self) -> tuple[Rope, WriteCache]:
        rope, write = super().steps()
        return replace(rope, query_out=self.query_out), write

    def reference(self, precision: torch.dtype) -> None:
        RopeAndWriteCache.reference(replace(self, query=self.query_out.copy_(self.query)), precision)


@dataclass
class MatmulAndRope(Projection):
    cos_sin: Tensor
    positions: Tensor
    key_cache: Tensor
    value_cache: Tensor
    slots: Tensor
    out: Tensor
    interleaved: bool
    key_scale: Tensor | float
    value_scale: Tensor | float

    variants = ("infernel.fused.paired_kernel:ROPE_IN_EPILOGUE", "infernel.fused.steps_plan:STEPS")
    writes = ("key_cache", "value_cache", "out")

    def check(self) -> None:
        check_tensor("out", self.out, FLOATS)
        keys, values = check_caches(self.key_cache, self.value_cache, self.key_scale, self.value_scale, self.out.dtype)
        size = keys.head_size
        require(values.head_size == size, "value_cache", f"have key_cache's head size {size}", values.head_size)
        fits = self.n % size == 0 and self.n // size > 2 * keys.heads
        require(fits, "weight", f"have an N of {2 * keys.heads + 1} or more heads of {size}", self.n)
        check_tensor("out", self.out, None, [self.x.shape[0], self.n // size - 2 * keys.heads, size])
        self.check_steps()

    def bounds(self) -> Bounds:
        return self.steps(scratch_tensor)[1].bounds()

    def steps(self, allocate: Allocate) -> tuple[Call, RopeIntoQuery]:
        (tokens, heads, size), kv_heads = self.out.shape, cache_shape(self.key_cache).heads
        whole = allocate((tokens, heads + 2 * kv_heads, size), self.out.dtype)
        query, key = whole.narrow(1, 0, heads), whole.narrow(1, heads, kv_heads)
        inputs = query, key, whole.narrow(1, heads + kv_heads, kv_heads), self.cos_sin, None, self.positions
        caches = self.key_cache, self.value_cache, self.slots, None, None
        rope = RopeIntoQuery(*inputs, *caches, self.interleaved, self.key_scale, self.value_scale, query_out=self.out)
        return self.gemm(whole.flatten(1)), rope


_run_activation = define_op("matmul_and_activation", MatmulAndActivation)
_run_norm = define_op("matmul_and_rms_norm", MatmulAndRmsNorm)
_run_rope = define_op("matmul_and_rope", MatmulAndRope)
