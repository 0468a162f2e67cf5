import pytest
import torch
import transformers
from tiny_models import greedy_tokens, save_with_tokenizer, tiny_model

from infernel.models import DEFAULT_MODEL, ModelError, load_model
from infernel.models.checkpoint import decoder_from
from infernel.models.decode_loop import DecodeLoop, prefill

PROMPTS = [
    "Hi!",
    "What is the capital of France?",
    "Explain in detail how a paged cache saves memory in an LLM server.",
]


@pytest.fixture(scope="module")
def real_model():
    return transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)


@pytest.mark.network
def test_the_real_checkpoint_gives_transformers_tokens_for_a_ragged_batch(real_model):
    model = load_model(device="cpu", dtype=torch.float32)
    result = model.generate(PROMPTS, max_new_tokens=16)
    assert result.token_ids == [greedy_tokens(real_model, model.encode(prompt), 16) for prompt in PROMPTS]
    assert result.texts[1] == "The capital of France is Paris."


@pytest.mark.slow
@pytest.mark.network
def test_the_real_checkpoint_gives_transformers_tokens_on_the_kernels(real_model, kernel_device):
    model, prompts = load_model(device=kernel_device, dtype=torch.float32), ["Paris is", "One, two,"]
    result = model.generate(prompts, max_new_tokens=3, chat=False)
    assert result.backend.startswith("Triton")
    assert result.token_ids == [greedy_tokens(real_model, model.encode(prompt, chat=False), 3) for prompt in prompts]


def test_each_prompt_streams_until_its_own_end(tmp_path):
    reference = tiny_model("llama")
    stop = greedy_tokens(reference, [5, 6], 3)[-1]
    reference.generation_config.eos_token_id = stop
    pieces = []
    result = load_model(save_with_tokenizer(reference, tmp_path)).generate(
        ["w5 w6", "w9 " * 252], max_new_tokens=9, on_text=lambda *piece: pieces.append(piece)
    )
    assert result.token_ids == [greedy_tokens(reference, [5, 6], 9), greedy_tokens(reference, [9] * 252, 256 - 252)]
    assert result.texts[0] == " ".join(f"w{token}" for token in result.token_ids[0][:-1])
    for index, text in enumerate(result.texts):
        own = [piece for piece in pieces if piece[0] == index]
        assert "".join(piece[1] for piece in own) == text
        assert [piece[2] for piece in own] == [False] * (len(own) - 1) + [True]


def test_a_checkpoint_with_missing_weights_is_refused(tmp_path):
    model = tiny_model("llama")
    model.config.num_hidden_layers = 3
    with pytest.raises(ModelError, match=r"lacks weights, such as model\.layers\.2"):
        load_model(save_with_tokenizer(model, tmp_path))


def test_a_full_cache_refuses_another_token():
    decoder = decoder_from(tiny_model("llama"), torch.device("cpu"))
    cache = decoder.allocate_cache([16, 40])
    with pytest.raises(ValueError, match="sequence 0 needs 17 tokens, and has 16"):
        prefill(decoder, cache, [[1] * 17, [2]])
    loop = DecodeLoop(decoder, cache, [15, 1], prefill(decoder, cache, [[1] * 15, [2]]))
    loop.step()
    with pytest.raises(ValueError, match="the cache is full"):
        loop.step()
