"""Moving a decode batch on by one token, without the host."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.runtime.bounds import Bound, Bounds
from infernel.runtime.call import Call
from infernel.runtime.checks import INDICES, check_tensor, require
from infernel.runtime.op import define_op


def advance_step(
    sampled: Tensor,
    tokens: Tensor,
    positions: Tensor,
    seq_lens: Tensor,
    slots: Tensor,
    block_table: Tensor,
    page_size: int,
) -> None:
    """Overwrites a decode step's inputs with the next step's. With `n` the old `seq_lens[s]`:

        tokens[s], positions[s], seq_lens[s] = sampled[s], n, n + 1
        slots[s] = block_table[s, n // page_size] * page_size + n % page_size

    Sequences past the last sampled token are padding: they get token 0, position 0 and slot -1, and keep their
    length. The slot is also -1 if the table has no entry for the position, or a negative one.

    Args:
        sampled: `[live sequences]`. This and every other tensor is int32 or int64.
        tokens: `[sequences]`.
        positions: `[sequences]`.
        seq_lens: `[sequences]`.
        slots: `[sequences]`, for `write_cache`.
        block_table: `[sequences, max_blocks]`.
        page_size: The slots in a block.
    """
    _run(sampled, tokens, positions, seq_lens, slots, block_table, page_size)


@dataclass
class AdvanceStep(Call):
    sampled: Tensor
    tokens: Tensor
    positions: Tensor
    seq_lens: Tensor
    slots: Tensor
    block_table: Tensor
    page_size: int

    variants = ("infernel.cache.step_kernel:PORTABLE",)
    writes = ("tokens", "positions", "seq_lens", "slots")
    unbounded = ("block_table",)  # It is only copied from, and the cache is not known here.

    def check(self) -> None:
        check_tensor("seq_lens", self.seq_lens, INDICES, ["sequences"])
        count = self.seq_lens.shape[0]
        for name in "tokens", "positions", "slots":
            check_tensor(name, getattr(self, name), INDICES, [count])
        check_tensor("block_table", self.block_table, INDICES, [count, "max_blocks"])
        check_tensor("sampled", self.sampled, INDICES, ["live_sequences"])
        require(self.sampled.shape[0] <= count, "sampled", f"have up to {count} tokens", self.sampled.shape[0])
        require(self.page_size > 0, "page_size", "be positive", self.page_size)

    def bounds(self) -> Bounds:
        yield Bound("sampled", self.sampled, 0, None, "a token id")
        last = self.block_table.shape[1] * self.page_size - 1
        yield Bound(
            "seq_lens", self.seq_lens[: self.sampled.shape[0]], 0, last, "the block table needs room for one more"
        )

    def reference(self, precision: torch.dtype) -> None:
        live = self.sampled.shape[0]
        position = self.seq_lens[:live].to(torch.int64, copy=True)
        page, block = position // self.page_size, torch.full_like(position, -1)
        known = (page >= 0) & (page < self.block_table.shape[1])
        block[known] = self.block_table[known.nonzero().view(-1), page[known]].long()
        slot = (block * self.page_size + position % self.page_size).masked_fill_(block < 0, -1)
        updates = (self.tokens, self.sampled.clone(), 0), (self.positions, position, 0), (self.slots, slot, -1)
        for target, values, padding in updates:
            target[:live], target[live:] = values, padding
        self.seq_lens[:live] += 1

    def is_empty(self) -> bool:
        return not self.seq_lens.shape[0]


_run = define_op("advance_step", AdvanceStep)
