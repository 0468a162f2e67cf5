"""M-RoPE and the fused QK norm in whole vLLM engines, on the CPU."""

from functools import partial

import pytest
import torch
from vllm_engines import EXACT, HYBRID, engine, ops_called, served, tiny, worst_gap
from vllm_images import MROPE

import infernel

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("without_torchvision")]


@pytest.fixture
def rope_calls(monkeypatch):
    calls = []

    def noting(rotate, *arguments, **options):
        calls.append(options)
        rotate(*arguments, **options)

    for name in "apply_rope", "rope_and_write_cache":
        monkeypatch.setattr(infernel, name, partial(noting, getattr(infernel, name)))
    return calls


@pytest.mark.parametrize(
    ("model_type", "changes", "is_eager"),
    [
        ("qwen3", {}, False),
        ("qwen3_5_text", HYBRID | {"rope_parameters": MROPE | {"partial_rotary_factor": 0.5}}, True),
    ],
)
def test_the_qk_norm_is_fused_with_rope_and_the_cache_write(model_type, changes, is_eager, rope_calls, tmp_path):
    (model := tiny(model_type, **changes)).save_pretrained(tmp_path)
    with engine(tmp_path, enforce_eager=is_eager) as llm, ops_called() as called:
        assert "rope" in served(llm)
        assert worst_gap(llm, model) < EXACT
    assert {options["query_weight"].shape for options in rope_calls} == {(model.config.head_dim,)}
    assert not called & {"apply_rope", "write_cache"}


def test_positions_that_differ_by_axis_give_stocks_results(rope_calls, tmp_path):
    """Text has equal ones, so the layers are called as they would be for an image."""
    tiny("qwen3", head_dim=32, rope_parameters={"rope_type": "default", "rope_theta": 100.0}).save_pretrained(tmp_path)
    positions = torch.randint(200, (3, 9), generator=torch.Generator().manual_seed(0))
    with engine(tmp_path) as llm:
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.layers.rotary_embedding import get_rope

        (layer,) = llm.apply_model(lambda model: model.model.layers[0].self_attn)
        del layer.attn
        layer.attn = lambda query, key, value: query + key.repeat(1, 2)
        for interleave in False, True:
            with set_current_vllm_config(llm.llm_engine.vllm_config):
                layer.rotary_emb = rope = get_rope(32, 256, True, MROPE | {"mrope_interleaved": interleave})
            for rows in positions, positions[0]:
                query, key, hidden = torch.randn(9, 128), torch.randn(9, 64), torch.randn(9, 128)
                rope_calls.clear()
                torch.testing.assert_close(
                    rope(rows, query.clone(), key.clone()), rope.forward_native(rows, query, key)
                )
                torch.testing.assert_close(layer(rows, hidden), type(layer).__bases__[1].forward(layer, rows, hidden))
                assert ["query_weight" in options for options in rope_calls] == [False, True, False]
        for module, arguments in (rope, (query, key)), (layer, (hidden,)):
            compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
            results = [call(positions, *map(torch.clone, arguments)) for call in (compiled, module)]
            torch.testing.assert_close(*results)
