"""Turns a draft model's choices into a tree that the target model can score in one pass."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from infernel.runtime.bounds import Bound, Bounds
from infernel.runtime.call import Call
from infernel.runtime.checks import INDICES, check_tensor, require, require_tensor
from infernel.runtime.op import define_op


class DraftTree(NamedTuple):
    """The result of `build_tree`, whose arguments of these names describe it."""

    mask: Tensor
    positions: Tensor
    node_index: Tensor
    first_child: Tensor
    next_sibling: Tensor


def build_tree(
    parents: Tensor,
    selected: Tensor,
    seq_lens: Tensor,
    top_k: int,
    *,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    node_index: Tensor | None = None,
    first_child: Tensor | None = None,
    next_sibling: Tensor | None = None,
) -> DraftTree:
    """Links each request's selected candidates into a tree. Node 0, the root, is the last accepted token.

    Candidates are numbered in blocks of `top_k` siblings, and block 0 holds the root's children. A node whose parent
    was not selected, or that lies on a cycle, is nobody's child; for the mask and positions it hangs from the root.
    Integer tensors are int32 or int64. The last five are written, and allocated if absent.

    Args:
        parents: `[requests, blocks]`, the candidate that is each block's parent. Column 0 is not read.
        selected: `[requests, nodes - 1]`, the candidate at each node after the root.
        seq_lens: `[requests]`, the tokens before the root.
        top_k: The candidates in a block.
        mask: bool `[requests * nodes, nodes]`, true where the column is the row's node or an ancestor of it: the
            `tree_mask` of `paged_attention`. If flat, it holds one `[nodes, seq_len + nodes]` matrix for each request
            in turn, of which only the last `nodes` columns are written.
        positions: `[requests * nodes]`, the length plus each node's depth.
        node_index: `[requests, nodes]`, each node's row in the flattened batch.
        first_child: `[requests, nodes]`, the lowest child, or -1.
        next_sibling: `[requests, nodes]`, the next higher node with the same parent, or -1.
    """
    require_tensor("selected", selected)
    check_tensor("selected", selected, INDICES, ("requests", "nodes - 1"))
    requests, nodes = selected.shape[0], selected.shape[1] + 1
    tree = DraftTree(
        selected.new_empty(requests * nodes, nodes, dtype=torch.bool) if mask is None else mask,
        selected.new_empty(requests * nodes) if positions is None else positions,
        selected.new_empty(requests, nodes) if node_index is None else node_index,
        selected.new_empty(requests, nodes) if first_child is None else first_child,
        selected.new_empty(requests, nodes) if next_sibling is None else next_sibling,
    )
    _run(parents, selected, seq_lens, top_k, *tree)
    return tree


@dataclass
class BuildTree(Call):
    parents: Tensor
    selected: Tensor
    seq_lens: Tensor
    top_k: int
    mask: Tensor
    positions: Tensor
    node_index: Tensor
    first_child: Tensor
    next_sibling: Tensor

    variants = ("infernel.speculative.tree_kernel:PORTABLE",)
    writes = DraftTree._fields
    unbounded = ("parents",)  # They are only compared.

    @property
    def shape(self) -> tuple[int, int]:
        return self.selected.shape[0], self.selected.shape[1] + 1

    def check(self) -> None:
        check_tensor("selected", self.selected, INDICES, ("requests", "nodes - 1"))
        requests, nodes = self.shape
        check_tensor("parents", self.parents, INDICES, (requests, "blocks"))
        check_tensor("seq_lens", self.seq_lens, INDICES, (requests,))
        require(0 < self.top_k < 2**31, "top_k", "be positive, and below 2^31", self.top_k)
        check_tensor("mask", self.mask, torch.bool, None if self.mask.ndim == 1 else (requests * nodes, nodes))
        least = requests * nodes * nodes
        require(self.mask.numel() >= least, "mask", f"have at least {least} elements", self.mask.numel())
        check_tensor("positions", self.positions, INDICES, (requests * nodes,))
        for name in "node_index", "first_child", "next_sibling":
            check_tensor(name, getattr(self, name), INDICES, self.shape)

    def is_empty(self) -> bool:
        return not self.selected.shape[0]

    def _find_parents(self) -> Tensor:
        """-1 for the root, and where the parent was not selected."""
        block, blocks = self.selected.long() // self.top_k, self.parents.shape[1]
        wanted = torch.nn.functional.pad(self.parents, (0, 1)).gather(1, block.clamp(0, blocks))
        matches = (wanted[:, :, None] == self.selected[:, None, :]) & ((block > 0) & (block < blocks))[:, :, None]
        choices = torch.cat([(block == 0)[:, :, None], matches], 2)
        return torch.nn.functional.pad(_first_true(choices), (1, 0), value=-1)

    def bounds(self) -> Bounds:
        yield Bound("selected", self.selected, 0, max(self.parents.shape[1], 1) * self.top_k - 1, "a candidate")
        yield Bound("seq_lens", self.seq_lens, 0, None, "a length")
        if self.mask.ndim == 1:
            nodes = self.shape[1]
            room = self.mask.shape[0] // nodes - (self.seq_lens.long() + nodes).cumsum(0) + self.seq_lens
            yield Bound("seq_lens", self.seq_lens, 0, room, "the flat mask has room for no more")

    def reference(self, precision: torch.dtype) -> None:
        requests, nodes = self.shape
        node = torch.arange(nodes, device=self.selected.device)
        parent = self._find_parents()
        parent = parent.masked_fill(_ancestors(parent).diagonal(dim1=1, dim2=2), -1)
        sees = _ancestors(parent) | (node[:, None] == node)
        lengths = self.seq_lens.long()
        self.positions.copy_((lengths[:, None] + sees.sum(2) - 1).flatten())
        self.node_index.copy_(torch.arange(requests * nodes).view(requests, nodes))
        self.first_child.copy_(_first_true(parent[:, None, :] == node[:, None]))
        is_sibling = (parent[:, None, :] == parent[:, :, None]) & (parent[:, :, None] >= 0)
        self.next_sibling.copy_(_first_true(is_sibling & (node > node[:, None])))
        if self.mask.ndim == 2:
            self.mask.copy_(sees.flatten(0, 1))
            return
        widths = (lengths + nodes)[:, None, None]
        places = nodes * (widths.cumsum(0) - widths) + (node[:, None] + 1) * widths - nodes + node
        fits = (places >= 0) & (places < self.mask.shape[0])
        self.mask[places[fits]] = sees[fits]


def _first_true(flags: Tensor) -> Tensor:
    found, index = flags.max(-1)
    return index.where(found, -1)


def _ancestors(parent: Tensor) -> Tensor:
    """`[request, i, j]` says whether `j` is above `i`. A node without a parent hangs from the root."""
    nodes = parent.shape[1]
    above = torch.nn.functional.one_hot(parent.clamp(min=0), nodes).float()
    for _ in range(nodes.bit_length()):
        above = (above + above @ above).clamp(max=1)
    return above.bool()


_run = define_op("build_tree", BuildTree)
