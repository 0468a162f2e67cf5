"""Lightning attention's decode step: linear attention with a decaying state."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, check_tensor, require_tensor
from infernel.runtime.formats import round_in_range
from infernel.runtime.op import define_op


def lightning_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    slopes: Tensor,
    *,
    new_state: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Adds one token of each sequence to its state, and reads the state with the query.

        new_state = exp(-slopes[head]) * state + outer(key, value)
        out = query @ new_state

    The outer product is rounded to the inputs' dtype, as in MiniMax-Text-01, unless it lies outside that dtype's
    normal range. The rest is fp32, rounded once.

    Args:
        query: `[sequences, heads, key_size]`, fp16, bf16 or fp32.
        key: Like `query`.
        value: `[sequences, heads, value_size]` in the same dtype.
        state: fp32 `[sequences, heads, key_size, value_size]`.
        slopes: fp32 `[heads]`.
        new_state: Like `state`. If absent, `state` is overwritten.
        out: Like `value`. Allocated if absent.
    """
    if out is None:
        require_tensor("value", value)
        out = torch.empty_like(value)
    _run(query, key, value, state, slopes, state if new_state is None else new_state, out)
    return out


@dataclass
class LightningAttention(Call):
    query: Tensor
    key: Tensor
    value: Tensor
    state: Tensor
    slopes: Tensor
    new_state: Tensor
    out: Tensor

    variants = ("infernel.recurrent.lightning_kernel:PORTABLE",)
    writes = ("new_state", "out")

    def is_empty(self) -> bool:
        return not self.out.numel()

    def check(self) -> None:
        check_tensor("query", self.query, FLOATS, ["sequences", "heads", "key_size"])
        shape, dtype = self.query.shape, self.query.dtype
        check_tensor("key", self.key, dtype, shape)
        check_tensor("value", self.value, dtype, [*shape[:2], "value_size"])
        check_tensor("state", self.state, torch.float32, [*shape, self.value.shape[2]])
        check_tensor("slopes", self.slopes, torch.float32, shape[1:2])
        check_tensor("new_state", self.new_state, torch.float32, self.state.shape)
        check_tensor("out", self.out, dtype, self.value.shape)

    def reference(self, precision: torch.dtype) -> None:
        decay = self.slopes.to(precision).neg().exp().view(-1, 1, 1)
        outer = self.key.float()[..., None] * self.value[:, :, None]
        state = decay * self.state + round_in_range(outer, self.key.dtype)
        self.out.copy_((self.query.to(precision)[:, :, None] @ state)[:, :, 0])
        self.new_state.copy_(state)


_run = define_op("lightning_attention", LightningAttention)
