"""One sequence and its KV cache, for decoding loops that choose their own tokens."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from infernel.models.decode_loop import prefill
from infernel.models.kv_cache import Batch
from infernel.models.language_model import LanguageModel
from infernel.runtime.checks import check_tensor, require, require_integer, require_tensor


class CachedSequence:
    """The keys and values of one sequence, which starts empty. `len` gives the number of its tokens.

    It turns tokens into logits and leaves the choice to the caller, as constrained and speculative decoding need.
    Each call runs eagerly, so for plain decoding `LanguageModel.generate` is faster.

    Args:
        model: From `load_model`. Any number of sequences can share it.
        capacity: The most tokens that it holds, counting a draft tree's nodes. At most the model's context.
    """

    def __init__(self, model: LanguageModel, capacity: int) -> None:
        self._decoder = decoder = model.decoder
        require_integer("capacity", capacity)
        require(0 < capacity <= decoder.max_positions, "capacity", f"be from 1 to {decoder.max_positions}", capacity)
        self._cache = decoder.allocate_cache([capacity])
        self._length = 0
        self._tree: tuple[Batch, Tensor] | None = None
        """The batch and mask of the tree whose nodes lie after the sequence in the cache, if any."""

    def __len__(self) -> int:
        return self._length

    def append(self, token_ids: Sequence[int]) -> Tensor:
        """Adds one or more tokens, and returns the `[vocabulary]` logits that follow the last."""
        tokens = self._checked(token_ids)
        self._tree = None
        logits = prefill(self._decoder, self._cache, [tokens], cached=[self._length])
        self._length += len(tokens)
        return logits[0]

    def truncate(self, length: int) -> None:
        """Forgets all but the first `length` tokens."""
        require_integer("length", length)
        require(0 <= length <= self._length, "length", f"be from 0 to {self._length}", length)
        self._length, self._tree = int(length), None

    def score_tree(self, token_ids: Sequence[int], mask: Tensor) -> Tensor:
        """Returns the `[nodes, vocabulary]` logits that follow each node of a draft tree, from one forward pass.

        The root follows the sequence's last token. No node joins the sequence until `keep_path`.

        Args:
            token_ids: Each node's token. The root is first, and every node comes after its parent.
            mask: bool `[nodes, nodes]`, true where the column is the row's node or an ancestor of it: the `mask` of
                `build_tree` for one request.
        """
        tokens = self._checked(token_ids)
        require_tensor("mask", mask)
        check_tensor("mask", mask, torch.bool, (len(tokens), len(tokens)))
        mask = mask.to(self._decoder.device, copy=True)
        is_tree = mask.diagonal().all() & mask[:, 0].all() & ~mask.triu(1).any()
        require(is_tree, "mask", "show each node itself and the root, and no later node", "one that does not")
        self._tree = None
        positions = self._length + mask.sum(1) - 1
        batch = replace(self._cache.batch([tokens], [self._length]), positions=positions, tree_mask=mask)
        logits = self._decoder(batch, self._cache)
        self._tree = batch, mask
        return logits

    @torch.inference_mode()  # The cache may have been made in it.
    def keep_path(self, path: Sequence[int]) -> None:
        """Adds nodes of the tree that was just scored to the sequence, with no further forward pass.

        Args:
            path: Node 0, then each next one a child of the one before: the accepted part of a verifier's `path`.
        """
        if self._tree is None:
            raise RuntimeError("keep_path must directly follow score_tree")
        batch, mask = self._tree
        nodes = _indices("path", path, len(mask))
        ancestors = [row.nonzero().flatten().tolist() for row in mask[nodes].cpu()]
        descends = ancestors == [nodes[: depth + 1] for depth in range(len(nodes))]
        require(descends, "path", "go from the root through one child after another", nodes)
        self._cache.keep_path(batch, torch.tensor(nodes, device=self._decoder.device))
        self._length, self._tree = self._length + len(nodes), None

    def _checked(self, token_ids: Sequence[int]) -> list[int]:
        tokens = _indices("token_ids", token_ids, len(self._decoder.embedding))
        self._cache.check_room([self._length + len(tokens)])
        return tokens


def _indices(name: str, values: Sequence[int], limit: int) -> list[int]:
    require(len(values), name, "have at least one element", "none")
    for value in values:
        require_integer(f"each of {name}", value)
        require(0 <= value < limit, f"each of {name}", f"be from 0 to {limit - 1}", value)
    return [*map(int, values)]
