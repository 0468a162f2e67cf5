"""A batch of packed sequences whose states live in a pool: what the delta rule and the convolution share."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from infernel.runtime.bounds import Bound, Bounds, ascending
from infernel.runtime.call import Call
from infernel.runtime.checks import INDICES, check_tensor, require


class Runs(NamedTuple):
    """For the references: the sequences that have tokens and a state, with an entry for each."""

    sequence: Tensor
    start: Tensor
    length: Tensor
    slot: Tensor
    has_state: Tensor
    accepted: Tensor


@dataclass
class PooledCall(Call):
    states: Tensor
    slots: Tensor
    query_starts: Tensor | None
    has_state: Tensor | None
    accepted: Tensor | None
    padding_slot: int
    out: Tensor

    writes = ("states", "out")

    @abstractmethod
    def max_drafts(self) -> int:
        """The most tokens of a sequence after each of which a state can be kept."""

    def is_empty(self) -> bool:
        return not (self.out.numel() and self.slots.shape[0])

    def check_sequences(self, *columns: str) -> None:
        sequences = self.out.shape[0] if self.query_starts is None else "sequences"
        check_tensor("slots", self.slots, INDICES, [sequences, *columns])
        check_tensor("query_starts", self.query_starts, INDICES, [self.slots.shape[0] + 1])
        check_tensor("has_state", self.has_state, torch.bool, self.slots.shape[:1])
        check_tensor("accepted", self.accepted, INDICES, self.slots.shape[:1])
        require(-1 <= self.padding_slot < 2**31, "padding_slot", "be a slot or -1", self.padding_slot)

    def bounds(self) -> Bounds:
        count, drafts = self.states.shape[0], self.max_drafts()
        yield Bound("slots", self.slots, None, count - 1, f"states has {count} slots")
        yield from ascending("query_starts", self.query_starts, self.out.shape[0], "out")
        yield Bound("accepted", self.accepted, 0, drafts, f"states are kept for {drafts} draft tokens")
        if self.accepted is not None and self.query_starts is not None:
            ends = self.query_starts.roll(1) + drafts
            is_draft = torch.nn.functional.pad(self.accepted > 0, (1, 0))
            yield Bound("query_starts", self.query_starts, None, ends, f"a draft has at most {drafts} tokens", is_draft)

    def is_slot(self, slot: Tensor) -> Tensor:
        return (slot >= 0) & (slot < self.states.shape[0]) & (slot != self.padding_slot)

    def begin_reference(self) -> Runs:
        """Zeroes the rows of `out` that belong to a sequence, and lists those that are not padding."""
        index = torch.arange(self.slots.shape[0], device=self.slots.device)
        starts = torch.arange(len(index) + 1, device=index.device) if self.query_starts is None else self.query_starts
        starts = starts.long()
        self.out[int(starts[0]) : int(starts[-1])] = 0
        accepted = torch.zeros_like(index) if self.accepted is None else self.accepted.long()
        slot = self.slots if self.slots.ndim == 1 else self.slots[index, (accepted - 1).clamp(min=0)]
        has_state = index >= 0 if self.has_state is None else self.has_state
        is_live = self.is_slot(slot) & (starts.diff() > 0)
        return Runs(*(x[is_live] for x in (index, starts[:-1], starts.diff(), slot.long(), has_state, accepted)))
