"""What the delta rule's kernels share: the gates, the l2 norm, and the addresses in the pool and in scratch."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from infernel.device.axes import Axes, axes_of, rows_at
from infernel.device.softmax import LOG2_E
from infernel.device.strided import Heads, Vector, heads_of, load_at, matrix_pointers, offsets_along, vector_of
from infernel.recurrent import delta_rule
from infernel.recurrent.sequences_device import sequence_arguments
from infernel.runtime.plan import next_power_of_2
from infernel.runtime.target import Feature, Target
from infernel.runtime.view import Scratch

NORM_EPS = tl.constexpr(delta_rule.NORM_EPS)
# This decay is 0 in fp32, and a stronger one would only cost the running sums their precision.
LEAST_LOG2_DECAY = tl.constexpr(-160.0)
MATRICES, GAINS = tl.constexpr(2), tl.constexpr(3)
"""Of a *record*, which the solve leaves in scratch for one chunk of one head: see `delta_solve_kernel`."""


class Sizes(NamedTuple):
    heads: tl.constexpr
    group: tl.constexpr
    """The value heads of one key head."""
    key: tl.constexpr
    key_block: tl.constexpr
    value: tl.constexpr


def _with_fixed_stride(tensor: Tensor) -> Heads | None:
    """With the tokens' stride compiled in, a tile's rows share one address register."""
    heads = heads_of(tensor)
    return heads and heads._replace(token_stride=tl.constexpr(heads.token_stride))


def delta_arguments(call: delta_rule.GatedDeltaRule) -> dict[str, Any]:
    _, heads, value_size, key_size = call.states.shape
    sizes = heads, heads // call.key.shape[1], key_size, max(16, next_power_of_2(key_size)), value_size
    return {
        **{name: _with_fixed_stride(getattr(call, name)) for name in ("query", "key", "value", "a", "b", "out")},
        **sequence_arguments(call),
        "a_log": vector_of(call.a_log),
        "dt_bias": vector_of(call.dt_bias),
        "states": axes_of(call.states),
        "sizes": Sizes(*map(tl.constexpr, sizes)),
    }


def record_scratch(records: int, chunk: int, dtype: torch.dtype) -> dict[str, Scratch]:
    return {
        "matrices": Scratch(records * MATRICES.value * chunk**2, dtype),
        "gains": Scratch(records * GAINS.value * chunk),
    }


def register_limit(target: Target, registers: int) -> dict[str, int]:
    return {"maxnreg": registers} if target.has(Feature.PTX) else {}


@triton.jit
def is_chunked(length: tl.tensor, accepted: tl.tensor, is_live: tl.tensor) -> tl.tensor:
    """Whether a chunked variant takes a sequence itself. It leaves the others to `delta_step_kernel`."""
    return (length > 1) & (accepted <= 0) & is_live


@triton.jit
def load_gate(x: Heads, token: tl.tensor, head: tl.tensor, is_token: tl.tensor) -> tl.tensor:
    return tl.load(matrix_pointers(x, token, head), is_token, 0.0)


@triton.jit
def load_rate(a_log: Vector, dt_bias: Vector, head: tl.tensor) -> tl.tuple:
    """A head's rate of decay, and its bias."""
    return tl.exp(load_at(a_log, head, head >= 0).to(tl.float32)), load_at(dt_bias, head, head >= 0).to(tl.float32)


@triton.jit
def beta_of(b: tl.tensor, is_token: tl.tensor) -> tl.tensor:
    return tl.where(is_token, tl.sigmoid(b.to(tl.float32)), 0.0)


@triton.jit
def log_decay_of(a: tl.tensor, rate: tl.tensor, bias: tl.tensor, is_token: tl.tensor) -> tl.tensor:
    x = a.to(tl.float32) + bias
    small = tl.exp(-tl.abs(x))
    # log(1 + small) would lose the slowest decays, whose error adds up over a long sequence.
    series = small * (1 - small * (0.5 - small * (1 / 3 - small * 0.25)))
    softplus = tl.maximum(x, 0.0, tl.PropagateNan.ALL) + tl.where(small < 0.03, series, tl.log(1 + small))
    return tl.where(is_token, -LOG2_E * rate * softplus, 0.0)


@triton.jit
def load_gates(
    a: Heads, b: Heads, a_log: Vector, dt_bias: Vector, token: tl.tensor, head: tl.tensor, is_token: tl.tensor
) -> tl.tuple:
    """The log2 of the decay, and beta. Both are 0 for an absent token, which then changes no state."""
    x, logit = load_gate(a, token, head, is_token), load_gate(b, token, head, is_token)
    rate, bias = load_rate(a_log, dt_bias, head)
    return log_decay_of(x, rate, bias, is_token), beta_of(logit, is_token)


@triton.jit
def inverse_norm(squares: tl.tensor) -> tl.tensor:
    return tl.rsqrt(squares + NORM_EPS)


@triton.jit
def head_row(x: Heads, token: tl.tensor, head: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Pointers to some columns of one token's head."""
    return matrix_pointers(x, token, head) + offsets_along(column, x.column_stride, x.unit)


@triton.jit
def chunk_tile(x: Heads, first: tl.tensor, head: tl.tensor, column: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Those of CHUNK tokens. The offsets within a chunk come last, as they are the same for every one."""
    rows = tl.arange(0, CHUNK).to(tl.int64)[:, None] * (x.token_stride * x.unit)
    return matrix_pointers(x, first, head) + (rows + offsets_along(column, x.column_stride, x.unit))


@triton.jit
def matrix_at(
    matrices: tl.tensor, record: tl.tensor, row: tl.tensor, column: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    """Pointers into a record's `to_state`, which `to_out` follows."""
    return matrices + record * (MATRICES * CHUNK * CHUNK) + (row * CHUNK + column)


@triton.jit
def matrix_tile(matrices: tl.tensor, record: tl.tensor, CHUNK: tl.constexpr) -> tl.tuple:
    """All of those, and a mask without the blocks that are all 0."""
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    return matrix_at(matrices, record, row, column, CHUNK), column // 16 <= row // 16


@triton.jit
def gains_at(gains: tl.tensor, record: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """A pointer to a record's CHUNK gains of the keys. Those of the queries follow, and then the decay."""
    return gains + record * (GAINS * CHUNK)


@triton.jit
def state_strip(states: Axes, slot: tl.tensor, head: tl.tensor, row: tl.tensor, sizes: Sizes) -> tl.tuple:
    """Pointers to some rows of a state, and their mask."""
    column = tl.arange(0, sizes.key_block)
    return rows_at(states, (slot, head, row), column), (row < sizes.value)[:, None] & (column < sizes.key)[None, :]
