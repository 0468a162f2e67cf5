"""What the ops on pairs share. A pair is a token and one of its choices, numbered `token * top_k + choice`."""

import torch
from torch import Tensor

from infernel.runtime.bounds import Bound
from infernel.runtime.checks import require

# A kernel holds a number for each expert in its registers.
MAX_EXPERTS = 8192


def check_expert_count(name: str, count: int) -> None:
    require(0 < count <= MAX_EXPERTS, name, f"give from 1 to {MAX_EXPERTS} experts", count)


def check_first_expert(first_expert: int | None) -> None:
    require(0 <= (first_expert or 0) < 2**30, "first_expert", "be 0 or more, and below 2^30", first_expert)


def id_bound(ids: Tensor | None, first_expert: int | None, expert_count: int) -> Bound:
    """A rank that holds only some experts cannot know how many there are."""
    return Bound("ids", ids, -1, expert_count - 1 if first_expert is None else None, "an expert, or -1 for none")


def local_experts(ids: Tensor, first_expert: int | None, expert_count: int) -> Tensor:
    """Each id's place among the local experts, or -1."""
    local = ids.long() - (first_expert or 0)
    return torch.where((local >= 0) & (local < expert_count), local, -1)
