"""A checkpoint gives Transformers' tokens, or is refused by its cause."""

import json
import shutil
from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import greedy_tokens, save_with_tokenizer, tiny_model

from infernel.models import ModelError, load_model

PROMPT = [5, 6, 70, 3, 9, 11, 40, 6]
TEXT = " ".join(f"w{token}" for token in PROMPT)
LAYER, EXPERTS = "model.layers.0.", "model.layers.0.block_sparse_moe.experts."
UP, HEAD, EMBEDDING = LAYER + "mlp.up_proj.weight", "lm_head.weight", "model.embed_tokens.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(model_type):
        return save_with_tokenizer(tiny_model(model_type, eos_token_id=None), tmp_path_factory.mktemp("model"))

    return save


@pytest.fixture
def changed(saved, tmp_path):
    def change(model_type, *edits):
        shutil.copytree(saved(model_type), tmp_path, dirs_exist_ok=True)
        for edit in edits:
            edit(tmp_path)
        return tmp_path

    return change


def keys(name, values):
    def edit(folder):
        path = folder / name
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))

    return edit


def config(**values):
    return keys("config.json", values)


def generation(**values):
    return keys("generation_config.json", values)


def without(name):
    return lambda folder: (folder / name).unlink()


def written(name, data):
    return lambda folder: (folder / name).write_bytes(data)


def tensor(name, make, file="model.safetensors"):
    """`make` is the tensor, or makes it from the others. None removes it."""

    def edit(folder):
        tensors = (
            {key: value.clone() for key, value in load_file(folder / file).items()} if (folder / file).exists() else {}
        )
        tensors[name] = make(tensors).clone() if callable(make) else make
        save_file({key: value for key, value in tensors.items() if value is not None}, folder / file)

    return edit


def sharded(folder):
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"{'ab'[index % 2]}.safetensors" for index, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}, indent=1))
    (folder / "model.safetensors").unlink()


def pickled(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def tokens(folder, **options):
    return load_model(folder, device="cpu", **options).generate(TEXT, max_new_tokens=8).token_ids[0]


def transformers_tokens(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    return greedy_tokens(model, PROMPT, 8)


REFUSED = [
    ("hf_quant_config.json: a quantized", "llama", keys("hf_quant_config.json", {"quant_algo": "FP8"})),
    ("quantize_config.json: a quantized", "llama", keys("quantize_config.json", {"bits": 4}), tensor(UP, None)),
    ("compression_config: a quantized", "llama", config(compression_config={"format": "float-quantized"})),
    ("quantization: a quantized", "llama", config(quantization={"bits": 4})),
    ("quantized checkpoint.*weight_scale", "llama", tensor(UP + "_scale", torch.ones(1))),
    ("torch.int8: a quantized", "llama", tensor(UP, lambda stored: stored[UP].char())),
    ("adapter_config.json: an adapter", "llama", keys("adapter_config.json", {}), without("config.json")),
    ("an adapter.*lora_A", "llama", tensor("up.lora_A.weight", torch.ones(2), "adapter_model.safetensors")),
    ("more.safetensors is not among", "llama", tensor("steering", torch.ones(2), "more.safetensors")),
    ("not use.*q_proj.bias", "mistral", tensor(LAYER + "self_attn.q_proj.bias", torch.ones(64))),
    ("not use.*layers.1", "mistral", config(num_hidden_layers=1)),
    ("not use.*k_norm", "qwen3", config(model_type="llama", sliding_window=None)),
    ("not use.*experts.3", "mixtral", tensor(EXPERTS + "3.w1.weight", torch.ones(24, 48))),
    ("lacks weights.*experts.1.w3", "mixtral", tensor(EXPERTS + "1.w3.weight", None)),
    (r"experts.2.w2.weight .* \[48, 8\]", "mixtral", tensor(EXPERTS + "2.w2.weight", torch.ones(48, 8))),
    ("norm.weight twice", "llama", tensor("norm.weight", torch.ones(48))),
    ("two names", "mixtral", tensor(LAYER + "mlp.gate.weight", torch.ones(3, 48))),
    ("lm_head.weight twice", "llama", sharded, tensor(HEAD, torch.ones(97, 48), "b.safetensors")),
    ("has no b.safetensors", "llama", sharded, without("b.safetensors")),
    ("outside its folder", "llama", sharded, keys(INDEX, {"weight_map": {HEAD: "../a.safetensors"}})),
    ("Git LFS", "llama", written("model.safetensors", b"version https://git-lfs.github.com/spec/v1")),
    ("up_proj.weight .* NaN.*logits are not finite$", "llama", tensor(UP, lambda stored: stored[UP].log())),
    (
        "overflows torch.float16.*use bfloat16",
        "llama",
        config(dtype="float16"),
        tensor(UP, lambda stored: stored[UP] * 1e6),
    ),
    ("is_causal", "qwen2", config(is_causal=False)),
    ("Llama.* sliding_window", "llama", config(sliding_window=4)),
    ("attention_chunk_size", "llama", config(attention_chunk_size=4)),
    ("linear_attention in layer_types", "qwen2", config(layer_types=["linear_attention", "full_attention"])),
    ("partial_rotary_factor", "llama", config(partial_rotary_factor=0.5)),
    ("rope_interleaved", "llama", config(rope_interleaved=True)),
    ("per_layer_config", "mistral", config(per_layer_config={"1": {"sliding_window": 2}})),
    ("own code", "llama", config(auto_map={"AutoModelForCausalLM": "lab/model--own.Model"})),
    ("dtype int8", "llama", config(dtype="int8")),
    ("no model_type", "llama", config(model_type=None)),
    ("num_hidden_layers .* positive, got 0", "llama", config(num_hidden_layers=0)),
    ("num_attention_heads .* positive", "llama", config(num_attention_heads=0)),
    ("num_key_value_heads .* a factor of 4", "llama", config(num_key_value_heads=3)),
    ("rms_norm_eps .* 0 or more", "llama", config(rms_norm_eps=-1e-5)),
    ("head_dim .* at most 256, got 512", "llama", config(head_dim=512)),
    ("head_dim.*15", "llama", config(head_dim=15)),
    ("sliding_window .* positive", "mistral", config(sliding_window=0)),
    ("num_experts_per_tok .* the 3 experts", "mixtral", config(num_experts_per_tok=4)),
    ("residual_multiplier .* got null", "granitemoe", config(residual_multiplier=None)),
    ("rope_theta .* positive", "mistral", config(rope_parameters={"rope_theta": 0.0})),
    ("eos_token_id in generation_config.json", "llama", generation(eos_token_id="</s>")),
    ("generation_config.json sets num_beams and suppress", "llama", generation(suppress_tokens=[0], num_beams=4)),
    ("config.json sets forced_bos", "llama", config(forced_bos_token_id=0), without("generation_config.json")),
    ("generation_config.json is not valid JSON.*line 1", "llama", written("generation_config.json", b'{"a": 1,}')),
    ("tokenizer_config.json is not valid JSON", "llama", written("tokenizer_config.json", b"{")),
    ("config.json is not UTF-8", "llama", written("config.json", '{"note": "café"}'.encode("cp1252"))),
    ("no tokenizer.json", "qwen2", without("tokenizer.json")),
]


@pytest.mark.parametrize("case", REFUSED, ids=lambda case: case[0])
def test_a_refusal_names_its_cause(case, changed):
    with pytest.raises(ModelError, match=case[0]):
        load_model(changed(*case[1:]), device="cpu")


HARMLESS_KEYS = {
    "architectures": ["LLaMAForCausalLM"],
    "auto_map": {"AutoModelForCausalLM": "gone.Model"},
    "compression_config": {"sparsity_config": {"format": "dense"}},
    "is_causal": True,
    "pretraining_tp": 2,
    "quantization_config": None,
    "rope_interleaved": False,
    "sliding_window": None,
    "transformers.js_config": {"kv_cache_dtype": {"fp16": "float16"}},
}
ACCEPTED = {
    "harmless keys": ("llama", config(**HARMLESS_KEYS), generation(do_sample=True, top_p=0.8, num_beams=1)),
    "harmless tensors": (
        "mistral",
        tensor(LAYER + "self_attn.rotary_emb.inv_freq", torch.ones(8)),
        tensor(LAYER + "self_attn.o_proj.bias", torch.zeros(48)),
        tensor("output.weight", torch.ones(2), "consolidated.safetensors"),
    ),
    "layer types": ("mistral", config(layer_types=["full_attention", "sliding_attention"], sliding_window=3)),
    "tied weights that differ": ("llama", config(tie_word_embeddings=True)),
    "tied weights stored twice": ("llama", config(tie_word_embeddings=True), tensor(HEAD, lambda all: all[EMBEDDING])),
    "float64": ("llama", config(dtype="float64")),
    "no dtype": ("llama", config(dtype=None)),
    "pickled": ("mixtral", pickled),
    "sharded": ("mixtral", sharded),
}


@pytest.mark.parametrize("case", ACCEPTED)
def test_what_transformers_loads_gives_its_tokens(case, changed):
    folder = changed(*ACCEPTED[case])
    assert tokens(folder) == transformers_tokens(folder)


@pytest.mark.parametrize("penalty", [0.3, 3.0])
def test_the_repetition_penalty_is_applied(penalty, changed, saved):
    """On a GPU it runs inside the graph."""
    folder = changed("gemma2", generation(repetition_penalty=penalty))
    model, expected = load_model(folder), transformers_tokens(folder)
    assert model.generate(["w1", TEXT], max_new_tokens=8).token_ids[1] == expected != tokens(saved("gemma2"))
    assert model.generate(TEXT, max_new_tokens=8, top_k=1).token_ids[0] == expected


def test_an_answer_ends_at_the_configs_token_or_the_tokenizers(changed, saved):
    endless = tokens(saved("llama"))
    expected = endless[: endless.index(endless[2]) + 1]
    assert tokens(changed("llama", generation(eos_token_id=float(endless[2])), config(eos_token_id=2.0))) == expected
    assert tokens(changed("llama", keys("tokenizer_config.json", {"eos_token": f"w{endless[2]}"}))) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_windows_saved_give_the_same_tokens(encoding, changed):
    template = written("chat_template.jinja", b"w7\n{{ messages[0].content }}\nw8")
    folder = changed("llama", sharded, template, generation(repetition_penalty=3.0))
    expected = tokens(folder)
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert tokens(folder) == expected


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0}])
def test_activations_past_float16_are_reported(options, changed):
    norm = LAYER + "post_attention_layernorm.weight"
    folder = changed("llama", tensor(norm, lambda stored: stored[norm] * 1e3))
    with pytest.raises(ModelError, match=r"logits are not finite for token 1 of answer 1.*use bfloat16"):
        load_model(folder, dtype=torch.float16).generate(TEXT, **options)
    model = load_model(folder, device="cpu", dtype=torch.bfloat16)
    assert len(model.generate(TEXT, max_new_tokens=2, **options).token_ids[0]) == 2


def test_logits_that_turn_nan_in_a_later_step_are_reported(changed, saved):
    """On a GPU that step is a graph's replay."""
    answer = tokens(saved("llama"))
    place = next(place for place in range(2, 7) if answer[place] not in [*PROMPT, *answer[:place]])
    damage = tensor(EMBEDDING, lambda stored: stored[EMBEDDING].index_fill(0, torch.tensor(answer[place]), torch.nan))
    with pytest.raises(ModelError, match=f"token {place + 2} of answer 1: the model's embedding holds NaN"):
        load_model(changed("llama", damage)).generate(TEXT, max_new_tokens=8)
