"""Whole vLLM engines with the plugin, on the CPU, against Transformers."""

import pytest
import torch
import transformers
from vllm_engines import (
    EXACT,
    PROMPTS,
    WITH_PLUGIN,
    engine,
    generate,
    ops_called,
    rows_of_table,
    served,
    tiny,
    worst_gap,
)

pytestmark = pytest.mark.vllm

DENSE = {"attention", "norm", "activation", "sampler"}


@pytest.mark.parametrize(
    ("model_type", "families", "ops"),
    [
        ("llama", DENSE, {"paged_attention", "write_cache", "rms_norm", "gated_activation", "sample"}),
        ("gemma2", DENSE, {"paged_attention", "rms_norm", "gated_activation"}),
        ("gemma3_text", DENSE, {"paged_attention", "rms_norm", "gated_activation"}),
        ("granite_swa", DENSE | {"rope"}, {"paged_attention", "apply_rope"}),  # It has sinks.
        ("bloom", {"attention"}, {"paged_attention"}),
        ("qwen3_moe", {"attention", "norm", "routing", "moe"}, {"route_tokens", "fused_moe"}),
        (
            "deepseek_v3",
            {"mla", "norm", "rope", "activation", "routing", "moe"},
            {"mla_attention", "varlen_attention", "write_mla_cache", "apply_rope", "route_tokens", "fused_moe"},
        ),
    ],
)
def test_log_probabilities_are_transformers(model_type, families, ops, tmp_path):
    (model := tiny(model_type)).save_pretrained(tmp_path)
    with engine(tmp_path) as llm, ops_called() as called:
        assert served(llm) >= families
        assert worst_gap(llm, model) < EXACT
    assert called >= ops


def test_gemma4_is_served_although_vllm_names_a_back_end_for_it(tmp_path):
    (model := tiny("gemma4_text")).save_pretrained(tmp_path)
    with engine(tmp_path) as llm, ops_called() as called:
        assert served(llm) >= DENSE | {"rope", "moe"}
        assert {row[1] for row in rows_of_table(llm)} >= {
            "attention and cache write, heads of 512",
            "attention, on another layer's cache, heads of 512",
            "RMS norm, no weight",
        }
        assert worst_gap(llm, model) < EXACT
    assert called >= {"paged_attention", "write_cache", "apply_rope", "rms_norm", "fused_moe"}


@pytest.mark.parametrize(("named", "has_images"), [("TRITON_ATTN", False), (None, True)])
def test_gemma4_keeps_stocks_back_end_where_it_is_named_or_needed(named, has_images, tmp_path, monkeypatch):
    for name, value in WITH_PLUGIN.items():
        monkeypatch.setenv(name, value)
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.selector import AttentionSelectorConfig

    tiny("gemma4_text").save_pretrained(tmp_path)
    options = {"skip_tokenizer_init": True, "enforce_eager": True, "attention_backend": named}
    config = EngineArgs(str(tmp_path), **options).create_engine_config()
    monkeypatch.setattr(CpuPlatform, "get_attn_backend_cls", lambda backend, *_: backend.name)
    layer = AttentionSelectorConfig(512, torch.bfloat16, "auto", None, use_mm_prefix=has_images)
    with set_current_vllm_config(config):
        assert current_platform.get_attn_backend_cls(config.attention_config.backend, layer) == "TRITON_ATTN"


def test_an_fp8_cache_is_close_and_not_equal(tmp_path):
    (model := tiny("llama")).save_pretrained(tmp_path)
    with engine(tmp_path, kv_cache_dtype="fp8") as llm:
        assert 10 * EXACT < worst_gap(llm, model) < 0.3


def test_draft_tokens_change_no_greedy_token(tmp_path):
    (model := tiny("llama")).save_pretrained(tmp_path)
    drafts = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 2}
    with engine(tmp_path, speculative_config=drafts) as llm:
        assert "sampler" not in served(llm)
        (output,) = generate(llm, PROMPTS[:1], 7, logprobs=None)
    expected = model.generate(torch.tensor(PROMPTS[:1]), min_new_tokens=7, max_new_tokens=7, do_sample=False)
    assert [*output.token_ids] == expected[0, -7:].tolist()


def test_an_encoder_gives_transformers_states(tmp_path):
    (model := tiny("bert", transformers.AutoModel, num_key_value_heads=4)).save_pretrained(tmp_path)
    transformers.BertTokenizer().save_pretrained(tmp_path)
    with (
        engine(tmp_path, runner="pooling", max_num_batched_tokens=256, skip_tokenizer_init=False) as llm,
        ops_called() as called,
    ):
        outputs = llm.embed([{"prompt_token_ids": prompt} for prompt in PROMPTS])
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        expected = torch.nn.functional.normalize(model(torch.tensor([prompt])).last_hidden_state[0, 0], dim=0)
        torch.testing.assert_close(torch.tensor(output.outputs.embedding), expected, atol=EXACT, rtol=0)
    assert "varlen_attention" in called


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_towers_attention_is_stocks(is_packed, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    with engine(tmp_path) as llm, ops_called() as called:
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.layers.attention import MMEncoderAttention

        with set_current_vllm_config(llm.llm_engine.vllm_config):
            layer = MMEncoderAttention(4, 24, scale=0.3, num_kv_heads=2)
        operands = torch.randn(1 if is_packed else 3, 50, 8 * 24).split([96, 48, 48], -1)
        starts = torch.tensor([0, 9, 10, 50], dtype=torch.int32) if is_packed else None
        torch.testing.assert_close(layer(*operands, cu_seqlens=starts), layer.forward_native(*operands, starts))
    assert called == {"varlen_attention"}


def test_the_sampler_has_vllms_meanings(tmp_path):
    (model := tiny("llama")).save_pretrained(tmp_path)
    prompt, seeded = PROMPTS[0], {"temperature": 1.5, "seed": 7, "logprobs": None}
    likeliest = model(torch.tensor([prompt])).logits[0, -1].topk(2).indices.tolist()
    with engine(tmp_path) as llm:

        def first_tokens(**filters):
            return {item.token_ids[0] for item in generate(llm, [prompt] * 16, 1, temperature=1.0, **filters)}

        assert len(first_tokens(top_k=0)) > 5
        assert first_tokens(top_k=2) <= set(likeliest)
        assert first_tokens(top_p=1e-4) == {likeliest[0]}
        alone = generate(llm, [prompt], 6, **seeded)[0].token_ids
        assert len(set(alone)) > 3
        assert generate(llm, [PROMPTS[1], prompt], 6, **seeded)[1].token_ids == alone
        assert generate(llm, [prompt], 6, **seeded | {"seed": 8})[0].token_ids != alone


def test_a_compiled_model_keeps_our_ops(tmp_path):
    (model := tiny("deepseek_v3")).save_pretrained(tmp_path)
    with engine(tmp_path, enforce_eager=False) as llm, ops_called() as called:
        assert worst_gap(llm, model) < EXACT
    assert called >= {"rms_norm", "apply_rope", "gated_activation", "fused_moe", "mla_attention"}


def test_padding_goes_to_no_expert(tmp_path):
    tiny("qwen3_moe").save_pretrained(tmp_path)
    with engine(tmp_path) as llm:
        from vllm.forward_context import set_forward_context

        (router,) = llm.apply_model(lambda model: model.model.layers[0].mlp.experts.router)
        logits, is_padding = torch.randn(5, 6), torch.arange(5) >= 3
        with set_forward_context(None, llm.llm_engine.vllm_config, is_padding=is_padding):
            _, ids = router.select_experts(torch.randn(5, 128), logits)
    assert ids.tolist() == [*logits[:3].topk(2).indices.tolist(), [-1, -1], [-1, -1]]


@pytest.mark.parametrize(
    "ranks",
    [{"tensor_parallel_size": 2, "enable_expert_parallel": True}, {"pipeline_parallel_size": 2}],
    ids=["tensor and expert", "pipeline"],
)
def test_two_ranks_agree_with_transformers(ranks, tmp_path):
    (model := tiny("qwen3_moe")).save_pretrained(tmp_path)
    with engine(tmp_path, **ranks) as llm:
        assert served(llm) >= {"attention", "moe"}
        assert worst_gap(llm, model) < EXACT
