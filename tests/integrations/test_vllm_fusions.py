"""What a compiled vLLM model launches, on the CPU. Most cases skip Inductor, which is slow."""

import re

import pytest
import torch
from vllm_checkpoints import save_quantized
from vllm_engines import (
    EIGHT_BITS,
    EXACT,
    SIXTEEN_BITS,
    TRACED,
    WITH_PLUGIN,
    engine,
    ops_called,
    rows_of_table,
    tiny,
    worst_gap,
)

import infernel

pytestmark = pytest.mark.vllm


@pytest.fixture(autouse=True)
def without_compile_cache(monkeypatch):
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")


@pytest.fixture
def launches(monkeypatch):
    """A function that lists what Inductor's code calls between the first two attentions."""
    from torch._inductor.graph import GraphLowering

    def read():
        body = pieces[1].split("def call(")[1].split("return (")[0]
        calls = re.findall(r"^ *(?:\w+ = )?(torch\.ops\.\w+\.\w+|extern_kernels\.\w+|cpp_\w+|\w+\.copy_)", body, re.M)
        return [re.sub(r"torch\.ops\.(vllm\.infernel_|infernel\.)", "", call) for call in calls]

    monkeypatch.setattr(GraphLowering, "save_output_code", staticmethod((pieces := []).append))
    return read


def with_rounded_inputs(model, dtype, group_size):
    """It then differs from the engine only where a value lies between two codes."""

    def round_input(_, inputs):
        codes, scales = infernel.quantize(inputs[0], dtype, group_size)
        return (codes.float().view(*scales.shape, -1) * scales[..., None]).flatten(-2)

    for path, module in model.named_modules():
        if path.endswith("_proj"):
            module.register_forward_pre_hook(round_input)
    return model


def test_inductor_launches_only_our_ops(launches, tmp_path):
    (model := tiny("qwen2")).save_pretrained(tmp_path)
    with engine(tmp_path, dtype="float16", enforce_eager=False) as llm, ops_called() as called:
        assert worst_gap(llm, model) < SIXTEEN_BITS
    assert launches() == ["linear_and_norm", "linear_and_activation", "linear_and_norm", "linear"]
    assert called >= {"rope_and_write_cache", "scaled_matmul", "matmul_and_activation", "matmul_and_rms_norm"}
    assert not called & {"write_cache", "apply_rope"}


def test_gemms_fuse_in_vllms_own_models(tmp_path):
    (model := tiny("qwen3")).save_pretrained(tmp_path)
    with engine(tmp_path, dtype="float16", **TRACED) as llm, ops_called() as called:
        assert worst_gap(llm, model) < SIXTEEN_BITS
    assert called >= {"matmul_and_activation", "matmul_and_rms_norm"}


def test_fp8_is_quantized_in_the_norm_and_the_activation(launches, tmp_path):
    model = save_quantized(tiny("llama", head_dim=64), "fp8 channel", tmp_path)
    with engine(tmp_path, enforce_eager=False) as llm:
        assert worst_gap(llm, with_rounded_inputs(model, torch.float8_e4m3fn, None)) < SIXTEEN_BITS
    assert launches()[::2] == ["quantize", "norm_and_quantize", "activation_and_quantize", "norm_and_quantize"]
    assert launches()[1::2] == 4 * ["scaled_matmul"]


@pytest.mark.parametrize(
    ("model_type", "options", "has_qk_norm"),
    [
        ("gemma3_text", {}, False),  # By vLLM's IR op, after Gemma's own norms.
        ("granite_swa", {}, False),  # By that op, on the projection itself.
        ("qwen3", {"model_impl": "transformers"}, True),
    ],
)
def test_rope_and_the_cache_write_are_one_launch(model_type, options, has_qk_norm, tmp_path, monkeypatch):
    normalises, fused = set(), infernel.rope_and_write_cache

    def noting(*arguments, **options):
        normalises.add(options["query_weight"] is not None)
        fused(*arguments, **options)

    monkeypatch.setattr(infernel, "rope_and_write_cache", noting)
    (model := tiny(model_type)).save_pretrained(tmp_path)
    with engine(tmp_path, **TRACED, **options) as llm, ops_called() as called:
        assert worst_gap(llm, model) < EXACT
    assert normalises == {has_qk_norm}
    assert not called & {"write_cache", "apply_rope"}


def test_the_fused_write_fills_an_fp8_cache(tmp_path):
    (model := tiny("llama")).save_pretrained(tmp_path)
    with engine(tmp_path, kv_cache_dtype="fp8", **TRACED) as llm, ops_called() as called:
        assert 10 * EXACT < worst_gap(llm, model) < 0.3
    assert "rope_and_write_cache" in called


def test_a_rope_of_another_form_is_left_alone(tmp_path):
    """NanoChat's `rotate_half` negates the other half, and its QK norm comes after."""
    (model := tiny("nanochat")).save_pretrained(tmp_path)
    with engine(tmp_path, model_impl="transformers", **TRACED) as llm, ops_called() as called:
        assert worst_gap(llm, model) < EXACT
    assert "write_cache" in called
    assert "rope_and_write_cache" not in called


@pytest.mark.parametrize(
    ("name", "form"), [("int8 channel", (torch.int8, None)), ("fp8 blocks", (torch.float8_e4m3fn, 128))]
)
def test_other_formats_fuse_in_vllms_own_models(name, form, tmp_path):
    model = save_quantized(tiny("qwen3", head_dim=64), name, tmp_path)
    with engine(tmp_path, dtype="float16", **TRACED) as llm, ops_called() as called:
        assert worst_gap(llm, with_rounded_inputs(model, *form)) < EIGHT_BITS
    assert called >= {"rms_norm_and_quantize", "gated_activation_and_quantize"}
    assert "gated_activation" not in called


def test_unquantized_layers_are_ours_for_few_tokens(tmp_path):
    tiny("deepseek_v3").save_pretrained(tmp_path)
    with engine(tmp_path, dtype="float16") as llm:
        from infernel.integrations.vllm.unquantized import MAX_M

        assert {row[3] for row in rows_of_table(llm) if row[0] == "linear"} == {"infernel"}
        (model,) = llm.apply_model(lambda model: model)
        gate, head = model.model.layers[1].mlp.gate, model.lm_head
        gate.set_out_dtype(torch.float32)
        for tokens in 1, MAX_M, MAX_M + 1:
            x = torch.randn(tokens, 128).half()
            for layer, call, dtype in (
                (gate, lambda x: gate(x)[0], torch.float32),
                (head, model.compute_logits, x.dtype),
            ):
                with ops_called() as called:
                    torch.testing.assert_close(call(x), (x.double() @ layer.weight.double().T).to(dtype))
                assert ("scaled_matmul" in called) == (tokens <= MAX_M)


def test_a_named_linear_back_end_and_a_family_left_out_stay_stocks(tmp_path, monkeypatch):
    for name, value in WITH_PLUGIN.items():
        monkeypatch.setenv(name, value)
    # The variable would also change what this process registers for later tests.
    monkeypatch.setattr("infernel.integrations.vllm.passes.chosen_families", lambda: ["attention", "norm"])
    (model := tiny("llama")).save_pretrained(tmp_path)
    with engine(tmp_path, dtype="float16", linear_backend="torch", **TRACED) as llm, ops_called() as called:
        assert {row[3] for row in rows_of_table(llm) if row[0] == "linear"} == {"stock: --linear-backend is torch"}
        assert worst_gap(llm, model) < SIXTEEN_BITS
    assert not called & {"scaled_matmul", "rope_and_write_cache"}


@pytest.mark.parametrize("scales_residual", [False, True])
def test_a_gemm_is_not_fused_across_a_write_to_the_residual(scales_residual, tmp_path):
    """The norm's call also leaves out its last argument, as some of vLLM's layers do."""
    tiny("llama").save_pretrained(tmp_path)
    with engine(tmp_path, dtype="float16"):
        from vllm import ir

        from infernel.integrations.vllm.passes import fuse
        from infernel.integrations.vllm.unquantized import linear

        def layer(x, weight, residual, gain):
            residual = residual * 2
            branch = linear.op(x, weight, None, x.dtype)
            if scales_residual:
                residual.mul_(0.5)
            return ir.ops.fused_add_rms_norm.torch_op(branch, residual, gain, 1e-6)

        def backend(graph, _):
            counts.update(fuse(graph, True))
            return graph.forward

        counts, tensors = {}, [torch.randn(shape).half() for shape in ((3, 16), (8, 16), (3, 8), (8,))]
        with torch.no_grad():
            torch.testing.assert_close(torch.compile(layer, backend=backend, fullgraph=True)(*tensors), layer(*tensors))
    assert counts == ({} if scales_residual else {"GEMM and norm": 1})
