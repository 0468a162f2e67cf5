"""The paged cache of a fixed set of sequences, and the description of one forward pass over it."""

from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from infernel.runtime.plan import ceil_div
from infernel.speculative.tree import DraftTree

PAGE_SIZE = 16


@dataclass
class Batch:
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    block_table: Tensor
    seq_lens: Tensor
    query_starts: Tensor | None
    """None when each sequence has one token."""
    tree_mask: Tensor | None = None


class KvCache:
    def __init__(
        self, capacities: list[int], layers: int, heads: int, head_size: int, dtype: torch.dtype, cos_sin: Tensor
    ) -> None:
        """`cos_sin` is rope's table for the positions that the cache can hold, on the cache's device."""
        self.capacities, self.cos_sin, self.device = capacities, cos_sin, cos_sin.device
        pages = torch.tensor([ceil_div(capacity, PAGE_SIZE) for capacity in capacities], device="cpu")
        owned = torch.arange(int(pages.max()), device="cpu") < pages[:, None]
        table = owned.flatten().cumsum(0).view_as(owned) - 1
        self.block_table = table.where(owned, -1).to(self.device, torch.int32)
        shape = 2, int(pages.sum()), PAGE_SIZE, heads, head_size
        self.layers = [torch.empty(shape, dtype=dtype, device=self.device).unbind() for _ in range(layers)]

    def check_room(self, lengths: list[int]) -> None:
        for sequence, (length, capacity) in enumerate(zip(lengths, self.capacities, strict=True)):
            if length > capacity:
                raise ValueError(f"the cache is full: sequence {sequence} needs {length} tokens, and has {capacity}")

    def slots(self, sequences: Tensor, positions: Tensor) -> Tensor:
        return self.block_table[sequences, positions // PAGE_SIZE].long() * PAGE_SIZE + positions % PAGE_SIZE

    def batch(self, new_tokens: list[list[int]], cached: list[int]) -> Batch:
        """Appends `new_tokens[s]`, of any length, to the `cached[s]` tokens of each sequence."""
        lengths = [start + len(new) for new, start in zip(new_tokens, cached, strict=True)]
        self.check_room(lengths)
        entries = [
            (token, sequence, start + offset)
            for sequence, (tokens, start) in enumerate(zip(new_tokens, cached, strict=True))
            for offset, token in enumerate(tokens)
        ]
        tokens, sequences, positions = torch.tensor(entries, device=self.device).T.contiguous()
        starts = [0, *accumulate(map(len, new_tokens))]
        seq_lens, query_starts = (torch.tensor(x, dtype=torch.int32, device=self.device) for x in (lengths, starts))
        return Batch(tokens, positions, self.slots(sequences, positions), self.block_table, seq_lens, query_starts)

    def tree_batch(self, tokens: list[list[int]], cached: list[int], tree: DraftTree) -> Batch:
        """Like `batch`, for the nodes of draft trees. They are stored in node order, until `keep_path`.

        It stays for 0.1.0's speculative_decoding.py. `CachedSequence.score_tree` has taken its place.
        """
        return replace(self.batch(tokens, cached), positions=tree.positions, tree_mask=tree.mask)

    def keep_path(self, batch: Batch, path: Tensor) -> None:
        """Moves one tree's accepted nodes, which are these rows of `batch`, to the places after its root."""
        sources = batch.slots[path]
        destinations = batch.slots[path[0] + torch.arange(len(path), device=self.device)]
        for layer in self.layers:
            for cache in layer:
                tokens = cache.flatten(0, 1)
                tokens[destinations] = tokens[sources]
