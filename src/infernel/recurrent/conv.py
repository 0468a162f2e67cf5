"""The short causal convolution that comes before a recurrent layer."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from infernel.recurrent.sequences import PooledCall
from infernel.runtime.checks import FLOATS, check_tensor, require, require_tensor
from infernel.runtime.op import define_op

MAX_WIDTH = 8


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    states: Tensor,
    slots: Tensor,
    *,
    bias: Tensor | None = None,
    silu: bool = True,
    query_starts: Tensor | None = None,
    has_state: Tensor | None = None,
    accepted: Tensor | None = None,
    padding_slot: int = -1,
    out: Tensor | None = None,
) -> Tensor:
    """Convolves each channel over its sequence's last `width` tokens, in fp32, and rounds once.

        out[t] = silu(bias + sum(weight[:, i] * x[t - (width - 1) + i] for i in range(width)))

    The tokens before a sequence's first come from its state, which then gets the last `width - 1`, oldest first.

    Args:
        x: `[tokens, channels]`, fp16, bf16 or fp32.
        weight: `[channels, width]`, in any of those dtypes, as are `states` and `bias`. `width` is 2 to 8.
        states: The pool, `[slots, channels, width - 1]`, or `width - 2 + drafts` long for drafts of so many tokens.
            It is fastest as a transposed view, with the channels adjacent in memory.
        slots: int32 or int64 `[sequences]`, as in `gated_delta_rule`.
        bias: `[channels]`.
        silu: False leaves the activation out.
        query_starts: As in `gated_delta_rule`.
        has_state: Likewise.
        accepted: `[sequences]`. Where it is above 0 the tokens are a draft: the earlier ones are read from column
            `accepted - 1` of the state on, and the state gets the last `width - 2` of those and then the whole draft.
        padding_slot: As in `gated_delta_rule`.
        out: Like `x`, and not `x` itself. Allocated if absent.
    """
    if out is None:
        require_tensor("x", x)
        out = x.new_empty(x.shape)
    _run(states, slots, query_starts, has_state, accepted, padding_slot, out, x, weight, bias, silu)
    return out


@dataclass
class CausalConv1d(PooledCall):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    silu: bool

    variants = ("infernel.recurrent.conv_kernel:PORTABLE",)

    def max_drafts(self) -> int:
        return self.states.shape[2] - self.weight.shape[1] + 2

    def check(self) -> None:
        check_tensor("x", self.x, FLOATS, ["tokens", "channels"])
        channels = self.x.shape[1]
        check_tensor("weight", self.weight, FLOATS, [channels, "width"])
        width = self.weight.shape[1]
        require(2 <= width <= MAX_WIDTH, "weight", f"have a width from 2 to {MAX_WIDTH}", width)
        check_tensor("bias", self.bias, FLOATS, [channels])
        check_tensor("states", self.states, FLOATS, ["slots", channels, "length"])
        require(self.max_drafts() > 0, "states", f"hold at least {width - 1} tokens", self.states.shape[2])
        check_tensor("out", self.out, self.x.dtype, self.x.shape)
        self.check_sequences()

    def reference(self, precision: torch.dtype) -> None:
        runs, past = self.begin_reference(), self.weight.shape[1] - 1
        column = torch.arange(self.states.shape[2], device=self.x.device)
        history = self.states[runs.slot[:, None], :, (runs.accepted[:, None] - 1).clamp(min=0) + column[:past]]
        history = history.to(precision).where(runs.has_state.view(-1, 1, 1), 0)
        # Each sequence's history and then its tokens, one sequence after another.
        run = torch.repeat_interleave(runs.length)
        packed = runs.length.cumsum(0) - runs.length
        position = torch.arange(len(run), device=run.device) - packed[run]
        origin = packed + past * torch.arange(len(packed), device=run.device)
        token, window = runs.start[run] + position, origin[run] + position
        joined = history.new_empty(len(run) + past * len(packed), self.x.shape[1])
        joined[origin[:, None] + column[:past]], joined[window + past] = history, self.x[token].to(precision)

        total = torch.zeros_like(joined[window]) + (0 if self.bias is None else self.bias.to(precision))
        for tap, weight in enumerate(self.weight.to(precision).unbind(1)):
            total += weight * joined[window + tap]
        self.out[token] = (F.silu(total) if self.silu else total).to(self.out.dtype)
        dropped = runs.length.where(runs.accepted == 0, 1)
        run, column = (column < (past + runs.length - dropped)[:, None]).nonzero(as_tuple=True)
        self.states[runs.slot[run], :, column] = joined[(origin + dropped)[run] + column].to(self.states.dtype)


_run = define_op("causal_conv1d", CausalConv1d)
