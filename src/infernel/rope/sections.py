"""M-RoPE: a token has a position on each of several axes, and each pair of channels turns by one of them."""

import torch
from torch import Tensor

from infernel.runtime.checks import require


def check_sections(sections: list[int], pairs: int) -> None:
    fits = sum(sections) == pairs and min(sections) >= 0
    require(fits, "sections", f"be counts that add up to {pairs}, half the rotary size", sections)


def axis_of_each_pair(sections: list[int], interleave: bool, device: torch.device) -> Tensor:
    sizes, pair = torch.tensor(sections, device=device), torch.arange(sum(sections), device=device)
    if not interleave:
        return torch.searchsorted(sizes.cumsum(0), pair, right=True)
    axis = pair % len(sections)
    return axis.where(pair // len(sections) < sizes[axis], 0)
