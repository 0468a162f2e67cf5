"""The token bitmask of grammar-guided decoding."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.runtime.bounds import Bound, Bounds
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, INDICES, check_tensor, require, require_integer
from infernel.runtime.op import define_op


def apply_token_bitmask(
    logits: Tensor, bitmask: Tensor, rows: Tensor | None = None, *, vocab_size: int | None = None
) -> None:
    """Overwrites the logits of forbidden tokens with `-inf`.

        allowed[r, v] = bitmask[r, v // 32] >> v % 32 & 1

    Args:
        logits: `[rows, vocabulary]`, fp16, bf16 or fp32. Columns past the mask's last word stay as they are.
        bitmask: int32 `[rows, words]`, as xgrammar and llguidance write it.
        rows: int32 or int64, the rows to mask; all if absent. Each indexes both tensors, which may then differ in
            length, and is skipped if either lacks it.
        vocab_size: The true vocabulary, if `logits` are padded. Columns from there on are forbidden, whatever the mask.
    """
    _run(logits, bitmask, rows, vocab_size)


def check_vocab_size(vocab_size: int) -> None:
    require_integer("vocab_size", vocab_size)
    require(vocab_size > 0, "vocab_size", "be positive", vocab_size)


def forbidden_tokens(bitmask: Tensor, width: int) -> Tensor:
    shifts = torch.arange(32, dtype=torch.int32, device=bitmask.device)
    forbidden = (bitmask[:, :, None] >> shifts & 1 == 0).flatten(1)[:, :width]
    return torch.nn.functional.pad(forbidden, (0, width - forbidden.shape[1]))


@dataclass
class ApplyTokenBitmask(Call):
    logits: Tensor
    bitmask: Tensor
    rows: Tensor | None
    vocab_size: int | None = None

    variants = ("infernel.sampling.bitmask_kernel:PORTABLE",)
    writes = ("logits",)
    unbounded = ("bitmask",)

    def check(self) -> None:
        check_tensor("logits", self.logits, FLOATS, ("rows", "vocabulary"))
        check_tensor(
            "bitmask", self.bitmask, torch.int32, (self.logits.shape[0] if self.rows is None else "rows", "words")
        )
        check_tensor("rows", self.rows, INDICES, ("count",))
        if self.vocab_size is not None:
            check_vocab_size(self.vocab_size)

    def is_empty(self) -> bool:
        return not (self.logits.numel() and self.row_count)

    @property
    def row_count(self) -> int:
        """The rows that are asked for."""
        return (self.logits if self.rows is None else self.rows).shape[0]

    def first_padding(self) -> int | None:
        return self.vocab_size if self.vocab_size is not None and self.vocab_size < self.logits.shape[1] else None

    def bounds(self) -> Bounds:
        last = min(self.logits.shape[0], self.bitmask.shape[0]) - 1
        yield Bound("rows", self.rows, None, last, "a row of logits and of bitmask, or negative for padding")

    def reference(self, precision: torch.dtype) -> None:
        count = min(self.logits.shape[0], self.bitmask.shape[0])
        forbidden = forbidden_tokens(self.bitmask[:count], self.logits.shape[1])
        if self.first_padding() is not None:
            forbidden[:, self.vocab_size :] = True
        if self.rows is not None:
            forbidden &= torch.isin(torch.arange(count, device=self.rows.device), self.rows)[:, None]
        self.logits[:count].masked_fill_(forbidden, -torch.inf)


_run = define_op("apply_token_bitmask", ApplyTokenBitmask)
