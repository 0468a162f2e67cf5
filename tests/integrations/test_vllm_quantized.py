"""Quantized checkpoints in vLLM, against Transformers on the weights that they decode to."""

import pytest
from vllm_checkpoints import INT8_STEP, formats, save_quantized
from vllm_engines import EIGHT_BITS, SIXTEEN_BITS, engine, ops_called, served, tiny, worst_gap

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize("name", formats(64))
def test_linear_layers(name, tmp_path):
    model, is_weight_only = save_quantized(tiny("llama", head_dim=64), name, tmp_path), "8" not in name
    if name == "int8 static":  # One scale for all inputs is coarse, so the oracle rounds and clips as well.
        for projection in [module for path, module in model.named_modules() if path.endswith("_proj")]:
            projection.register_forward_pre_hook(lambda _, x: (x[0] / INT8_STEP).round().clamp(-128, 127) * INT8_STEP)
    with engine(tmp_path, dtype="float16") as llm, ops_called() as called:
        assert "linear" in served(llm)
        assert worst_gap(llm, model) < (SIXTEEN_BITS if is_weight_only else EIGHT_BITS)
    assert called & {"scaled_matmul", "block_scaled_matmul", "gptq_matmul"}


@pytest.mark.parametrize("name", ["fp8 channel", "fp8 blocks"])
def test_experts(name, tmp_path):
    """Every token takes all of them, since rounding could otherwise change a choice."""
    model = save_quantized(tiny("qwen3_moe", head_dim=64), name, tmp_path)
    for layer in model.model.layers:
        layer.mlp.gate.top_k = 6
    with engine(tmp_path, dtype="float16", hf_overrides={"num_experts_per_tok": 6}) as llm, ops_called() as called:
        assert "moe" in served(llm)
        assert worst_gap(llm, model) < EIGHT_BITS
    assert "fused_moe" in called
