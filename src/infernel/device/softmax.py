"""Online softmax, in base 2.

A state is `(peak, total, mixed)`: for each row the largest logit so far, the sum of `exp2(logit - peak)`, and the
values summed with those weights.
"""

import triton
import triton.language as tl

# The peak of a row with no key yet. Unlike -inf, it can be subtracted from itself.
LOWEST = tl.constexpr(-3.4028234663852886e38)

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def empty_state(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    return tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def absorb_keys(state: tl.tuple, scores: tl.tensor, gain: tl.tensor, values: tl.tensor) -> tl.tuple:
    """Adds keys whose logits are `scores * gain`. A positive gain for each row folds into the exponent for free."""
    peak, total, mixed = state
    new_peak = tl.maximum(peak, tl.max(scores, 1) * gain)
    weights = tl.exp2(scores * gain[:, None] - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
    return new_peak, total * decay + tl.sum(weights, 1), mixed


@triton.jit
def absorb_parts(
    state: tl.tuple, peaks: tl.tensor, totals: tl.tensor, parts: tl.tensor, UNIT: tl.constexpr
) -> tl.tuple:
    """Adds normalised results `[parts, rows, columns]`, whose peaks times UNIT are in base 2."""
    peak, total, mixed = state
    new_peak = tl.maximum(peak, tl.max(peaks, 0))
    weights = totals * tl.exp2((peaks - new_peak[None, :]) * UNIT)
    decay = tl.exp2((peak - new_peak) * UNIT)
    return new_peak, total * decay + tl.sum(weights, 0), mixed * decay[:, None] + tl.sum(weights[:, :, None] * parts, 0)


@triton.jit
def normalised(state: tl.tuple) -> tl.tensor:
    """Zeros for a row with no key."""
    _, total, mixed = state
    return mixed * (1 / tl.where(total == 0, 1.0, total))[:, None]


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
