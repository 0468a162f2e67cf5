"""Gathering each token's row of the rope tables."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.runtime.bounds import Bound, Bounds
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, INDICES, check_tensor, require
from infernel.runtime.op import define_op


def gather_cos_sin(
    cos_table: Tensor, sin_table: Tensor, seq_lens: Tensor, cos: Tensor, sin: Tensor, *, prompts: bool = False
) -> None:
    """Copies each token's row of both tables, bit for bit, for `apply_rope` without positions.

    Token `s` is the last of sequence `s`, so it gets row `seq_lens[s] - 1`. A token is skipped if the tables lack
    its row, and rows of `cos` and `sin` past the last token are not written.

    Args:
        cos_table: `[max_positions, width]`, fp16, bf16 or fp32.
        sin_table: Like `cos_table`.
        seq_lens: `[sequences]`, int32 or int64, none negative.
        cos: `[tokens, width]` in the tables' dtype.
        sin: Like `cos`.
        prompts: The tokens are whole sequences, end to end: lengths 2 and 3 give rows 0, 1, 0, 1, 2.
    """
    _run(cos_table, sin_table, seq_lens, cos, sin, prompts)


@dataclass
class GatherCosSin(Call):
    cos_table: Tensor
    sin_table: Tensor
    seq_lens: Tensor
    cos: Tensor
    sin: Tensor
    prompts: bool

    variants = ("infernel.compat._ops.cos_sin_kernel:PORTABLE",)
    writes = ("cos", "sin")

    def tokens(self) -> int:
        return (self.cos if self.prompts else self.seq_lens).shape[0]

    def check(self) -> None:
        check_tensor("cos_table", self.cos_table, FLOATS, ["max_positions", "width"])
        dtype = self.cos_table.dtype
        check_tensor("sin_table", self.sin_table, dtype, self.cos_table.shape)
        check_tensor("seq_lens", self.seq_lens, INDICES, ["sequences"])
        check_tensor("cos", self.cos, dtype, ["tokens", self.cos_table.shape[1]])
        check_tensor("sin", self.sin, dtype, self.cos.shape)
        count = self.seq_lens.shape[0]
        require(
            self.prompts or self.cos.shape[0] >= count,
            "cos",
            f"have a row for each of {count} sequences",
            self.cos.shape[0],
        )

    def bounds(self) -> Bounds:
        yield Bound("seq_lens", self.seq_lens, 0, self.cos_table.shape[0], "the tables' rows")
        if self.prompts:
            room = self.cos.shape[0] - self.seq_lens.cumsum(0) + self.seq_lens
            yield Bound("seq_lens", self.seq_lens, 0, room, "the rows that are left of cos")

    def reference(self, precision: torch.dtype) -> None:
        lengths = self.seq_lens.long()
        position = lengths - 1
        if self.prompts:
            starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)[: self.cos.shape[0]]
            position = torch.arange(len(starts), device=starts.device) - starts
        token = ((position >= 0) & (position < self.cos_table.shape[0])).nonzero().view(-1)
        self.cos[token], self.sin[token] = self.cos_table[position[token]], self.sin_table[position[token]]

    def is_empty(self) -> bool:
        return not self.tokens()


_run = define_op("gather_cos_sin", GatherCosSin)
