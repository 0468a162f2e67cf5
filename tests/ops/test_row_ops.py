"""Norms, activations and rope against worked examples and Transformers' modules."""

import pytest
import torch
from catalogue_cases import assert_identical
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.gemma4.modeling_gemma4 import Gemma4RMSNorm
from transformers.models.gptj import modeling_gptj

from infernel import apply_rope, gated_activation, rms_norm, rope_and_write_cache, write_cache
from infernel.testing.catalogue import find_entry
from infernel.testing.compare import touched_memory
from infernel.testing.inputs import Inputs


def test_gemmas_norm_matches_transformers(device):
    module = Gemma2RMSNorm(200, eps=0.1).to(device).requires_grad_(False)
    x = Inputs(device, torch.float32).normal(5, 200)
    module.weight.copy_(x[0])
    torch.testing.assert_close(rms_norm(x, module.weight, 0.1, weight_offset=1), module(x))


def test_the_norm_with_no_weight_matches_gemma_4s(device):
    x = Inputs(device, torch.float32).normal(5, 3, 512)
    torch.testing.assert_close(rms_norm(x, None, 0.1), Gemma4RMSNorm(512, 0.1, with_scale=False)(x))


def test_the_norm_uses_the_sum_before_it_is_rounded(device):
    """Both sums round to 256 in bf16, and would normalise to equal values."""
    x, residual = torch.tensor([[[1, -0.5]], [[256, 256]]], dtype=torch.bfloat16, device=device)
    out = rms_norm(x, torch.full((2,), 0.75, device=device), residual=residual)
    assert residual.tolist() == [[256, 256]]
    assert out.tolist() == [[0.75390625, 0.74609375]]


@pytest.mark.parametrize(
    ("activation", "expected"),
    [("silu", [2.1932, -0.1192]), ("gelu", [2.5240, -0.0228]), ("gelu_tanh", [2.5236, -0.0227])],
)
def test_a_worked_activation(activation, expected, device):
    out = gated_activation(torch.tensor([1, -2, 3, 0.5], device=device), activation=activation)
    assert out.tolist() == pytest.approx(expected, abs=6e-5)


@pytest.mark.parametrize(("interleaved", "expected"), [(False, [-3, 2, 1, 4, 5, 6]), (True, [-2, 1, 3, 4, 5, 6])])
def test_a_worked_rotation(interleaved, expected, device):
    query = torch.arange(1.0, 7, device=device).view(1, 1, 6)
    table = torch.tensor([[9.0, 9, 9, 9], [0, 1, 1, 0]], device=device)
    apply_rope(query, None, table, torch.tensor([1], device=device), interleaved=interleaved)
    assert query.flatten().tolist() == expected


def test_interleaved_rope_matches_gptj(device):
    inputs = Inputs(device, torch.float32)
    query, table, positions = inputs.normal(9, 3, 32), inputs.normal(20, 32), inputs.permutation(20)[:9]
    cos, sin = table[None, positions].chunk(2, -1)
    expected = modeling_gptj.apply_rotary_pos_emb(query[None], sin, cos)[0]
    apply_rope(query, None, table, positions, interleaved=True)
    torch.testing.assert_close(query, expected)


def test_fused_rope_stores_what_the_two_ops_would(device):
    sample = find_entry("rope_and_write_cache").samples[0]
    fused, apart = (sample.make(Inputs(device, torch.float16)) for _ in range(2))
    rope_and_write_cache(**fused)
    key = apart["key"].clone()
    apply_rope(apart["query"], key, apart["cos_sin"], apart["positions"])
    write_cache(key, apart["value"], apart["key_cache"], apart["value_cache"], apart["slots"])
    assert_identical(touched_memory(fused, None), touched_memory(apart, None))


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda x: rms_norm(x, torch.ones(5)), "weight"),
        (lambda x: rms_norm(x, torch.ones(6), -1.0), "eps"),
        (lambda x: rms_norm(x, torch.ones(6), residual=x[:1]), "residual"),
        (lambda x: rms_norm(x, None, weight_offset=1.0), "weight_offset"),
        (lambda x: gated_activation(x[..., :5]), "x"),
        (lambda x: gated_activation(x, activation="relu"), "activation"),
        (lambda x: apply_rope(x, None, torch.ones(4, 8), torch.arange(2)), "cos_sin"),
        (lambda x: apply_rope(x, None, torch.ones(4, 6), torch.arange(3)), "positions"),
        (lambda x: write_cache(x, x, *torch.ones(2, 4, 4, 3, 6), torch.arange(3)), "key"),
    ],
)
def test_a_bad_argument_is_named(call, named):
    with pytest.raises(ValueError, match=f"^{named} must"):
        call(torch.ones(2, 3, 6))
