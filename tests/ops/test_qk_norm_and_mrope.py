"""The QK norm and M-RoPE against Transformers' attention layers, on seeded random weights."""

from importlib import import_module

import pytest
import torch
import transformers
from drop_in import assert_refused

from infernel import apply_rope, rms_norm, rope_and_write_cache
from infernel.testing.inputs import Inputs
from infernel.testing.ops.rope import with_qk_norm, with_sections

TOKENS, ROWS = 11, 300


def transformers_layer(model, config_class, attention, rotary, **settings):
    module = import_module(f"transformers.models.{model}.modeling_{model}")
    sizes = {"hidden_size": 384, "num_attention_heads": 3, "num_key_value_heads": 1, "rms_norm_eps": 0.1}
    config = getattr(transformers, config_class)(**sizes, **settings)
    torch.manual_seed(0)
    layer = getattr(module, attention)(config, 0).requires_grad_(False)
    for name, weight in layer.named_parameters():
        weight.normal_(std=0.5 if "norm" in name else 0.05)
    return layer, getattr(module, rotary)(config)


def attended_heads(layer, hidden, angles, monkeypatch, **arguments):
    """The query, key and value that the layer gives to its attention function."""
    seen = []

    def attend(module, query, key, value, *_, **__):
        seen.extend(heads[0].transpose(0, 1) for heads in (query, key, value))
        return query.transpose(1, 2), None

    monkeypatch.setattr(f"{type(layer).__module__}.eager_attention_forward", attend)
    layer.config._attn_implementation = "eager"
    layer(hidden[None], position_embeddings=angles, attention_mask=None, **arguments)
    return seen


def table_of(angles):
    """Transformers repeats each half."""
    return torch.cat([half[0].chunk(2, 1)[0] for half in angles], 1)


def mrope(sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, **more}}


@pytest.mark.parametrize(
    ("classes", "settings", "options"),
    [
        (("qwen2_vl", "Qwen2VLTextConfig", "Qwen2VLAttention", "Qwen2VLRotaryEmbedding"), mrope([16, 24, 24]), {}),
        (
            ("qwen3_vl", "Qwen3VLTextConfig", "Qwen3VLTextAttention", "Qwen3VLTextRotaryEmbedding"),
            {"head_dim": 128, **mrope([24, 20, 20])},
            {"interleave_sections": True},
        ),
        (
            ("qwen3_5", "Qwen3_5TextConfig", "Qwen3_5Attention", "Qwen3_5TextRotaryEmbedding"),
            {"head_dim": 256, **mrope([11, 11, 10], partial_rotary_factor=0.25)},
            {"interleave_sections": True, "weight_offset": 1.0},
        ),
    ],
    ids=["Qwen2-VL", "Qwen3-VL", "Qwen3.5"],
)
def test_qwens_heads(classes, settings, options, device, monkeypatch):
    layer, rotary = transformers_layer(*classes, **settings)
    hidden, positions = torch.randn(TOKENS, 384), torch.randint(ROWS, (3, TOKENS))
    expected = attended_heads(layer, hidden, rotary(hidden, positions[:, None]), monkeypatch)

    table = table_of(rotary(hidden, torch.arange(ROWS).expand(3, 1, -1))).to(device)
    layer, hidden, positions, size = layer.to(device), hidden.to(device), positions.to(device), layer.head_dim
    # Qwen3.5 keeps a gate after each query.
    query = layer.q_proj(hidden).view(TOKENS, 3, -1)[..., :size]
    key, value = (project(hidden).view(TOKENS, 1, size) for project in (layer.k_proj, layer.v_proj))
    options = options | {"sections": settings["rope_parameters"]["mrope_section"]}
    if hasattr(layer, "q_norm"):
        options |= {"query_weight": layer.q_norm.weight, "key_weight": layer.k_norm.weight, "eps": 0.1}
    caches, slots = torch.zeros(2, 4, 4, 1, size, device=device), torch.randperm(16)[:TOKENS].to(device)
    fused_query = query.clone()
    rope_and_write_cache(fused_query, key, value, table, positions, *caches, slots, **options)
    torch.testing.assert_close([fused_query, *caches.flatten(1, 2)[:, slots]], expected, check_device=False)
    apply_rope(query, key, table, positions, **options)
    torch.testing.assert_close([query, key], expected[:2], check_device=False)


def test_gemma_4s_global_heads(device, monkeypatch):
    classes = "gemma4", "Gemma4TextConfig", "Gemma4TextAttention", "Gemma4TextRotaryEmbedding"
    layer, rotary = transformers_layer(*classes, num_hidden_layers=1, layer_types=["full_attention"])
    hidden, positions = torch.randn(TOKENS, 384), torch.randint(ROWS, (TOKENS,))
    angles = rotary(hidden, positions[None], "full_attention")
    expected = attended_heads(layer, hidden, angles, monkeypatch, shared_kv_states={})

    table = table_of(rotary(hidden, torch.arange(ROWS)[None], "full_attention")).to(device)
    layer, hidden, caches = layer.to(device), hidden.to(device), torch.zeros(2, 1, TOKENS, 1, 512, device=device)
    query, key, value = (part(hidden).view(TOKENS, -1, 512) for part in (layer.q_proj, layer.k_proj, layer.v_proj))
    norm = {"query_weight": layer.q_norm.weight, "key_weight": layer.k_norm.weight, "eps": 0.1}
    slots = torch.arange(TOKENS, device=device)
    rope_and_write_cache(query, key, rms_norm(value, None, 0.1), table, positions.to(device), *caches, slots, **norm)
    torch.testing.assert_close([query, *caches[:, 0]], expected, check_device=False)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"sections": (8, 8, 8)}, "sections"),
        ({"sections": (40, -8, 0)}, "sections"),
        ({"sections": ()}, "sections"),
        ({"sections": (16, 16)}, "positions"),
        ({"sections": None}, "positions"),
        ({"sections": None, "positions": None}, "interleave_sections"),
        ({"positions": None}, "positions"),
        ({"query_weight": torch.ones(32)}, "query_weight"),
        ({"query_weight": None}, "key_weight"),
        ({"key_weight": None}, "key_weight"),
        ({"key": None}, "key_weight"),
        ({"query_weight": None, "key_weight": None, "weight_offset": 1.0}, "weight_offset"),
    ],
)
def test_options_that_do_not_fit_are_refused(change, named):
    def make():
        return with_qk_norm(Inputs("cpu", torch.float32), with_sections, sections=(12, 10, 10), interleave=True)

    assert_refused(apply_rope, make, change, ValueError, named)
