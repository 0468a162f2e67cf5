"""Transformers models of each supported architecture, with a few random weights."""

import torch
import transformers

SHAPE = {
    "vocab_size": 97,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
}
SECOND_LAYER_WINDOWED = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT_CONTEXT = {"rope_theta": 1e4, "original_max_position_embeddings": 64}
CONFIGS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE | SHORT_CONTEXT},
    "mistral": {"sliding_window": 7},
    "qwen2": {**SECOND_LAYER_WINDOWED, "tie_word_embeddings": True},
    "qwen3": {**SECOND_LAYER_WINDOWED, "rope_parameters": {"rope_type": "yarn", "factor": 4.0} | SHORT_CONTEXT},
    "gemma2": {
        "sliding_window": 5,
        "query_pre_attn_scalar": 24,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "mixtral": {"sliding_window": 9, "intermediate_size": 24, "num_local_experts": 3, "num_experts_per_tok": 2},
    "qwen3_moe": {
        "moe_intermediate_size": 24,
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "norm_topk_prob": False,
        "mlp_only_layers": [0],
    },
    "granitemoe": {
        "intermediate_size": 16,
        "num_local_experts": 3,
        "num_experts_per_tok": 2,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.0,
    },
}


def tiny_model(model_type, **changes):
    """Norm weights and biases are random too, so that dropping one shows."""
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | CONFIGS[model_type] | changes)
    model = (
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    )
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.normal_(1 if "norm" in name else 0, 0.2, generator=generator)
    return model


def greedy_tokens(model, ids, count):
    return model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0, len(ids) :].tolist()


def save_with_tokenizer(model, folder):
    """The tokenizer has a token for each of the words w0, w1, ..."""
    import tokenizers

    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(SHAPE["vocab_size"])}, unk_token="w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)
