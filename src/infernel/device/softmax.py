"""Online softmax, as in FlashAttention, in base 2."""

from typing import NamedTuple

import triton
import triton.language as tl

# The max of a row with no key yet. Unlike -inf, it can be subtracted from itself.
LOWEST = tl.constexpr(-3.4028234663852886e38)

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


class SoftmaxState(NamedTuple):
    row_max: tl.tensor
    """The largest logit so far."""
    row_sum: tl.tensor
    """The sum of `exp2(logit - row_max)`."""
    acc: tl.tensor
    """The accumulator: the values, summed with those weights."""


@triton.jit
def empty_state(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> SoftmaxState:
    row_max, row_sum = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    return SoftmaxState(row_max, row_sum, tl.zeros((ROWS, COLUMNS), tl.float32))


@triton.jit
def sink_statistics(sinks: tl.tensor) -> tl.tuple:
    """The row max and row sum of one logit that has no value."""
    logits = sinks.to(tl.float32) * LOG2_E
    return tl.maximum(logits, LOWEST), (logits > LOWEST).to(tl.float32)


@triton.jit
def fold_statistics(row_max: tl.tensor, row_sum: tl.tensor, part_max: tl.tensor, part_sum: tl.tensor) -> tl.tuple:
    """The new row max and row sum, and the factors of the accumulator and of a part's normalised result.

    Batch invariance rests on every kernel using these very operations, and then those of `fold`.
    """
    new_max = tl.maximum(row_max, part_max)
    rescale, weight = tl.exp2(row_max - new_max), part_sum * tl.exp2(part_max - new_max)
    return new_max, tl.fma(row_sum, rescale, weight), rescale, weight


@triton.jit
def fold(state: SoftmaxState, part_max: tl.tensor, part_sum: tl.tensor, part: tl.tensor) -> SoftmaxState:
    row_max, row_sum, rescale, weight = fold_statistics(state.row_max, state.row_sum, part_max, part_sum)
    return SoftmaxState(row_max, row_sum, tl.fma(part, weight[:, None], state.acc * rescale[:, None]))


@triton.jit
def inverse(row_sum: tl.tensor) -> tl.tensor:
    """Finite for a row with no key, whose accumulator is zeros."""
    return 1 / tl.where(row_sum == 0, 1.0, row_sum)


@triton.jit
def absorb_keys(state: SoftmaxState, scores: tl.tensor, gain: tl.tensor, values: tl.tensor) -> SoftmaxState:
    """Adds keys whose logits are `scores * gain`. A positive gain for each row folds into the exponent for free."""
    row_max, row_sum, acc = state
    new_max = tl.maximum(row_max, tl.max(scores, 1) * gain)
    weights = tl.exp2(scores * gain[:, None] - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")
    return SoftmaxState(new_max, row_sum * rescale + tl.sum(weights, 1), acc)


@triton.jit
def absorb_parts(
    state: SoftmaxState, maxes: tl.tensor, sums: tl.tensor, parts: tl.tensor, UNIT: tl.constexpr
) -> SoftmaxState:
    """Adds normalised results `[parts, rows, columns]`, whose row maxes times UNIT are in base 2."""
    row_max, row_sum, acc = state
    new_max = tl.maximum(row_max, tl.max(maxes, 0))
    weights = sums * tl.exp2((maxes - new_max[None, :]) * UNIT)
    rescale = tl.exp2((row_max - new_max) * UNIT)
    row_sum = row_sum * rescale + tl.sum(weights, 0)
    return SoftmaxState(new_max, row_sum, acc * rescale[:, None] + tl.sum(weights[:, :, None] * parts, 0))


@triton.jit
def normalised(state: SoftmaxState) -> tl.tensor:
    """Zeros for a row with no key."""
    return state.acc * inverse(state.row_sum)[:, None]


@triton.jit
def log_sum_exp(state: SoftmaxState) -> tl.tensor:
    """In base e."""
    return (state.row_max + tl.log2(state.row_sum)) * LN_2


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Accurate to fp32, since a softcap multiplies the error. Near 0 the exponential form would cancel."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315)))
    return tl.where(square < 0.04, series, 1 - 2 / (1 + tl.exp2(x * (2 * LOG2_E))))


@triton.jit
def capped(logits: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    """`softcap * tanh(z / softcap)`, with the logits and the result in base 2."""
    return (SOFTCAP * LOG2_E) * tanh(logits * (1 / (SOFTCAP * LOG2_E)))
