"""Plain statements of what the compatibility calls mean, which share no code with the ops."""

import pytest
import torch
from catalogue_cases import assert_identical

from infernel.testing.compare import touched_memory


def rotated(x, cos, sin, neox=True):
    """Rope as a complex product, for `[tokens, heads, size]` and a row of angles for each token."""
    half, result = cos.shape[1], x.double().clone()
    a, b = (slice(0, half), slice(half, 2 * half)) if neox else (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
    turned = torch.complex(result[..., a], result[..., b]) * torch.complex(cos.double(), sin.double())[:, None]
    result[..., a], result[..., b] = turned.real, turned.imag
    return result.to(x.dtype)


def normalised(z, weight, eps):
    z = z.double()
    return (z / (z.square().mean(-1, keepdim=True) + eps).sqrt() * weight.double()).to(weight.dtype)


def stored_as(layout, cache, x=8):
    """A copy of a `[block, head, slot, dim]` cache in another layout."""
    if layout == "SPLIT":
        return cache.unflatten(3, (-1, x)).transpose(2, 3).contiguous()
    return cache.transpose(2, 3).contiguous() if layout == "TRANSPOSED" else cache.clone()


def attended(query, keys, values, table, lengths, scale, slopes=None, sqrt=False, softcap=0.0, window_left=-1):
    """Decode over `[block, head, slot, dim]` caches, one sequence and head at a time."""
    out, group = torch.zeros_like(query), query.shape[1] // keys.shape[1]
    for sequence, length in enumerate(lengths.tolist()):
        position = torch.arange(0 if window_left < 0 else max(0, length - 1 - window_left), length, device=query.device)
        block, slot = table[sequence, position // keys.shape[2]], position % keys.shape[2]
        for head in range(query.shape[1]):
            z = scale * keys[block, head // group, slot].double() @ query[sequence, head].double()
            if softcap:
                z = softcap * torch.tanh(z / softcap)
            if slopes is not None:
                z -= slopes[head] * (length - 1 - position).double() ** (0.5 if sqrt else 1)
            out[sequence, head] = z.softmax(0) @ values[block, head // group, slot].double()
    return out


def decode_batch(inputs):
    """The positional arguments of `attended`: 4 query heads on 2 KV heads of size 32, and pages of 8."""
    table = inputs.permutation(20, torch.int32).view(4, 5)
    table[1, 1:], table[2] = -1, -1
    caches = inputs.normal(20, 2, 8, 32), inputs.normal(20, 2, 8, 32)
    return inputs.normal(4, 8, 32)[:, :4], *caches, table, inputs.tensor([37, 5, 0, 24]), 0.3


def assert_refused(function, make, change, error, named):
    """`function` raises for `make() | change`, names the argument, and writes nothing."""
    arguments = make()
    with pytest.raises(error, match=named):
        function(**arguments | change)
    assert_identical(touched_memory(arguments, None), touched_memory(make(), None))
