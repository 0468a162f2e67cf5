"""A layer of experts in double precision, a token and a choice at a time."""

import torch
import torch.nn.functional as F


def plain_moe(x, gate_up, down, weights, ids):
    x, gate_up, down, weights = (tensor.cpu().double() for tensor in (x, gate_up, down, weights))
    out = torch.zeros_like(x)
    for token, experts in enumerate(ids.tolist()):
        for choice, expert in enumerate(experts):
            if 0 <= expert < len(down):
                gate, up = (gate_up[expert] @ x[token]).chunk(2)
                out[token] += weights[token, choice] * (down[expert] @ (F.silu(gate) * up))
    return out


def row_errors(actual, expected):
    """Relative, for each token, so that one wrong row cannot hide. A row of zeros must be exact."""
    return (actual.cpu() - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-300)
