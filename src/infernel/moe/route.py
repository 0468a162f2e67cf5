"""Routing: each token's experts, and their weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.moe.pairs import MAX_EXPERTS, check_expert_count
from infernel.runtime.call import Call
from infernel.runtime.checks import (
    FLOATS,
    INDICES,
    check_choice,
    check_tensor,
    require,
    require_integer,
    require_tensor,
)
from infernel.runtime.formats import LARGEST_FLOAT
from infernel.runtime.op import define_op


def route_tokens(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = False,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    shared_experts: int = 0,
    padding: Tensor | None = None,
    weights: Tensor | None = None,
    ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the weights and ids of each token's best experts, best first. Among equals the lower id wins.

        score = softmax(logits) or sigmoid(logits)
        ids = the top_k largest of score + bias, in the top_groups groups whose two largest have the largest sum
        weights = scale * score[ids], with score[ids] divided by its sum if renormalize

    All of it is in fp32, whatever the dtypes. Renormalised weights are right even where the scores underflow, and are
    0 if every chosen logit is `-inf`. NaN ranks lowest: any row gets distinct ids that are in range.

    Args:
        logits: `[tokens, experts]`, fp16, bf16 or fp32, with up to 8192 experts.
        top_k: From 1 to the number of experts in `top_groups` groups.
        scoring: `"softmax"` or `"sigmoid"`.
        bias: `[experts]`. It steers the choice, and never reaches a weight.
        groups: Splits the experts evenly, in order. A group of one expert ranks by that expert.
        shared_experts: Appends this many columns, with the ids `experts`, `experts + 1`, ... and the weight 1.
        padding: bool `[tokens]`. Where it is True every id is -1, so that the token wakes no expert.
        weights: fp32 `[tokens, top_k + shared_experts]`. Allocated if absent.
        ids: Integers of that shape. Allocated as int32 if absent.
    """
    if weights is None or ids is None:
        require_tensor("logits", logits)
        check_counts(top_k, shared_experts)
        shape = (*logits.shape[:1], top_k + shared_experts)
        weights = logits.new_empty(shape, dtype=torch.float32) if weights is None else weights
        ids = logits.new_empty(shape, dtype=torch.int32) if ids is None else ids
    options = scoring, renormalize, scale, groups, top_groups, shared_experts
    run_route(logits, bias, weights, ids, None, top_k, *options, 1.0, padding)
    return weights, ids


def check_counts(top_k: int, shared_experts: int) -> None:
    require_integer("top_k", top_k)
    require_integer("shared_experts", shared_experts)
    require(top_k > 0, "top_k", "choose at least one routed expert", top_k)
    require(top_k <= MAX_EXPERTS, "top_k", "choose no more experts than there are", top_k)
    require(0 <= shared_experts <= MAX_EXPERTS, "shared_experts", f"be from 0 to {MAX_EXPERTS}", shared_experts)


def _best(values: Tensor, count: int) -> Tensor:
    ranked = values.masked_fill(values.isnan(), -torch.inf)
    return ranked.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def _row_max(logits: Tensor) -> Tensor:
    """Finite for a row of `-inf`, whose exponentials are then 0."""
    return logits.amax(1, keepdim=True).clamp(min=-LARGEST_FLOAT)


def _normalized(shares: Tensor) -> Tensor:
    row_sum = shares.sum(1, keepdim=True)
    return shares / row_sum.masked_fill(row_sum == 0, 1)


@dataclass
class RouteTokens(Call):
    logits: Tensor
    bias: Tensor | None
    weights: Tensor
    ids: Tensor
    places: Tensor | None
    """Takes each pair's number in column-major order, which SGLang and vLLM also return."""
    top_k: int
    scoring: str
    renormalize: bool
    scale: float
    groups: int
    top_groups: int
    shared_experts: int
    shared_weight: float
    padding: Tensor | None = None

    variants = ("infernel.moe.route_kernel:PORTABLE",)
    writes = ("weights", "ids", "places")

    def check(self) -> None:
        check_tensor("logits", self.logits, FLOATS, ["tokens", "experts"])
        tokens, experts = self.logits.shape
        check_tensor("bias", self.bias, FLOATS, [experts])
        check_tensor("padding", self.padding, torch.bool, [tokens])
        check_choice("scoring", self.scoring, ("softmax", "sigmoid"))
        check_counts(self.top_k, self.shared_experts)
        check_expert_count("logits", experts)
        require(abs(self.scale) <= LARGEST_FLOAT, "scale", "be finite in fp32", self.scale)
        require(self.groups > 0 and experts % self.groups == 0, "groups", f"divide the {experts} experts", self.groups)
        require(0 < self.top_groups <= self.groups, "top_groups", f"be from 1 to {self.groups}", self.top_groups)
        candidates = self.top_groups * experts // self.groups
        require(self.top_k <= candidates, "top_k", f"choose at most {candidates} routed experts", self.top_k)
        shape = tokens, self.top_k + self.shared_experts
        check_tensor("weights", self.weights, torch.float32, shape)
        check_tensor("ids", self.ids, INDICES, shape)
        check_tensor("places", self.places, INDICES, shape)

    def reference(self, precision: torch.dtype) -> None:
        (tokens, experts), wide = self.logits.shape, self.logits.to(precision)
        scores = (_normalized((wide - _row_max(wide)).exp()) if self.scoring == "softmax" else wide.sigmoid()).float()
        wide = wide.masked_fill(scores.isnan(), torch.nan)
        ranked = scores if self.bias is None else scores + self.bias
        if self.top_groups == self.groups:
            # Logits rank as their scores do, and still differ where those are all 0 or all 1.
            ids = _best(wide if self.bias is None else ranked, self.top_k)
        else:
            size = experts // self.groups
            members = ranked.unflatten(1, (self.groups, size))
            best_two = members.gather(2, _best(members, 2))
            kept = _best(best_two.sum(2), self.top_groups).sort().values
            candidates = (kept[..., None] * size + torch.arange(size, device=kept.device)).flatten(1)
            ids = candidates.gather(1, _best(ranked.gather(1, candidates), self.top_k))
        weights = self._renormalized(wide.gather(1, ids)) if self.renormalize else scores.gather(1, ids).to(precision)
        self.weights[:, : self.top_k], self.ids[:, : self.top_k] = weights * self.scale, ids
        self.weights[:, self.top_k :] = self.shared_weight
        self.ids[:, self.top_k :] = experts + torch.arange(self.shared_experts, device=ids.device)
        if self.padding is not None:
            self.ids.masked_fill_(self.padding[:, None], -1)
        if self.places is not None:
            self.places.copy_(torch.arange(self.ids.numel(), device=ids.device).view(self.ids.shape[1], tokens).T)

    def _renormalized(self, logits: Tensor) -> Tensor:
        """The scores are first multiplied by a factor that brings the largest to 1/2 or more."""
        if self.scoring == "softmax":
            return _normalized((logits - _row_max(logits)).exp())
        shift = _row_max(logits).clamp(max=0)
        return _normalized((shift.exp() + (shift - logits).exp()).reciprocal())

    def is_empty(self) -> bool:
        return not self.logits.shape[0]


run_route = define_op("route_tokens", RouteTokens)
