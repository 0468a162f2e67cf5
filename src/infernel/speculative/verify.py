"""Finds the path through each draft tree that the target model accepts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from infernel.runtime.bounds import Bound, Bounds
from infernel.runtime.call import Call
from infernel.runtime.checks import INDICES, check_tensor, require, require_tensor
from infernel.runtime.op import define_op
from infernel.sampling.draw import draw
from infernel.sampling.filters import MAX_VOCABULARY

MIN_THRESHOLD = 1e-9


class Verdict(NamedTuple):
    """The result of a tree's verification. Request `r` gains the tokens `tokens[path[r, : accepted[r] + 1]]`."""

    tokens: Tensor
    path: Tensor
    accepted: Tensor


def verify_tree_greedy(
    candidates: Tensor,
    node_index: Tensor,
    first_child: Tensor,
    next_sibling: Tensor,
    target_tokens: Tensor,
    *,
    tokens: Tensor | None = None,
    path: Tensor | None = None,
    accepted: Tensor | None = None,
) -> Verdict:
    """Descends from each root, to the first child that holds the target model's token, until there is none.

    All tensors are int32 or int64. The last three are written only along the path, and are allocated as -1 if absent.
    A link out of range counts as -1, and at most `nodes` children of a node are tried.

    Args:
        candidates: `[requests, nodes]`, each node's token.
        node_index: From `build_tree`.
        first_child: From `build_tree`.
        next_sibling: From `build_tree`.
        target_tokens: `[requests, nodes]`, the target model's choice after each node. It is read flat, through
            `node_index`.
        tokens: `[requests * nodes]` or longer. At the `node_index` of each node on the path, the token that follows it.
        path: `[requests, steps]`, the `node_index` of the root and the accepted nodes. Its width limits the walk.
        accepted: `[requests]`, the number of accepted nodes, without the root.
    """
    verdict = _allocate(candidates, tokens, path, accepted)
    _run_greedy(candidates, node_index, first_child, next_sibling, *verdict, target_tokens)
    return verdict


def verify_tree_sampling(
    candidates: Tensor,
    node_index: Tensor,
    first_child: Tensor,
    next_sibling: Tensor,
    target_probs: Tensor,
    rejected_probs: Tensor,
    uniforms: Tensor,
    final_uniforms: Tensor,
    *,
    threshold_single: float = 1.0,
    threshold_sum: float = 1.0,
    tokens: Tensor | None = None,
    path: Tensor | None = None,
    accepted: Tensor | None = None,
) -> Verdict:
    """Walks like `verify_tree_greedy`, so that the tokens follow the target's distribution if siblings differ.

    With `q` a child's probability at its parent, and `total` the sum of `q` over those tried so far, it passes if

        (uniforms[parent] <= total / threshold_sum and q > 0) or q >= threshold_single

    The last token is drawn from `max(target_probs - rejected_probs, 0)` at the last node, or from `target_probs` if
    `path` is full. If that is all zero it is the likeliest token. The other arguments are `verify_tree_greedy`'s.

    Args:
        target_probs: fp32 `[requests, nodes, vocabulary]`, the target's distribution after each node.
        rejected_probs: Like it, and zero on entry. Receives `q` for each child that fails.
        uniforms: fp32 `[requests, nodes]`, in `[0, 1)`.
        final_uniforms: fp32 `[requests]`, for the last token.
        threshold_single: From 0 to 1. Below 1 it accepts more, and biases the result.
        threshold_sum: Likewise.
    """
    verdict = _allocate(candidates, tokens, path, accepted)
    walk = candidates, node_index, first_child, next_sibling, *verdict
    _run_sampling(*walk, target_probs, rejected_probs, uniforms, final_uniforms, threshold_single, threshold_sum)
    return verdict


def _allocate(candidates: Tensor, tokens: Tensor | None, path: Tensor | None, accepted: Tensor | None) -> Verdict:
    require_tensor("candidates", candidates)
    return Verdict(
        candidates.new_full((candidates.numel(),), -1) if tokens is None else tokens,
        candidates.new_full(candidates.shape, -1) if path is None else path,
        candidates.new_empty(candidates.shape[:1]) if accepted is None else accepted,
    )


@dataclass
class TreeWalk(Call):
    """What the two verifiers share."""

    candidates: Tensor
    node_index: Tensor
    first_child: Tensor
    next_sibling: Tensor
    tokens: Tensor
    path: Tensor
    accepted: Tensor

    def check(self) -> None:
        check_tensor("candidates", self.candidates, INDICES, ("requests", "nodes"))
        requests, nodes = self.candidates.shape
        require(nodes, "candidates", "have a column for the root", "none")
        for name in "node_index", "first_child", "next_sibling":
            check_tensor(name, getattr(self, name), INDICES, (requests, nodes))
        check_tensor("tokens", self.tokens, INDICES, ("nodes",))
        least = requests * nodes
        require(self.tokens.shape[0] >= least, "tokens", f"have at least {least} elements", self.tokens.shape[0])
        check_tensor("path", self.path, INDICES, (requests, "steps"))
        require(self.path.shape[1], "path", "have a column for the root", "none")
        check_tensor("accepted", self.accepted, INDICES, (requests,))

    def bounds(self) -> Bounds:
        yield Bound("node_index", self.node_index, 0, self.tokens.shape[0] - 1, "a place in tokens")
        for name in "first_child", "next_sibling":
            yield Bound(name, getattr(self, name), -1, self.candidates.shape[1] - 1, "a node, or -1")

    def is_empty(self) -> bool:
        return not self.candidates.shape[0]

    def walk(self, test: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]) -> Tensor:
        """Returns the last nodes. `test` takes some requests, their nodes, children's tokens and children tried."""
        requests, nodes = self.candidates.shape
        every = torch.arange(requests, device=self.candidates.device)
        node, depth, tried = every.new_zeros(3, requests)
        child = self.first_child[:, 0].to(torch.int64, copy=True)
        self.path[:, 0] = self.node_index[:, 0]
        while len(live := every[(child >= 0) & (child < nodes) & (depth < self.path.shape[1] - 1) & (tried < nodes)]):
            token = self.candidates[live, child[live]]
            passes = test(live, node[live], token, tried[live])
            passed, failed = live[passes], live[~passes]
            self.emit(passed, node[passed], token[passes])
            node[passed], depth[passed], tried[passed] = child[passed], depth[passed] + 1, 0
            self.path[passed, depth[passed]] = self.node_index[passed, node[passed]].to(self.path.dtype)
            child[passed] = self.first_child[passed, node[passed]].long()
            child[failed], tried[failed] = self.next_sibling[failed, child[failed]].long(), tried[failed] + 1
        self.accepted.copy_(depth)
        return node

    def emit(self, requests: Tensor, nodes: Tensor, tokens: Tensor) -> None:
        index = self.node_index[requests, nodes]
        fits = (index >= 0) & (index < self.tokens.shape[0])
        self.tokens[index[fits]] = tokens[fits].to(self.tokens.dtype)


@dataclass
class VerifyTreeGreedy(TreeWalk):
    target_tokens: Tensor

    variants = ("infernel.speculative.walk_kernel:PORTABLE",)
    writes = Verdict._fields
    unbounded = ("candidates", "target_tokens")  # They are only compared and copied.

    def check(self) -> None:
        super().check()
        check_tensor("target_tokens", self.target_tokens, INDICES, self.candidates.shape)

    def bounds(self) -> Bounds:
        yield Bound("node_index", self.node_index, 0, self.target_tokens.numel() - 1, "a place in target_tokens")
        yield from super().bounds()

    def reference(self, precision: torch.dtype) -> None:
        fits = (self.node_index >= 0) & (self.node_index < self.target_tokens.numel())
        targets = self.target_tokens.flatten()[self.node_index * fits].where(fits, -1)
        last = self.walk(lambda requests, nodes, tokens, tried: tokens == targets[requests, nodes])
        every = torch.arange(len(last), device=last.device)
        self.emit(every, last, targets[every, last])


@dataclass
class VerifyTreeSampling(TreeWalk):
    target_probs: Tensor
    rejected_probs: Tensor
    uniforms: Tensor
    final_uniforms: Tensor
    threshold_single: float
    threshold_sum: float

    variants = ("infernel.speculative.residual_kernel:PORTABLE",)
    writes = (*Verdict._fields, "rejected_probs")

    def check(self) -> None:
        super().check()
        check_tensor("target_probs", self.target_probs, torch.float32, (*self.candidates.shape, "vocabulary"))
        width = self.target_probs.shape[2]
        require(0 < width <= MAX_VOCABULARY, "target_probs", f"have 1 to {MAX_VOCABULARY} columns", width)
        check_tensor("rejected_probs", self.rejected_probs, torch.float32, self.target_probs.shape)
        check_tensor("uniforms", self.uniforms, torch.float32, self.candidates.shape)
        check_tensor("final_uniforms", self.final_uniforms, torch.float32, self.candidates.shape[:1])
        for name in "threshold_single", "threshold_sum":
            require(0 <= getattr(self, name) <= 1, name, "be from 0 to 1", getattr(self, name))

    def bounds(self) -> Bounds:
        yield from super().bounds()
        yield Bound("candidates", self.candidates, None, self.target_probs.shape[2] - 1, "a token of the vocabulary")

    def reference(self, precision: torch.dtype) -> None:
        totals = torch.zeros_like(self.final_uniforms)

        def test(requests: Tensor, nodes: Tensor, tokens: Tensor, tried: Tensor) -> Tensor:
            exists = (tokens >= 0) & (tokens < self.target_probs.shape[2])
            q = self.target_probs[requests, nodes, tokens * exists].where(exists, 0)
            totals[requests] = total = totals[requests].where(tried > 0, 0) + q
            wins = self.uniforms[requests, nodes] <= total / max(self.threshold_sum, MIN_THRESHOLD)
            passes = exists & ((wins & (q > 0)) | (q >= self.threshold_single))
            fails = exists & ~passes
            self.rejected_probs[requests[fails], nodes[fails], tokens[fails]] = q[fails]
            return passes

        last = self.walk(test)
        every = torch.arange(len(last), device=last.device)
        target = self.target_probs[every, last].to(precision)
        weights = target - self.rejected_probs[every, last].where(self.accepted[:, None] < self.path.shape[1] - 1, 0)
        token = draw(weights.where(weights > 0, 0), self.final_uniforms)
        self.emit(every, last, token.where(token >= 0, target.where(target > 0, 0).argmax(1)))


_run_greedy = define_op("verify_tree_greedy", VerifyTreeGreedy)
_run_sampling = define_op("verify_tree_sampling", VerifyTreeSampling)
