"""The choice of experts, against Transformers' router and worked examples."""

import sys

import pytest
import torch

from infernel import route_tokens
from infernel.testing.inputs import Inputs
from infernel.testing.ops.moe_routing import DEEPSEEK


def test_grouped_routing_matches_transformers_deepseek_v3(device):
    deepseek = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")
    sizes = {"n_routed_experts": 48, "hidden_size": 48, "n_group": 6, "topk_group": 2, "num_experts_per_tok": 5}
    router = deepseek.DeepseekV3TopkRouter(deepseek.DeepseekV3Config(**sizes)).requires_grad_(False)
    inputs = Inputs("cpu", torch.float32)
    logits, bias = inputs.normal(9, 48), inputs.normal(48, std=0.1)
    router.weight.copy_(torch.eye(48))
    router.e_score_correction_bias.copy_(bias)
    _, weights, ids = router(logits)
    options = {"scoring": "sigmoid", "renormalize": True, "scale": 2.5, "groups": 6, "top_groups": 2}
    our_weights, our_ids = route_tokens(logits.to(device), 5, bias=bias.to(device), **options)
    expected = torch.zeros(9, 48).scatter(1, ids, weights)
    torch.testing.assert_close(torch.zeros(9, 48).scatter(1, our_ids.cpu().long(), our_weights.cpu()), expected)


@pytest.mark.parametrize("options", [{}, {"scoring": "sigmoid", "groups": 4, "top_groups": 2}])
def test_ties_and_nan_go_to_the_lowest_ids(options, device):
    logits = torch.tensor([[0.25], [torch.nan], [-torch.inf]], device=device).expand(3, 384)
    assert route_tokens(logits, 8, **options)[1].tolist() == [list(range(8))] * 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_routing_does_not_depend_on_the_dtype_that_holds_the_values(dtype, device):
    inputs = Inputs(device, dtype)
    logits, bias = inputs.normal(4, 64, std=4), inputs.normal(64, std=0.001)
    narrow, wide = (
        route_tokens(logits.to(to), 6, bias=bias.to(to), **DEEPSEEK | {"top_groups": 3}) for to in (dtype, torch.float)
    )
    torch.testing.assert_close(narrow, wide, rtol=1e-6, atol=0)


@pytest.mark.parametrize("scoring", ["sigmoid", "softmax"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_scores_that_underflow_are_still_renormalized(scoring, dtype, device):
    """The bias passes over the one expert that has all of a softmax."""
    logits = torch.tensor([[-120.0], [-20], [-60000], [-torch.inf]]) - 32 * torch.eye(4)[3] - torch.eye(4)[2]
    logits[:3, 0] = 100
    bias = torch.tensor([-9.0, 3, 2, 1], device=device)
    weights, ids = route_tokens(logits.to(device, dtype), 3, scoring=scoring, renormalize=True, bias=bias)
    assert ids.tolist() == [[1, 2, 3]] * 4
    expected = logits.to(dtype)[:, 1:].double().softmax(1).nan_to_num(0)
    torch.testing.assert_close(weights.cpu().double(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("scoring", ["sigmoid", "softmax"])
def test_the_largest_logits_win_where_their_scores_are_equal(scoring, device):
    logits = torch.tensor([[-400.0, -300, -200, 0], [20, 30, 40, 300]], device=device)
    assert route_tokens(logits, 3, scoring=scoring)[1].tolist() == [[3, 2, 1]] * 2


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("top_k", {"top_k": 9}),
        ("top_k", {"top_k": 1.5}),
        ("top_k", {"top_k": sys.maxsize}),
        ("shared_experts", {"shared_experts": sys.maxsize}),
        ("top_k", {"top_k": 3, "groups": 4}),
        ("top_groups", {"groups": 2, "top_groups": 3}),
        ("scoring", {"scoring": "tanh"}),
        ("scale", {"scale": torch.nan}),
    ],
)
def test_a_bad_argument_is_named(name, changes):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        route_tokens(Inputs("cpu", torch.float16).normal(3, 8), **{"top_k": 2} | changes)
