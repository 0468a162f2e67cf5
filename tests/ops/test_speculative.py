"""Draft trees: their links, and the distribution of what verification emits."""

import pytest
import torch
from chi_squared import WHERE_DRAWS_ARE_FAST, follows

from infernel.speculative.tree import build_tree
from infernel.speculative.verify import verify_tree_greedy, verify_tree_sampling
from infernel.testing.inputs import Inputs
from infernel.testing.ops.speculative import USUAL, greedy_walk


def test_orphans_and_cycles_hang_from_the_root_unlinked(device):
    """With `top_k` 1, candidate `c` is block `c`. Node 2's parent is missing, 4 and 5 are each other's, 7 its own."""
    parents = torch.tensor([[-1, 99, 1, 4, 3, 4, 6]], device=device)
    tree = build_tree(parents, torch.arange(7, device=device)[None], torch.tensor([10], device=device), 1)
    assert tree.first_child.tolist() == [[1, -1, 3, -1, -1, 6, -1, -1]]
    assert tree.next_sibling.tolist() == [[-1] * 8]
    assert tree.positions.tolist() == [10, 11, 11, 12, 11, 11, 12, 11]
    seen = [row.nonzero().flatten().tolist() for row in tree.mask]
    assert seen == [[0], [0, 1], [0, 2], [0, 2, 3], [0, 4], [0, 5], [0, 5, 6], [0, 7]]


@pytest.mark.gpu
def test_a_chain_of_more_than_1024_nodes():
    selected = torch.arange(1099, device="cuda")[None]
    tree = build_tree(selected - 1, selected, selected.new_zeros(1), 1)
    assert torch.equal(tree.mask, torch.ones_like(tree.mask).tril())
    tokens = torch.arange(1100, device="cuda")[None]
    verdict = verify_tree_greedy(tokens, tree.node_index, tree.first_child, tree.next_sibling, tokens + 1)
    assert verdict.accepted.item() == 1099
    assert torch.equal(verdict.tokens, tokens[0] + 1)


def test_broken_links_leave_other_requests_alone(device):
    sound, broken = (greedy_walk(Inputs(device, torch.float32), 8, USUAL) for _ in range(2))
    broken["first_child"][::2], broken["next_sibling"][::2] = 1, 1
    expected, verdict = verify_tree_greedy(**sound), verify_tree_greedy(**broken)
    assert expected.accepted[1::2].any()
    assert torch.equal(verdict.path[1::2], expected.path[1::2])
    assert torch.equal(verdict.tokens[:-1].view(8, 8)[1::2], expected.tokens[:-1].view(8, 8)[1::2])


def test_an_impossible_token_is_rejected_even_by_a_random_number_of_0(device):
    candidates, index, child, sibling = torch.tensor([[[0, 2]], [[0, 1]], [[1, -1]], [[-1, -1]]], device=device)
    probs = torch.tensor([0.0, 1.0, 0.0], device=device).repeat(1, 2, 1)
    randomness = probs.new_zeros(1, 2), probs.new_zeros(1)
    verdict = verify_tree_sampling(candidates, index, child, sibling, probs, torch.zeros_like(probs), *randomness)
    assert (verdict.accepted.item(), verdict.tokens.tolist()) == (0, [1, -1])


@WHERE_DRAWS_ARE_FAST
@pytest.mark.parametrize("threshold", [1.0, 0.8])
def test_sampling_preserves_the_targets_distribution_only_at_threshold_1(threshold, place):
    """The target is a Markov chain over 5 tokens, and the first two tokens that come out are compared with it."""
    requests, generator = 20000, torch.Generator().manual_seed(0)
    chain = torch.randn(5, 5, generator=generator).mul(0.7).softmax(1).to(place)
    parents, selected, candidates = (
        torch.tensor(row, device=place).repeat(requests, 1)
        for row in ([-1, 0, 1, 2, 4], [0, 1, 2, 3, 4, 6], [0, 1, 3, 4, 2, 0, 1])
    )
    tree = build_tree(parents, selected, selected.new_zeros(requests), 2)
    uniforms = torch.rand(requests, 8, generator=generator).to(place)
    probs = chain[candidates]
    verdict = verify_tree_sampling(
        *(candidates, tree.node_index, tree.first_child, tree.next_sibling),
        *(probs, torch.zeros_like(probs), uniforms[:, :7], uniforms[:, 7]),
        threshold_sum=threshold,
    )
    first, second = verdict.tokens[verdict.path[:, :2]].T
    # A request that accepted nothing gets its second token from the next pass.
    later = torch.multinomial(chain[first].cpu(), 1, generator=generator)[:, 0].to(place)
    second = second.where(verdict.accepted > 0, later)
    assert verdict.accepted.max() == 3
    assert follows(5 * first + second, chain[0, :, None] * chain) == (threshold == 1)
