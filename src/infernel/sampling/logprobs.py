"""The log-probabilities that an API server returns: the drawn token's and the likeliest tokens'."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.runtime.bounds import Bound, Bounds
from infernel.runtime.call import Call
from infernel.runtime.checks import INDICES, check_tensor, require, require_integer, require_tensor
from infernel.runtime.op import define_op
from infernel.sampling.filters import check_rows, possible_logits

# One program holds a group of tokens for each in its registers.
MAX_COUNT = 128


def top_logprobs(logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """`log_softmax(logits)` at each row's given token and at its `count` likeliest, in one pass over the logits.

    NaN counts as `-inf`. Among equal logits the lowest token comes first.

    Args:
        logits: `[rows, vocabulary]`, fp16, bf16 or fp32.
        tokens: int32 or int64 `[rows]`, such as `sample` draws. One outside the vocabulary has a logit of `-inf`.
        count: 0 to 128, and at most the vocabulary.

    Returns:
        ids: int64 `[rows, 1 + count]`: the given token, and then the likeliest in falling order.
        logprobs: fp32 `[rows, 1 + count]`, those tokens' log-probabilities.
        ranks: int64 `[rows]`, how many tokens are at least as likely as the given one, itself included.
    """
    require_tensor("logits", logits)
    require_integer("count", count)
    require(0 <= count <= MAX_COUNT, "count", f"be 0 to {MAX_COUNT}", count)
    ids = logits.new_empty((*logits.shape[:1], 1 + count), dtype=torch.int64)
    logprobs, ranks = torch.empty_like(ids, dtype=torch.float32), ids.new_empty(logits.shape[:1])
    _run(logits, tokens, ids, logprobs, ranks)
    return ids, logprobs, ranks


@dataclass
class TopLogprobs(Call):
    logits: Tensor
    tokens: Tensor
    ids: Tensor
    logprobs: Tensor
    ranks: Tensor

    variants = ("infernel.sampling.logprobs_kernel:PORTABLE",)
    writes = ("ids", "logprobs", "ranks")

    @property
    def count(self) -> int:
        return self.ids.shape[1] - 1

    def check(self) -> None:
        check_rows("logits", self.logits)
        rows, width = self.logits.shape
        check_tensor("tokens", self.tokens, INDICES, (rows,))
        check_tensor("ids", self.ids, torch.int64, (rows, "1 + count"))
        most = min(width, MAX_COUNT)
        require(0 <= self.count <= most, "count", f"be 0 to {most}", self.count)
        check_tensor("logprobs", self.logprobs, torch.float32, self.ids.shape)
        check_tensor("ranks", self.ranks, torch.int64, (rows,))
        for name in self.writes:
            require(getattr(self, name).is_contiguous(), name, "be contiguous", "a strided view")

    def bounds(self) -> Bounds:
        last = self.logits.shape[1] - 1
        yield Bound("tokens", self.tokens, None, last, "a token of the vocabulary, or negative for padding")

    def reference(self, precision: torch.dtype) -> None:
        logits = possible_logits(self.logits, precision)
        likeliest = logits.argsort(descending=True, stable=True)[:, : self.count]
        ids = torch.cat([self.tokens[:, None], likeliest], 1)
        inside = ids.clamp(0, logits.shape[1] - 1)
        chosen = logits.gather(1, inside).where(inside == ids, -torch.inf)
        self.ids.copy_(ids)
        # On a CPU, `log_softmax` adds up a long row less accurately.
        row_max = logits.amax(1, keepdim=True)
        logprobs = chosen - row_max - (logits - row_max).logsumexp(1, keepdim=True)
        self.logprobs.copy_(logprobs.where(chosen.isfinite(), -torch.inf))
        self.ranks.copy_((logits >= chosen[:, :1]).sum(1))

    def is_empty(self) -> bool:
        return not self.logits.shape[0]


_run = define_op("top_logprobs", TopLogprobs)
