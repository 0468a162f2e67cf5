"""Pearson's test, for samplers."""

import pytest
import torch

# The interpreter cannot draw thousands of tokens. There the kernels are held to the very tokens that PyTorch draws.
WHERE_DRAWS_ARE_FAST = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
SIGNIFICANCE = 1e-4


def follows(outcomes, weights):
    """Whether the outcomes pass for independent draws in proportion to the weights."""
    weights = weights.flatten().double().cpu()
    observed = torch.bincount(outcomes.cpu(), minlength=len(weights))
    expected = weights / weights.sum() * len(outcomes)
    possible = expected > 0
    statistic = ((observed - expected) ** 2 / expected)[possible].sum()
    chance = torch.special.gammaincc((possible.sum() - 1).double() / 2, statistic / 2)
    return bool(chance > SIGNIFICANCE) and not observed[~possible].any()
