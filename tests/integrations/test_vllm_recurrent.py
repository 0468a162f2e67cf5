"""Models with gated-delta layers in whole vLLM engines, on the CPU."""

import random

import pytest
import torch
from vllm_engines import EXACT, HYBRID, PROMPTS, engine, generate, ops_called, rows_of_table, served, tiny, worst_gap
from vllm_rehearsal import Rehearsal, Traffic, assert_rehearsed

import infernel

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("without_torchvision")]

CHANGES = {
    "qwen3_next": {"mlp_only_layers": [0, 1], "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "qwen3_5_text": {},
}


def hybrid(model_type, folder):
    """Its heads decay slowly, so that a wrong state still shows many tokens later."""
    model = tiny(model_type, **HYBRID | CHANGES[model_type])
    for name, tensor in model.state_dict().items():
        tensor -= 4 * name.endswith("A_log")
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(("model_type", "is_cached"), [("qwen3_next", False), ("qwen3_5_text", True)])
def test_log_probabilities_are_transformers(model_type, is_cached, tmp_path):
    from vllm import SamplingParams

    model = hybrid(model_type, tmp_path)
    with engine(tmp_path, enable_prefix_caching=is_cached) as llm, ops_called() as called:
        assert "recurrent" in served(llm)
        # The second time the slots are recycled, or the prefixes are cached.
        assert max(worst_gap(llm, model) for _ in range(2)) < EXACT
        (again,) = llm.generate({"prompt_token_ids": PROMPTS[1]}, SamplingParams(max_tokens=1))
        assert bool(again.num_cached_tokens) == is_cached
    assert called >= {"gated_delta_rule", "causal_conv1d"}


def test_the_qwen3_5_that_vllm_has_for_nvidia_gpus(tmp_path):
    """It is another class than on a CPU. Its own Triton norm is interpreted, and takes only 16 bits."""
    from vllm import ModelRegistry
    from vllm.models.qwen3_5.nvidia.model import Qwen3_5ForCausalLM

    ModelRegistry.register_model("Qwen3_5ForNvidia", Qwen3_5ForCausalLM)
    model = hybrid("qwen3_5_text", tmp_path)
    halved, prompt = type(model).from_pretrained(tmp_path, dtype=torch.float16), torch.tensor(PROMPTS[1:2])
    own_error = (halved(prompt).logits - model(prompt).logits).abs().max().item()
    with engine(tmp_path, dtype="float16", hf_overrides={"architectures": ["Qwen3_5ForNvidia"]}) as llm:
        assert served(llm) >= {"attention", "recurrent", "rope"}
        assert ["7", "stock: the model calls its own kernel"] in [row[2:] for row in rows_of_table(llm)]
        assert worst_gap(llm, model) < own_error


def test_draft_tokens_change_no_log_probability(tmp_path, monkeypatch):
    model, draft = hybrid("qwen3_next", tmp_path), tiny("llama")
    for item, folder in (model, tmp_path), (draft, tmp_path / "draft"):
        # Only two tokens are ever likeliest, so that half of the drafts are right.
        head = item.lm_head.weight
        head[0], head[2:] = -head[1], 0
        item.save_pretrained(folder)
    drafts = {"method": "draft_model", "model": str(tmp_path / "draft"), "num_speculative_tokens": 2}
    accepted, rule = set(), infernel.gated_delta_rule

    def noting_accepted(*arguments, **options):
        accepted.update(options["accepted"].tolist() if "accepted" in options else ())
        return rule(*arguments, **options)

    with engine(tmp_path, speculative_config=drafts, enable_prefix_caching=False) as llm:
        monkeypatch.setattr(infernel, "gated_delta_rule", noting_accepted)
        assert worst_gap(llm, model, tokens=12) < EXACT
    assert accepted == {1, 2, 3}


def test_traffic_needs_no_kernel_that_the_rehearsal_missed(tmp_path):
    hybrid("qwen3_5_text", tmp_path)
    draw = random.Random(0)
    with engine(tmp_path, dtype="bfloat16", max_num_seqs=12, max_num_batched_tokens=100) as llm:
        with infernel.use_backend(rehearsal := Rehearsal()):
            llm.collective_rpc("rehearse")
        with infernel.use_backend(traffic := Traffic()):
            for requests in 1, 3, 14:
                generate(llm, [draw.choices(range(300), k=draw.choice([1, 7, 30, 110])) for _ in range(requests)])
    assert {key[0] for key in traffic.keys} >= {"delta_step_kernel", "delta_scan_kernel", "causal_conv1d_kernel"}
    assert_rehearsed(traffic, rehearsal)
