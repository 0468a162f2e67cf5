"""What mixtures of experts need besides the logits that `test_decoder.py` compares."""

import pytest
import torch
import transformers
from tiny_models import greedy_tokens, save_with_tokenizer, tiny_model

from infernel.models import ModelError, load_model
from infernel.models.checkpoint import decoder_from

CPU = torch.device("cpu")
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Twice the relative error that rounding normal values to each format causes in a gated MLP's three GEMMs.
ERRORS = {"fp8": 0.13, "int8": 0.035, "int4": 0.33}


def assert_gives_transformers_tokens(model, reference, prompts, count):
    result = model.generate(prompts, max_new_tokens=count)
    assert result.token_ids == [greedy_tokens(reference, model.encode(prompt), count) for prompt in prompts]
    return result


@pytest.mark.parametrize(("model_type", "changes"), [("mixtral", {}), ("qwen3_moe", {"norm_topk_prob": True})])
def test_a_saved_checkpoint_gives_transformers_tokens(model_type, changes, tmp_path):
    reference = tiny_model(model_type, **changes)
    model = load_model(save_with_tokenizer(reference, tmp_path))
    assert_gives_transformers_tokens(model, reference, ["w5 w6 w70", "w9"], 8)


@pytest.mark.parametrize("mode", ERRORS)
def test_quantized_experts_lose_only_what_their_format_must(mode):
    model, device = tiny_model("mixtral"), torch.device("cuda") if torch.cuda.is_available() else CPU
    x = torch.randn(20, 48, generator=torch.Generator().manual_seed(0))
    expected = model.model.layers[0].mlp(x[None])[0]
    actual = decoder_from(model, device, quantize=mode).layers[0].mlp(lambda x, _: x, x.to(device), None).cpu()
    assert ERRORS[mode] / 8 < (actual - expected).norm() / expected.norm() < ERRORS[mode]


def test_experts_that_do_not_fill_whole_words_are_refused():
    with pytest.raises(ModelError, match="cannot quantize this model to int4"):
        decoder_from(tiny_model("mixtral", intermediate_size=20), CPU, quantize="int4")


@pytest.mark.slow
@pytest.mark.network
def test_the_real_granite_checkpoint_gives_transformers_tokens():
    reference = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    prompts = ["What is the capital of France?", "Explain how a mixture of experts saves arithmetic."]
    result = assert_gives_transformers_tokens(load_model(GRANITE, dtype=torch.float32), reference, prompts, 24)
    assert "Paris" in result.texts[0]
