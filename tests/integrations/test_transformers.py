"""Tiny seeded models, on infernel and on Transformers' eager code."""

import copy
from functools import cache, partial
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from catalogue_cases import launches_of
from torch.utils._python_dispatch import TorchDispatchMode

import infernel
from infernel.integrations.transformers import register

transformers = pytest.importorskip("transformers")
masking = pytest.importorskip("transformers.masking_utils")

SHAPE = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
SHAPE |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GQA = {"num_key_value_heads": 2, "head_dim": 8}
HYBRID = GQA | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
MOE = {"num_local_experts": 4, "num_experts_per_tok": 2}
MLA = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "num_key_value_heads": 4,
}
DEEPSEEK = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
QWEN3_5 = GQA | {"layer_types": ["linear_attention", "full_attention"], "rope_parameters": MROPE}
QWEN3_5 |= {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
# The last two layers read the keys of the first two. The global heads are of 512.
GEMMA4 = HYBRID | {"num_hidden_layers": 4, "layer_types": 2 * HYBRID["layer_types"], "num_kv_shared_layers": 2}
GEMMA4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
GEMMA4 |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
DECODERS = {
    "llama": GQA,
    "mistral": GQA | {"sliding_window": 4},
    "gemma2": HYBRID | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gemma3_text": HYBRID,
    "gemma4_text": GEMMA4,
    "gpt_oss": HYBRID | MOE,  # Sinks, and experts that are transposed, interleaved and biased.
    "llama4_text": GQA | MOE | {"attention_chunk_size": 4, "intermediate_size_mlp": 48},
    "mixtral": GQA | MOE,
    "qwen3_moe": GQA | QWEN_MOE,
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5 | QWEN_MOE | {"shared_expert_intermediate_size": 16},
    "deepseek_v3": MLA | DEEPSEEK | {"moe_intermediate_size": 16},
    "phi3": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
}
BART = {
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "init_std": 0.2,
}
TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 32}
TOWER |= {"patch_size": 2, "num_position_embeddings": 16, "deepstack_visual_indexes": [0], "initializer_range": 0.2}
IMAGE_TOKEN = 128
VL_TEXT = SHAPE | GQA | {"vocab_size": IMAGE_TOKEN + 1, "rope_parameters": MROPE}
QWEN3_VL = {"text_config": VL_TEXT, "vision_config": TOWER, "image_token_id": IMAGE_TOKEN}
OTHERS = {
    "qwen3_vl": ("AutoModelForImageTextToText", QWEN3_VL),
    "qwen3_vl_moe": ("AutoModelForImageTextToText", QWEN3_VL | {"text_config": VL_TEXT | QWEN_MOE}),
    "bert": ("AutoModel", {}),
    "modernbert": ("AutoModel", {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2}),
    "bart": ("AutoModelForSeq2SeqLM", BART),
    "t5": ("AutoModel", {"d_ff": 48}),
    "bloom": ("AutoModelForCausalLM", {}),
}

TOKENS = torch.randint(3, 128, (3, 9), generator=torch.Generator().manual_seed(0))
LEFT = (torch.arange(9) >= torch.tensor([[0], [3], [7]])).long()
PADDING = {"left": LEFT, "right": LEFT.flip(1), "holes": LEFT.roll(2, 1)}
PACKED = torch.tensor([[0, 1, 0, 1, 2, 3, 4, 5, 0], list(range(9)), [0, 0, 1, 2, 3, 4, 0, 1, 2]])


@pytest.fixture(autouse=True)
def inference():
    register()
    with torch.no_grad():
        yield


def build(name, implementation, **changes):
    auto, shape = OTHERS.get(name) or ("AutoModelForCausalLM", DECODERS[name])
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(SHAPE | shape | changes))
    torch.manual_seed(0)
    choice = {"attn_implementation": implementation, "experts_implementation": implementation}
    model = getattr(transformers, auto).from_config(config, **choice).eval()
    for parameter in model.parameters():
        if not parameter.any():  # Biases start at 0, where leaving them out would not show.
            parameter.normal_(0, 0.2)
    return model


@cache
def pair(name):
    return build(name, "infernel"), build(name, "eager")


def assert_same(name, run, **changes):
    ours, eager = [build(name, kind, **changes) for kind in ("infernel", "eager")] if changes else pair(name)
    with patch.object(infernel, "paged_attention", wraps=infernel.paged_attention) as op:
        result = run(ours)
    assert op.called
    torch.testing.assert_close(result, run(eager), atol=1e-4, rtol=1e-4)


def generated_logits(model, mask, tokens=TOKENS, steps=4, **options):
    options |= {
        "max_new_tokens": steps,
        "min_new_tokens": steps,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    tokens, mask = tokens.to(model.device), mask.to(model.device)
    return torch.stack(model.generate(tokens, attention_mask=mask, disable_compile=True, **options).logits).cpu()


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize(("padding", "kind"), [("left", "dynamic"), ("left", "static"), ("right", "dynamic")])
def test_padded_generation_gives_eagers_logits(name, padding, kind):
    # A query that sees no key has no right answer, and a window can leave right padding with none.
    mask = LEFT if padding == "left" else (torch.arange(9) < torch.tensor([[9], [7], [8]])).long()
    if name == "llama4_text" and padding == "right":
        mask = mask[:, 1:]
    if (name, kind) == ("llama4_text", "static") and transformers.__version__.startswith("5.17."):
        pytest.skip("this release cannot make a static cache's chunked mask, for eager either")
    assert_same(
        name, partial(generated_logits, mask=mask, tokens=TOKENS[:, : mask.shape[1]], cache_implementation=kind)
    )


@pytest.mark.parametrize("name", ["llama", "gemma2", "llama4_text", "bert", "modernbert"])
@pytest.mark.parametrize("padding", PADDING)
def test_a_padded_batch(name, padding):
    mask = PADDING[padding]
    assert_same(name, lambda model: model(TOKENS, attention_mask=mask)[0][mask.bool()])


@pytest.mark.parametrize("padding", PADDING)
def test_layers_that_take_only_the_last_queries(padding):
    mask = PADDING[padding]
    assert_same(
        "gemma4_text", lambda model: model(TOKENS, attention_mask=mask, logits_to_keep=5).logits[mask[:, 4:] > 0]
    )


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "llama4_text"])
def test_packed_sequences(name):
    assert_same(name, lambda model: model(TOKENS, position_ids=PACKED, use_cache=False).logits)


def test_packed_sequences_with_their_bounds():
    ours, eager = pair("gemma2")
    bounds = torch.tensor([0, 2, 8, 9], dtype=torch.int32)
    logits = ours(TOKENS[:1], position_ids=PACKED[:1], cu_seq_lens_q=bounds, cu_seq_lens_k=bounds).logits
    torch.testing.assert_close(logits, eager(TOKENS[:1], position_ids=PACKED[:1], use_cache=False).logits)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_a_prompt_in_chunks(kind):
    assert_same("gemma2", partial(generated_logits, mask=LEFT, prefill_chunk_size=3, cache_implementation=kind))


@pytest.mark.parametrize("padding", PADDING)
def test_cross_attention(padding):
    assert_same("bart", partial(generated_logits, mask=PADDING[padding], num_beams=2))
    assert_same("bart", lambda model: model(TOKENS, PADDING[padding], decoder_input_ids=TOKENS[:, :5]).logits)


def test_a_vision_tower_which_makes_no_mask():
    config = transformers.ViTConfig(**SHAPE, image_size=8, patch_size=2)
    model, pixels = transformers.ViTModel(config).eval(), torch.randn(2, 3, 8, 8)
    expected = model(pixels)[0]
    model.set_attn_implementation("infernel")
    with patch.object(infernel, "paged_attention", wraps=infernel.paged_attention) as op:
        torch.testing.assert_close(model(pixels)[0], expected, atol=1e-4, rtol=1e-4)
    assert op.called


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_vl_moe"])
def test_padded_generation_after_images(name):
    """Four patches make a token. The last row has no image."""
    tokens, grids = TOKENS.clone(), torch.tensor([[1, 4, 6], [1, 4, 2]])
    tokens[0, 1:7] = tokens[1, 5:7] = IMAGE_TOKEN
    pixels = torch.randn(32, 24, generator=torch.Generator().manual_seed(0))
    images = {"pixel_values": pixels, "image_grid_thw": grids, "mm_token_type_ids": (tokens == IMAGE_TOKEN).int()}
    assert_same(name, partial(generated_logits, mask=LEFT, tokens=tokens, **images))


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        ours, eager = (model(TOKENS).logits for model in pair("llama"))
    torch.testing.assert_close(ours, eager, atol=0.15, rtol=0)


@pytest.mark.parametrize("is_in_a_graph", [False, True])
def test_every_mask_of_five_keys_is_described_exactly(is_in_a_graph, monkeypatch):
    """With equal logits and one-hot values, attention returns the mask that it applied."""
    monkeypatch.setattr("infernel.integrations.transformers._masks.is_recording", lambda device: is_in_a_graph)
    attention, describe = transformers.AttentionInterface()["infernel"], masking.AttentionMaskInterface()["infernel"]
    masks = torch.tensor(list(product([False, True], repeat=5)))
    whole = masks[masks.int().diff(prepend=torch.zeros(32, 1)).eq(1).sum(1) <= 1]
    two_way, chunked = {"allow_is_bidirectional_skip": False}, {"config": SimpleNamespace(attention_chunk_size=2)}
    for real, (queries, offset) in product(
        [whole] if is_in_a_graph else [whole, masks], [(5, 0), (3, 2), (1, 4), (2, 1)]
    ):
        for function, size, kind in [
            (masking.causal_mask_function, None, {}),
            (masking.sliding_window_causal_mask_function(2), 2, {}),
            (masking.chunked_causal_mask_function(2, real.int().argmax(1)), 2, chunked),
            (masking.bidirectional_mask_function, None, two_way),
            (masking.sliding_window_bidirectional_mask_function(1), 1, two_way),
        ]:
            options = {"q_offset": offset, "mask_function": function, "attention_mask": real, "local_size": size}
            expected = masking.sdpa_mask(len(real), queries, 5, **options, allow_is_causal_skip=False)[:, 0]
            values = torch.eye(5).expand(len(real), 1, 5, 5)
            mask = describe(len(real), queries, 5, **options, **kind)
            weights = attention(None, 0 * values[:, :, :queries], values, values, mask)[0][:, :, 0]
            torch.testing.assert_close(weights, expected / expected.sum(2, keepdim=True).clamp(min=1))


@pytest.mark.parametrize("name", ["gpt_oss", "mixtral"])
def test_the_kernels_give_eagers_logits(name, kernel_device):
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]])
    run = partial(generated_logits, mask=mask, tokens=TOKENS[:2, :6], steps=2)
    layer = {"num_hidden_layers": 1} | ({"layer_types": ["sliding_attention"]} if name == "gpt_oss" else {})
    ours = run(build(name, "infernel", **layer).to(kernel_device))
    torch.testing.assert_close(ours, run(build(name, "eager", **layer)), atol=1e-4, rtol=1e-4)


def test_a_growing_cache_compiles_nothing_new():
    pytest.importorskip("triton")
    from infernel.testing.cross_compile import TARGETS

    def geometry(length):
        query, key = (torch.empty(2, *shape, 64, device="meta").half() for shape in [(4, 1), (2, length)])
        step = partial(transformers.AttentionInterface()["infernel"], None, query, key, key, None)
        return launches_of(step, TARGETS["sm_90"])[0].arguments["key_cache"].geometry

    assert geometry(100) == geometry(101) == geometry(4096)


@pytest.mark.parametrize(
    ("activation", "op"), [("gelu", "fused_moe"), ("gelu_pytorch_tanh", "fused_moe"), ("relu2", "grouped_matmul")]
)
def test_the_experts_activation(activation, op):
    with patch.object(infernel, op, wraps=getattr(infernel, op)) as spy:
        assert_same("mixtral", lambda model: model(TOKENS).logits, hidden_act=activation)
    assert spy.called


@pytest.mark.parametrize(("alpha", "op"), [(1.702, "fused_moe"), (1.0, "grouped_matmul")])
def test_gpt_oss_experts_with_a_limit_that_binds(alpha, op):
    def run(model):
        for layer in model.model.layers:
            layer.mlp.experts.alpha, layer.mlp.experts.limit = alpha, 0.5
        return model(TOKENS).logits

    with patch.object(infernel, op, wraps=getattr(infernel, op)) as spy:
        assert_same("gpt_oss", run, sliding_window=32)
    assert spy.called


@pytest.mark.parametrize("name", ["gemma4_text", "gpt_oss", "qwen3_5_moe_text", "qwen3_vl_moe"])
def test_a_layers_experts_are_one_call(name):
    with patch.object(infernel, "fused_moe", wraps=infernel.fused_moe) as op:
        (model := pair(name)[0])(TOKENS)
    assert op.call_count == model.config.get_text_config().num_hidden_layers


def compiled(model, backend):
    torch.compiler.reset()
    return torch.compile(model.forward, fullgraph=True, backend=backend)


def test_decode_steps_compile_into_one_graph():
    ours, eager = (build("gpt_oss", kind, sliding_window=32) for kind in ("infernel", "eager"))

    def decode(model, step):
        cache, mask = transformers.StaticCache(model.config, 16), torch.nn.functional.pad(LEFT, (0, 7), value=1)
        model(TOKENS, attention_mask=mask, past_key_values=cache)
        return step(TOKENS[:, :1], attention_mask=mask, past_key_values=cache).logits

    torch.testing.assert_close(decode(ours, compiled(ours, "aot_eager")), decode(eager, eager), atol=1e-4, rtol=1e-4)


def test_packed_sequences_compile_into_one_graph():
    ours, eager = (build("mixtral", kind, num_hidden_layers=1) for kind in ("infernel", "eager"))
    logits = [run(TOKENS, position_ids=PACKED, use_cache=False).logits for run in (compiled(ours, "eager"), eager)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)


def test_a_static_caches_step_reads_nothing_back():
    class NoReads(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            assert op not in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
            return op(*arguments, **options or {})

    model = pair("gemma2")[0]
    cache = transformers.StaticCache(model.config, 16)
    model(TOKENS, attention_mask=LEFT, past_key_values=cache)
    with NoReads():
        model(TOKENS[:, :1], attention_mask=torch.nn.functional.pad(LEFT, (0, 1), value=1), past_key_values=cache)


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_continuous_batching(name):
    ours, eager = build(name, "infernel").to("cuda" if torch.cuda.is_available() else "cpu"), pair(name)[1]
    prompts = [TOKENS[0].tolist(), TOKENS[1, :2].tolist(), TOKENS.flatten()[:21].tolist()]
    settings = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0)
    page = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    if page == "block_size" and ours.device.type == "cpu":
        pytest.importorskip("psutil", reason="this release sizes its cache by it")
    batching = transformers.ContinuousBatchingConfig(**{page: 4}, num_blocks=64, max_batch_tokens=8)
    with patch.object(infernel, "paged_attention", wraps=infernel.paged_attention) as op:
        results = ours.generate_batch(prompts, settings, batching, progress_bar=False).values()
    assert op.called
    assert len(results) == len(prompts)
    for result in results:
        logits = eager(torch.tensor([result.prompt_ids + result.generated_tokens])).logits
        assert result.generated_tokens == logits[0, -7:-1].argmax(1).tolist()


def with_mask_from(**overlay):
    model = pair("llama")[0]
    return masking.create_causal_mask(model.config, torch.empty(3, 9, 0), None, None, **overlay)


def llama(**options):
    return pair("llama")[0](TOKENS, **options)


BOUNDS = torch.tensor([0, 4, 7])
REFUSED = {
    "4D attention_mask": lambda: llama(attention_mask=torch.zeros(3, 1, 9, 9)),
    "output_attentions": lambda: llama(output_attentions=True),
    "argument temperature_of_heads": lambda: llama(temperature_of_heads=2.0),
    "cu_seq_lens_q with an attention_mask": lambda: llama(attention_mask=LEFT, cu_seq_lens_q=BOUNDS),
    "do not rise from 0": lambda: pair("llama")[0](TOKENS[:1], cu_seq_lens_q=BOUNDS, cu_seq_lens_k=BOUNDS),
    "dropout": lambda: build("llama", "infernel", attention_dropout=0.1).train()(TOKENS),
    "position_bias": lambda: build("t5", "infernel")(TOKENS, decoder_input_ids=TOKENS),
    "edits its attention mask": lambda: build("bloom", "infernel")(TOKENS),
    "reads or edits": lambda: with_mask_from()[:, :, :, 1:],
    "custom mask function": lambda: with_mask_from(and_mask_function=lambda batch, head, query, key: key != 3),
    "block_sequence_ids": lambda: with_mask_from(block_sequence_ids=torch.tensor([[-1, 0, 0, *6 * [-1]]] * 3)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_honoured_is_named(cause):
    with pytest.raises(NotImplementedError, match=cause):
        REFUSED[cause]()


@pytest.mark.parametrize("setter", ["set_attn_implementation", "set_experts_implementation"])
def test_attention_and_experts_each_refuse_gradients(setter):
    model = build("mixtral", "eager")
    getattr(model, setter)("infernel")
    with torch.enable_grad(), pytest.raises(NotImplementedError, match="computes no gradients"):
        model(TOKENS)


def test_a_hole_is_named_where_it_cannot_be_looked_for_first():
    with pytest.raises(RuntimeError, match="a hole in attention_mask"):
        generated_logits(pair("llama")[0], PADDING["right"], cache_implementation="static")


@pytest.mark.network
@pytest.mark.parametrize(
    "checkpoint",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", marks=pytest.mark.slow),
    ],
)
def test_a_checkpoint_writes_the_same_text(checkpoint):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint, padding_side="left")
    prompts = tokenizer(["The capital of France is", "One, two,"], padding=True, return_tensors="pt")
    choice = {"attn_implementation": "infernel", "experts_implementation": "infernel"}
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32, **choice)
    ours = tokenizer.batch_decode(model.generate(**prompts, max_new_tokens=12, do_sample=False))
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    assert ours == tokenizer.batch_decode(model.generate(**prompts, max_new_tokens=12, do_sample=False))
    assert "Paris" in ours[0]
