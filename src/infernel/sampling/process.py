"""What a request asks to have done to its logits before the draw: token lists, a bias and penalties."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from infernel.runtime.bounds import Bound, Bounds
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, INDICES, check_tensor, require, require_tensor
from infernel.runtime.op import define_op
from infernel.runtime.plan import ceil_div
from infernel.sampling.bitmask import forbidden_tokens
from infernel.sampling.filters import as_column, check_rows
from infernel.sampling.requests import by_request, count_requests, gather_by_request, request_bounds

LISTS = "allowed", "banned", "bias"
# Each with the number that turns it off.
PENALTIES = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}


def process_logits(
    logits: Tensor,
    *,
    requests: Tensor | None = None,
    allowed_tokens: Tensor | None = None,
    allowed_lens: Tensor | None = None,
    banned_tokens: Tensor | None = None,
    banned_lens: Tensor | None = None,
    bias_tokens: Tensor | None = None,
    bias_lens: Tensor | None = None,
    bias: Tensor | None = None,
    repetition_penalty: Tensor | float = 1.0,
    frequency_penalty: Tensor | float = 0.0,
    presence_penalty: Tensor | float = 0.0,
    output_counts: Tensor | None = None,
    prompt_mask: Tensor | None = None,
) -> Tensor:
    """Returns an fp32 copy of the logits with each request's token lists, bias and penalties applied, in one pass.

        x = (logit if the token is allowed and not banned else -inf) + bias
        x = x / repetition_penalty if x > 0 else x * repetition_penalty, for a token of the prompt or the output
        x = x - frequency_penalty * count - presence_penalty * (count > 0)

    Every tensor after `requests` has an entry for each request. A penalty may also be a number or a scalar tensor.
    Listed tokens outside the vocabulary are skipped.

    Args:
        logits: `[rows, vocabulary]`, fp16, bf16 or fp32.
        requests: int32 or int64 `[rows]`, each row's request. If absent, row `r` is request `r`. A row whose
            request is negative or past the tensors is only copied.
        allowed_tokens: int32 or int64 `[requests, longest]`. An empty list allows every token.
        allowed_lens: int32 or int64 `[requests]`, how many of each row of `allowed_tokens` count.
        banned_tokens: Like `allowed_tokens`.
        banned_lens: Likewise.
        bias_tokens: Likewise. A token that is listed twice gets both values, in either order.
        bias_lens: Likewise.
        bias: Like `bias_tokens`, in fp16, bf16 or fp32: what to add to each of them.
        repetition_penalty: Above 0, and off at 1.
        frequency_penalty: Off at 0.
        presence_penalty: Off at 0.
        output_counts: int32 `[requests, vocabulary]`, how often each token has been generated. Any penalty needs
            it. It is not read for a request whose penalties are all off.
        prompt_mask: int32 `[requests, ceil(vocabulary / 32)]`. Bit `v % 32` of word `v // 32` is 1 if token `v` is in
            the prompt. If absent, the prompt does not count as repeated.
    """
    require_tensor("logits", logits)
    out = logits.new_empty(logits.shape, dtype=torch.float32)
    _run(
        *(logits, out, requests, allowed_tokens, allowed_lens, banned_tokens, banned_lens, bias_tokens, bias_lens),
        *(bias, repetition_penalty, frequency_penalty, presence_penalty, output_counts, prompt_mask),
    )
    return out


@dataclass
class ProcessLogits(Call):
    logits: Tensor
    out: Tensor
    """It must not overlap `logits`."""
    requests: Tensor | None
    allowed_tokens: Tensor | None
    allowed_lens: Tensor | None
    banned_tokens: Tensor | None
    banned_lens: Tensor | None
    bias_tokens: Tensor | None
    bias_lens: Tensor | None
    bias: Tensor | None
    repetition_penalty: Tensor | float
    frequency_penalty: Tensor | float
    presence_penalty: Tensor | float
    output_counts: Tensor | None
    prompt_mask: Tensor | None

    variants = ("infernel.sampling.process_kernel:PORTABLE",)
    writes = ("out",)
    unbounded = ("output_counts", "prompt_mask")

    def request_tensors(self) -> dict[str, Tensor]:
        return by_request(**{name: x for name, x in vars(self).items() if name not in ("logits", "out", "requests")})

    def request_count(self) -> int:
        return count_requests(self.request_tensors(), self.requests, self.logits.shape[0])

    def token_list(self, kind: str) -> tuple[Tensor, Tensor] | None:
        tokens = getattr(self, f"{kind}_tokens")
        return None if tokens is None else (tokens, getattr(self, f"{kind}_lens"))

    def check(self) -> None:
        check_rows("logits", self.logits)
        rows, width = self.logits.shape
        check_tensor("out", self.out, torch.float32, (rows, width))
        check_tensor("requests", self.requests, INDICES, (rows,))
        count = self.request_count()
        for kind in LISTS:
            self._check_together(f"{kind}_tokens", f"{kind}_lens")
            check_tensor(f"{kind}_tokens", getattr(self, f"{kind}_tokens"), INDICES, (count, "longest"))
            check_tensor(f"{kind}_lens", getattr(self, f"{kind}_lens"), INDICES, (count,))
        self._check_together("bias_tokens", "bias")
        if self.bias_tokens is not None:
            check_tensor("bias", self.bias, FLOATS, self.bias_tokens.shape)
        for name, off in PENALTIES.items():
            penalty = getattr(self, name)
            if isinstance(penalty, Tensor):
                check_tensor(name, penalty, FLOATS, (count,) if penalty.ndim else ())
            else:
                require(math.isfinite(penalty), name, "be finite", penalty)
            if isinstance(penalty, Tensor) or penalty != off:
                require(self.output_counts is not None, name, "come with output_counts", None)
        if not isinstance(self.repetition_penalty, Tensor):
            require(self.repetition_penalty > 0, "repetition_penalty", "be above 0", self.repetition_penalty)
        check_tensor("output_counts", self.output_counts, torch.int32, (count, width))
        check_tensor("prompt_mask", self.prompt_mask, torch.int32, (count, ceil_div(width, 32)))

    def _check_together(self, first: str, second: str) -> None:
        for name, needed in (first, second), (second, first):
            require(getattr(self, name) is None or getattr(self, needed) is not None, name, f"come with {needed}", None)

    def bounds(self) -> Bounds:
        yield from request_bounds(self.request_tensors(), self.requests)
        request = torch.arange(self.request_count(), device=self.logits.device)
        is_used = torch.isin(request, request if self.requests is None else self.requests)
        for kind in LISTS:
            if listed := self.token_list(kind):
                tokens, lens = listed
                yield Bound(f"{kind}_lens", lens, 0, tokens.shape[1], f"{kind}_tokens has room for no more", is_used)
                used = _in_list(tokens, lens) & is_used[:, None]
                yield Bound(f"{kind}_tokens", tokens, 0, self.logits.shape[1] - 1, "a token of the vocabulary", used)

    def reference(self, precision: torch.dtype) -> None:
        call = self
        if self.requests is not None:
            call = replace(self, **gather_by_request(self.request_tensors(), self.requests))
        x = call._penalised(call._edited(self.logits.to(precision, copy=True)))
        if self.requests is not None:
            x = x.where(((self.requests >= 0) & (self.requests < self.request_count()))[:, None], self.logits)
        self.out.copy_(x)

    def _edited(self, x: Tensor) -> Tensor:
        if allowed := self.token_list("allowed"):
            x.masked_fill_((_spread(*allowed, 1, x) == 0) & (allowed[1] > 0)[:, None], -torch.inf)
        if biased := self.token_list("bias"):
            assert self.bias is not None
            x += _spread(*biased, self.bias, x)
        if banned := self.token_list("banned"):
            x.masked_fill_(_spread(*banned, 1, x) > 0, -torch.inf)
        return x

    def _penalised(self, x: Tensor) -> Tensor:
        if self.output_counts is None:
            return x
        repetition, frequency, presence = (as_column(getattr(self, name), x) for name in PENALTIES)
        is_seen = in_output = self.output_counts > 0
        if self.prompt_mask is not None:
            is_seen = in_output | ~forbidden_tokens(self.prompt_mask, x.shape[1])
        x = torch.where(is_seen, torch.where(x > 0, x / repetition, x * repetition), x)
        return torch.where(in_output, x - (frequency * self.output_counts + presence), x)

    def is_empty(self) -> bool:
        return not self.logits.shape[0]


def _in_list(tokens: Tensor, lens: Tensor) -> Tensor:
    return torch.arange(tokens.shape[1], device=tokens.device) < lens[:, None]


def _spread(tokens: Tensor, lens: Tensor, values: Tensor | int, like: Tensor) -> Tensor:
    """The sum of the values that each row lists for each token."""
    counts = _in_list(tokens, lens) & (tokens >= 0) & (tokens < like.shape[1])
    added = torch.where(counts, values, 0).to(like.dtype)
    return torch.zeros_like(like).scatter_add_(1, tokens.where(counts, 0).long(), added)


_run = define_op("process_logits", ProcessLogits)
