"""The gated delta rule (Gated DeltaNet): the linear attention of Qwen3-Next and Qwen3.5."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from infernel.recurrent.sequences import PooledCall, Runs
from infernel.runtime.checks import FLOATS, check_tensor, require, require_tensor
from infernel.runtime.op import define_op

NORM_EPS = 1e-6
MAX_KEY_SIZE = 256
REFERENCE_CHUNK = 64


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    states: Tensor,
    slots: Tensor,
    *,
    query_starts: Tensor | None = None,
    has_state: Tensor | None = None,
    accepted: Tensor | None = None,
    padding_slot: int = -1,
    out: Tensor | None = None,
) -> Tensor:
    """Runs each sequence's tokens through its state, which is updated in place. For each token and value head:

        q, k = query / sqrt(sum(query**2) + 1e-6), key / sqrt(sum(key**2) + 1e-6)
        state *= exp(-exp(a_log) * softplus(a + dt_bias))
        state += outer(sigmoid(b) * (value - state @ k), k)
        out = state @ q / sqrt(key_size)

    Decodes and drafts are computed in fp32. Longer sequences go in chunks, by matrix products whose operands have at
    least the inputs' precision. Either way the state is summed in fp32, and rounded only when it is stored.

    Args:
        query: `[tokens, key_heads, key_size]`, fp16, bf16 or fp32. `key_size` is at most 256.
        key: Like `query`.
        value: `[tokens, heads, value_size]` in the same dtype. Consecutive heads share a key head.
        a: `[tokens, heads]`, in any of those dtypes, as are the next four.
        b: `[tokens, heads]`.
        a_log: `[heads]`.
        dt_bias: `[heads]`.
        states: The pool, `[slots, heads, value_size, key_size]`.
        slots: int32 or int64 `[sequences]`, or with `accepted` `[sequences, drafts]`. No two are the same, but for
            padding. A negative one is padding: that sequence touches no state, and its rows of `out` are 0.
        query_starts: `[sequences + 1]`, where each sequence's tokens start. Rows that belong to no sequence are not
            written. If absent, each has one token.
        has_state: bool `[sequences]`. Where it is False the state starts as 0, whatever the slot holds.
        accepted: `[sequences]`. Where it is above 0 the tokens are a draft: the sequence resumes from
            `slots[sequence, accepted - 1]`, and its state after token `t` goes to `slots[sequence, t]`. Where it is 0
            only `slots[sequence, 0]` is used.
        padding_slot: A further slot that marks padding. vLLM's is 0.
        out: Like `value`. Allocated if absent.
    """
    if out is None:
        require_tensor("value", value)
        out = value.new_empty(value.shape)
    _run(states, slots, query_starts, has_state, accepted, padding_slot, out, query, key, value, a, b, a_log, dt_bias)
    return out


@dataclass
class GatedDeltaRule(PooledCall):
    query: Tensor
    key: Tensor
    value: Tensor
    a: Tensor
    b: Tensor
    a_log: Tensor
    dt_bias: Tensor

    variants = (
        "infernel.recurrent.delta_sm90_kernel:HOPPER",
        "infernel.recurrent.delta_chunk_kernel:CHUNKED",
        "infernel.recurrent.delta_step_kernel:PORTABLE",
    )

    def max_drafts(self) -> int:
        return 1 if self.accepted is None else self.slots.shape[1]

    def check(self) -> None:
        check_tensor("query", self.query, FLOATS, ["tokens", "key_heads", "key_size"])
        (tokens, key_heads, key_size), dtype = self.query.shape, self.query.dtype
        require(0 < key_size <= MAX_KEY_SIZE, "query", f"have a head size from 1 to {MAX_KEY_SIZE}", key_size)
        check_tensor("key", self.key, dtype, self.query.shape)
        check_tensor("value", self.value, dtype, [tokens, "heads", "value_size"])
        _, heads, value_size = self.value.shape
        require(key_heads and heads % key_heads == 0, "value", f"have a multiple of key's {key_heads} heads", heads)
        for name, shape in ("a", [tokens, heads]), ("b", [tokens, heads]), ("a_log", [heads]), ("dt_bias", [heads]):
            check_tensor(name, getattr(self, name), FLOATS, shape)
        check_tensor("states", self.states, FLOATS, ["slots", heads, value_size, key_size])
        check_tensor("out", self.out, dtype, self.value.shape)
        self.check_sequences(*([] if self.accepted is None else ["drafts"]))
        require(self.max_drafts() > 0, "slots", "have a column", list(self.slots.shape))

    def reference(self, precision: torch.dtype) -> None:
        runs = self.begin_reference()
        is_stepped = (runs.accepted > 0) | (runs.length == 1)
        for chosen, chunk in (is_stepped, 1), (~is_stepped, REFERENCE_CHUNK):
            if chosen.any():
                self._advance(Runs(*(x[chosen] for x in runs)), chunk, precision)

    def _advance(self, runs: Runs, chunk: int, precision: torch.dtype) -> None:
        """A chunk of every sequence at a time. With chunks of one token it keeps each token's state."""
        states = self.states[runs.slot].to(precision).where(runs.has_state.view(-1, 1, 1, 1), 0)
        for first in range(0, int(runs.length.max()), chunk):
            active = runs.length > first
            position = first + torch.arange(chunk, device=states.device)
            is_token = position < runs.length[active, None]
            token = runs.start[active, None] + position * is_token
            out, states[active] = _chunk_rule(states[active], *self._inputs(token, is_token, precision))
            self.out[token[is_token]] = out.transpose(1, 2)[is_token].to(self.out.dtype)
            if chunk == 1 and first < self.max_drafts():
                slot = (self.slots if self.accepted is None else self.slots[:, first])[runs.sequence]
                kept = active & self.is_slot(slot)
                self.states[slot[kept]] = states[kept].to(self.states.dtype)
        if chunk > 1:
            self.states[runs.slot] = states.to(self.states.dtype)

    def _inputs(self, token: Tensor, is_token: Tensor, precision: torch.dtype) -> list[Tensor]:
        """q, k, v, the decay's log and beta, as `[sequences, heads, chunk, size]`. Absent tokens change no state."""
        q, k, v, a, b = (x[token].to(precision) for x in (self.query, self.key, self.value, self.a, self.b))
        group = v.shape[2] // k.shape[2]
        q, k = ((x * (x.square().sum(-1, True) + NORM_EPS).rsqrt()).repeat_interleave(group, 2) for x in (q, k))
        log_decay = -self.a_log.to(precision).exp() * F.softplus(a + self.dt_bias.to(precision), threshold=40)
        inputs = q * k.shape[-1] ** -0.5, k, v, log_decay[..., None], b.sigmoid()[..., None]
        return [x.where(is_token[..., None, None], 0).transpose(1, 2) for x in inputs]


def _chunk_rule(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> tuple[Tensor, ...]:
    """A chunk's outputs and last state. One triangular solve gives what each token adds (the UT transform)."""
    # Summed for each pair of tokens, since a difference of running sums cancels under strong decay.
    # One cumsum serves both, since that of a lone vector changes with PyTorch's deterministic mode.
    decays = log_decay.expand(*k.shape[:-1], 1 + k.shape[-2]).tril().cumsum(-2).exp()
    since_start, between = decays[..., :1], decays[..., 1:].tril()
    errors = beta * (v - since_start * (k @ state.mT))
    added = torch.linalg.solve_triangular(beta * between * (k @ k.mT), errors, upper=False, unitriangular=True)
    out = since_start * (q @ state.mT) + (between * (q @ k.mT)) @ added
    return out, since_start[..., -1:, :] * state + (added.mT * between[..., -1:, :]) @ k


_run = define_op("gated_delta_rule", GatedDeltaRule)
