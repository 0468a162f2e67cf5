"""Operands and layouts that several test files need, and the catalogue does not make."""

import torch


def head_major(tensor):
    """`[heads, tokens, ...]` in memory, as `torch.bmm` leaves it. A matrix becomes column-major."""
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)


def dense_operands(inputs, shape):
    m, n, k = shape
    return {"x": inputs.normal(m, k), "weight": inputs.normal(n, k, std=k**-0.5)}


def dense_gemm(inputs, shape):
    """The arguments of an unquantized `scaled_matmul`, with a bias and a poisoned result."""
    m, n, _ = shape
    return dense_operands(inputs, shape) | {"bias": inputs.normal(n), "out": inputs.poisoned(m, n)}


def e2m1_values(codes):
    """What `[rows, K / 2]` bytes of MXFP4 stand for before their scales, as `[rows, K]` in double precision."""
    nibbles = torch.stack([codes & 15, codes >> 4], 2).flatten(1).long()
    return torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)[nibbles & 7] * (1 - 2 * (nibbles >> 3))
