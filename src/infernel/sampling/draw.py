"""Random numbers and draws in PyTorch, which are the same as the kernels'."""

import torch
from torch import Tensor

_WORD = 2**32 - 1
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def philox_uniforms(seed: Tensor, offset: Tensor, stream: Tensor) -> Tensor:
    """The top 24 bits of Philox4x32-10's first word, in `[0, 1)`. The arguments are int64."""
    key = seed & _WORD, seed >> 32 & _WORD
    a, b, c, d = offset & _WORD, offset >> 32 & _WORD, stream, torch.zeros_like(stream)
    for _ in range(10):
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = (second >> 32 ^ b ^ key[0]) & _WORD, second & _WORD, (first >> 32 ^ d ^ key[1]) & _WORD, first
        key = key[0] + _KEY_STEPS[0], key[1] + _KEY_STEPS[1]
    return (a >> 8).float() * 2.0**-24


def draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Inverse transform sampling.

    The first index whose running sum exceeds its row's share; else the last of positive weight; else -1.
    """
    sums = weights.cumsum(1)
    index = torch.arange(weights.shape[1], device=weights.device)
    is_positive = weights > 0
    exceeds = is_positive & (sums > uniforms[:, None] * sums[:, -1:])
    return index.where(exceeds, len(index)).amin(1).minimum(index.where(is_positive, -1).amax(1))
