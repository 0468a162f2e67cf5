"""gpt-oss in whole vLLM engines on the CPU, and other models' clamped gates as layers."""

import pytest
import torch
from vllm_checkpoints import save_quantized
from vllm_engines import EXACT, engine, ops_called, rows_of_table, served, tiny, worst_gap

pytestmark = pytest.mark.vllm

FAMILIES = {"attention", "norm", "rope", "routing", "moe", "sampler"}
# The whole model rounds to bf16, and the oracle does not.
BF16 = 0.1


def gpt_oss(**changes):
    """About a tenth of its gates and ups pass the limit."""
    model = tiny("gpt_oss", **changes)
    for layer in model.model.layers:
        experts = layer.mlp.experts
        experts.gate_up_proj *= 4
        experts.gate_up_proj_bias *= 20
        experts.down_proj /= 8
        experts.down_proj_bias *= 10
    return model


def test_unquantized_experts_give_transformers_log_probabilities(tmp_path):
    (model := gpt_oss()).save_pretrained(tmp_path)
    with engine(tmp_path) as llm, ops_called() as called:
        assert served(llm) >= FAMILIES
        assert worst_gap(llm, model) < EXACT
    assert called >= {"fused_moe", "route_tokens"}


def test_mxfp4_experts_stay_packed(tmp_path):
    """Every token takes all of them, since rounding could otherwise change a choice."""
    model = save_quantized(gpt_oss(num_experts_per_tok=4), "MXFP4", tmp_path)
    with engine(tmp_path, dtype="bfloat16") as llm, ops_called() as called:
        assert served(llm) >= FAMILIES
        assert ["moe", "experts, MXFP4", "2", "infernel"] in rows_of_table(llm)
        (experts,) = llm.apply_model(lambda model: model.model.layers[0].mlp.experts.routed_experts)
        assert (experts.w13_weight.nbytes, experts.w2_weight.nbytes) == (4 * 192 * 128 // 2, 4 * 128 * 96 // 2)
        assert worst_gap(llm, model) < BF16
    assert "fused_moe" in called


def test_mxfp4_blocks_that_two_ranks_share_unevenly(tmp_path):
    model = save_quantized(gpt_oss(num_experts_per_tok=4), "MXFP4", tmp_path)
    with engine(tmp_path, dtype="bfloat16", tensor_parallel_size=2) as llm:
        assert "moe" in served(llm)
        assert worst_gap(llm, model) < BF16


def test_a_clamped_gate_is_stocks_or_is_left_to_stock(tmp_path):
    tiny("qwen3_moe").save_pretrained(tmp_path)
    with engine(tmp_path) as llm:
        from vllm.config import set_current_vllm_config
        from vllm.forward_context import set_forward_context
        from vllm.model_executor.layers.activation import SiluAndMulWithClamp
        from vllm.model_executor.layers.fused_moe import FusedMoEFactory

        from infernel.integrations.vllm.moe import Experts

        def layer(activation, **gate):
            shape = {"num_experts": 2, "top_k": 1, "hidden_size": 32, "intermediate_size": 64}
            return FusedMoEFactory(
                **shape, activation=activation, prefix=f"layers.9.{activation}", **gate
            ).routed_experts

        x, ids = torch.randn(5, 32), torch.zeros(5, 1, dtype=torch.int32)
        with set_current_vllm_config(config := llm.llm_engine.vllm_config), set_forward_context(None, config):
            for activation, alpha, beta in ("silu", 1.0, 0.0), ("swigluoai_uninterleave", 1.702, 1.0):
                experts = layer(activation, swiglu_limit=1.5, swiglu_alpha=alpha, swiglu_beta=beta)
                gate_up, down = experts.w13_weight.normal_(0, 0.3)[0], experts.w2_weight.normal_(0, 0.3)[0]
                experts.quant_method.process_weights_after_loading(experts)
                expected = SiluAndMulWithClamp(1.5, alpha, beta).forward_native(x @ gate_up.T) @ down.T
                with ops_called() as called:
                    result = experts.quant_method.apply(experts, x.clone(), torch.ones(5, 1), ids, None, None)
                assert called == {"fused_moe"}
                torch.testing.assert_close(result, expected)
            (moe := experts.moe_config).swiglu_alpha = 1.5
            verdict = Experts.is_supported_config(Experts, moe, None, None, moe.activation_format)
        assert verdict == (False, "its gate has a slope of 1.5 and a shift of 1.0")
