"""Samples of the draft tree ops."""

from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from infernel.compat._ops.pack_bits import pack_bits
from infernel.runtime.backend import use_backend
from infernel.runtime.plan import ceil_div
from infernel.speculative.tree import build_tree
from infernel.speculative.verify import verify_tree_greedy, verify_tree_sampling
from infernel.testing.entry import EXACT, FP32, Arguments, Entry, Sample
from infernel.testing.inputs import Inputs
from infernel.testing.ops.sampling import random_probs

Shape = tuple[int, int, int]
"""Depth, top-k and nodes."""
CHAIN, USUAL, WIDE = (3, 1, 4), (5, 4, 8), (6, 10, 64)
LINKS = "node_index", "first_child", "next_sibling"


def _on_host(inputs: Inputs) -> Inputs:
    """A source of values that can be read, even where `inputs` makes none."""
    return Inputs("cpu", torch.float32, 0 if inputs.device.type == "meta" else int(inputs.permutation(1000)[0]))


def _draft(host: Inputs, requests: int, shape: Shape) -> tuple[Tensor, Tensor]:
    """`parents` and `selected` as EAGLE makes them: each step extends the best paths, and the best of all are kept."""
    depth, top_k, nodes = shape
    scores = -0.01 - host.normal(requests, top_k).abs()
    parents, beam = [torch.full((requests, 1), -1)], torch.arange(top_k).expand(requests, top_k)
    for _ in range(depth - 1):
        parents.append(beam)
        step = (scores.gather(1, beam)[:, :, None] - 0.01 - host.normal(requests, top_k, top_k).abs()).flatten(1)
        beam, scores = step.topk(top_k).indices + scores.shape[1], torch.cat([scores, step], 1)
    return torch.cat(parents, 1), scores.topk(nodes - 1).indices.sort().values


def tree_to_build(inputs: Inputs, requests: int, shape: Shape, context: int = 20) -> Arguments:
    """With a flat mask, and the outputs filled as SGLang's engine fills them."""
    host, nodes = _on_host(inputs), shape[2]
    parents, selected = _draft(host, requests, shape)
    lengths = context + host.permutation(requests)
    return {
        "parents": inputs.tensor(parents, torch.int64),
        "selected": inputs.tensor(selected, torch.int64),
        "seq_lens": inputs.tensor(lengths, torch.int64),
        "top_k": shape[1],
        "mask": torch.ones(nodes * (int(lengths.sum()) + requests * nodes), dtype=torch.bool, device=inputs.device),
        "positions": inputs.poisoned(requests * nodes, dtype=torch.int64),
        **{name: inputs.poisoned(requests, nodes, dtype=torch.int64) for name in LINKS},
    }


def _broken_draft(inputs: Inputs) -> Arguments:
    """Unsorted nodes, and random parents: orphans, cycles and blocks that do not exist."""
    host = _on_host(inputs)
    selected = torch.stack([host.permutation(80)[:69] - 2 for _ in range(3)])
    parents = torch.stack([host.permutation(80)[:36] for _ in range(3)])
    parents[0] = torch.arange(36) * 2 - 1
    lengths = inputs.tensor([5, 0, 0, 0, 9, 0])[::2]
    return {
        "parents": inputs.tensor(parents.T.contiguous()).T,
        "selected": inputs.tensor(selected),
        "seq_lens": lengths,
        "top_k": 2,
    }


def _walk(inputs: Inputs, host: Inputs, requests: int, shape: Shape) -> Arguments:
    """Tokens are from 0 to `top_k`, and differ among siblings."""
    depth, top_k, nodes = shape
    parents, selected = _draft(host, requests, shape)
    with use_backend("torch"):
        tree = build_tree(parents, selected, torch.zeros(requests, dtype=torch.int64), top_k)
    candidates = torch.nn.functional.pad((selected + selected // top_k) % (top_k + 1), (1, 0))
    return {
        "candidates": inputs.tensor(candidates, torch.int64),
        **{name: inputs.tensor(getattr(tree, name), torch.int64) for name in LINKS},
        "tokens": inputs.poisoned(requests * nodes + 1, dtype=torch.int32),
        "path": inputs.poisoned(requests, depth + 1, dtype=torch.int32),
        "accepted": inputs.poisoned(requests, dtype=torch.int32),
    }


def greedy_walk(inputs: Inputs, requests: int, shape: Shape) -> Arguments:
    """The target agrees with some child at most nodes."""
    host = _on_host(inputs)
    targets = host.permutation(requests * shape[2]).view(requests, shape[2]) % (shape[1] + 1)
    return _walk(inputs, host, requests, shape) | {"target_tokens": inputs.tensor(targets, torch.int64)}


def sampled_walk(inputs: Inputs, requests: int, shape: Shape, width: int, **options: float) -> Arguments:
    """The drafted tokens share 0.8 of the target's mass."""
    _, top_k, nodes = shape
    probs = random_probs(inputs, requests, nodes, width).mul_(0.2)
    probs[:, :, : top_k + 1] += 0.8 * random_probs(inputs, requests, nodes, top_k + 1, std=1)
    return _walk(inputs, _on_host(inputs), requests, shape) | {
        "target_probs": probs,
        "rejected_probs": inputs.poisoned(*probs.shape).zero_(),
        "uniforms": inputs.normal(requests, nodes, std=1.6).sigmoid(),
        "final_uniforms": inputs.normal(requests, std=1.6).sigmoid(),
        **options,
    }


def _break_links(arguments: Arguments) -> Arguments:
    arguments["next_sibling"][0] = 1
    arguments["first_child"][1] = 1
    arguments["first_child"][2, 1:] = 2**40
    arguments["node_index"][3, 0] = -7
    arguments["node_index"][3, 1:] += 1000
    arguments["candidates"][4, 1] = 2**20
    return arguments


def _hostile_sampled_walk(inputs: Inputs) -> Arguments:
    """Also rows of NaN and of zeros, and one with nothing left to draw."""
    arguments = _break_links(sampled_walk(inputs, 9, CHAIN, 111, threshold_single=0.6, threshold_sum=0.9))
    arguments["target_probs"][5], arguments["target_probs"][6] = torch.nan, 0
    arguments["rejected_probs"][7], arguments["first_child"][7] = 1, -1
    arguments["uniforms"][8] = 1e-9
    return arguments


def segments(inputs: Inputs, lengths: list[int], gap: int = 0) -> Arguments:
    out_starts = [0, *accumulate(ceil_div(length, 8) + gap for length in lengths)]
    return {
        "flags": inputs.normal(sum(lengths)) > 0,
        "starts": inputs.tensor([0, *accumulate(lengths)]),
        "out_starts": inputs.tensor(out_starts)[:-1],
        "out": inputs.poisoned(out_starts[-1], dtype=torch.uint8),
    }


def _overlong_segments(inputs: Inputs) -> Arguments:
    return {
        "flags": (inputs.normal(200).abs() * 2).to(torch.uint8)[::2],
        "starts": inputs.tensor([-9, 30, 20, 500], torch.int64),
        "out_starts": inputs.tensor([-1, 0, 5], torch.int64),
        "out": inputs.poisoned(24, dtype=torch.uint8)[::2],
    }


ENTRIES = [
    Entry(
        "speculative",
        build_tree,
        EXACT,
        samples=[
            Sample("flat mask", partial(tree_to_build, requests=3, shape=(4, 3, 11)), FP32),
            Sample("orphans and cycles", _broken_draft, FP32),
            Sample("a root alone", partial(tree_to_build, requests=2, shape=(1, 2, 1)), FP32),
            Sample("no requests", partial(tree_to_build, requests=0, shape=USUAL), FP32),
        ],
    ),
    Entry(
        "speculative",
        verify_tree_greedy,
        EXACT,
        samples=[
            Sample("deep trees", partial(greedy_walk, requests=9, shape=(4, 3, 23)), FP32),
            Sample("broken links", lambda inputs: _break_links(greedy_walk(inputs, 8, USUAL)), FP32),
            Sample("no requests", partial(greedy_walk, requests=0, shape=USUAL), FP32),
        ],
    ),
    Entry(
        "speculative",
        verify_tree_sampling,
        EXACT,
        samples=[
            Sample("several chunks", partial(sampled_walk, requests=6, shape=(3, 3, 11), width=4500), FP32),
            Sample("broken links and rows", _hostile_sampled_walk, FP32),
        ],
    ),
    Entry(
        "speculative",
        pack_bits,
        EXACT,
        samples=[
            Sample("ragged", partial(segments, lengths=[3, 0, 9001, 16, 77], gap=2), FP32),
            Sample("past both ends", _overlong_segments, FP32),
            Sample("no segments", partial(segments, lengths=[]), FP32),
        ],
    ),
]
