"""Reads config.json and generation_config.json, and refuses what the decoder would run wrongly."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from infernel.attention.limits import MAX_HEAD_SIZE
from infernel.models.errors import ModelError, refusing
from infernel.models.files import find_file, read_json
from infernel.moe.pairs import MAX_EXPERTS

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "ministral": "MinistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "granitemoe": "GraniteMoeForCausalLM",
}
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
# The other kinds change their frequencies with the sequence's length.
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
# Keys that change the model unless they are empty or false.
_UNSUPPORTED_KEYS = (
    "configuration_files",
    "fusion_config",
    "is_encoder_decoder",
    "kv_sharing_modes",
    "per_layer_config",
    "rope_interleaved",
    "rope_traditional",
)
_POSITIVE_KEYS = (
    "attn_logit_softcapping",
    "decoder_sparse_step",
    "final_logit_softcapping",
    "head_dim",
    "hidden_size",
    "logits_scaling",
    "max_position_embeddings",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "query_pre_attn_scalar",
    "rope_theta",
    "vocab_size",
)
# Generation settings that change even greedy text, with the values at which they do not. Null is always one.
_NEUTRAL_SETTINGS: dict[str, tuple[Any, ...]] = {
    "bad_words_ids": ([],),
    "begin_suppress_tokens": ([],),
    "constraints": ([],),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "force_words_ids": ([],),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "guidance_scale": (1,),
    "min_length": (0, 1),
    "min_new_tokens": (0,),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "penalty_alpha": (0,),
    "sequence_bias": ([], {}),
    "stop_strings": ([],),
    "suppress_tokens": ([],),
    "token_healing": (False,),
    "watermarking_config": (),
}


def build_config(model: str, plain: dict[str, Any]) -> Any:
    """Transformers' config for the content of config.json, but for its dtype."""
    import transformers

    # As plain data first, since Transformers fails on some of these faults without naming them.
    _check_architecture(plain.get("model_type"), plain.get("architectures"))
    _check_keys(plain)
    _check_own_code(model, plain)
    values = {key: value for key, value in plain.items() if key not in ("dtype", "torch_dtype")}
    values["name_or_path"] = model
    if values.get("eos_token_id") is not None:
        values["eos_token_id"] = _token_ids("config.json", values["eos_token_id"])
    if values["model_type"] == "mistral" and "layer_types" in values:
        values["model_type"] = "ministral"  # As `AutoConfig.from_pretrained` reads it.
    with refusing(f"config.json of {model} is not valid"):
        config = transformers.AutoConfig.for_model(**values)
        config.head_dim = _head_size(config)  # Not every model takes null for it.
        check_config(config)
    return config


def check_config(config: Any) -> None:
    _check_architecture(config.model_type, config.architectures)
    _check_keys(config.to_dict())
    rope, activation = config.rope_parameters, activation_name(config)
    rope_type = rope.get("rope_type", "default")
    layer_types = set(getattr(config, "layer_types", None) or ())
    other_layers = layer_types - {"full_attention", "sliding_attention"}
    # Transformers cuts the cache to such a limit, and yet lets the prompt's tokens see past it.
    stray_limits = ["attention_chunk_size"]
    if config.model_type in ("llama", "granitemoe") and layer_types != {"full_attention"}:
        stray_limits.append("sliding_window")
    refusals = {
        "bidirectional attention (use_bidirectional_attention)": getattr(config, "use_bidirectional_attention", False),
        "bidirectional attention (is_causal is false)": not getattr(config, "is_causal", True),
        f"the rope type {rope_type}": rope_type not in _FIXED_ROPE_TYPES,
        "rope_parameters for each layer type": any(isinstance(value, dict) for value in rope.values()),
        "a partial_rotary_factor": rope.get("partial_rotary_factor") not in (None, 1),
        f"the activation {activation!r}": activation not in ACTIVATIONS,
        f"{', '.join(sorted(other_layers))} in layer_types": other_layers,
        **{key: (getattr(config, key, None) or math.inf) < max_positions(config) for key in stray_limits},
    }
    for feature, is_used in refusals.items():
        if is_used:
            raise ModelError(f"{ARCHITECTURES[config.model_type]} with {feature} is not supported")
    _check_sizes(config)


def activation_name(config: Any) -> str:
    return config.hidden_activation if config.model_type == "gemma2" else config.hidden_act


def max_positions(config: Any) -> int:
    """Linear and YaRN scaling stretch the context, and checkpoints often leave the old limit in the config."""
    rope = config.rope_parameters
    if rope.get("rope_type") not in ("linear", "yarn"):
        return config.max_position_embeddings
    original = rope.get("original_max_position_embeddings") or config.max_position_embeddings
    return max(config.max_position_embeddings, int(original * (rope.get("factor") or 1)))


def read_generation_config(model: str, plain: dict[str, Any]) -> tuple[list[int], float]:
    """The end-of-sequence tokens and the repetition penalty. Older checkpoints keep them in config.json."""
    path = find_file(model, "generation_config.json")
    name, settings = (path.name, read_json(path)) if path else ("config.json", plain)
    used = [key for key, neutral in _NEUTRAL_SETTINGS.items() if settings.get(key) not in (None, *neutral)]
    if settings.get("cache_implementation") == "quantized":
        used.append("cache_implementation")
    if used:
        raise ModelError(f"{name} sets {' and '.join(used)}, which would change the text and is not supported")
    penalty = settings.get("repetition_penalty")
    _check_number("repetition_penalty", penalty, "positive", lambda value: value > 0, name)
    return _token_ids(name, settings.get("eos_token_id")), float(penalty or 1)


def _token_ids(file: str, value: Any) -> list[int]:
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) in (int, float) and token % 1 == 0 for token in ids):
        raise ModelError(f"eos_token_id in {file} must be a token id or a list of them, got {value!r}")
    return [int(token) for token in ids]


def _check_architecture(model_type: Any, architectures: Any) -> None:
    """The model type decides, as in Transformers. The class's name only tells of a head for another task."""
    names = list(map(str, architectures)) if isinstance(architectures, list) else []
    if model_type is None:
        raise ModelError("config.json has no model_type")
    if str(model_type) not in ARCHITECTURES:
        named = f"the architecture {names[0]} (model type {model_type})" if names else f"the model type {model_type}"
        raise ModelError(f"{named} is not supported; these model types are: {', '.join(ARCHITECTURES)}")
    if names and all(re.search("For(?!CausalLM)[A-Z]", name) for name in names):
        raise ModelError(f"the architecture {names[0]} is not supported: it is not a causal language model")


def _check_keys(values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        # Each tool has a key of its own: quantization_config, compression_config, quantization, quant_method...
        if re.search("quant|compress(ed|ion)", key) and value and not _is_only_pruned(value):
            raise ModelError(f"config.json has {key}: a quantized checkpoint is not supported")
        if key in _UNSUPPORTED_KEYS and value:
            raise ModelError(f"config.json sets {key}, which is not supported")
    for key in _POSITIVE_KEYS:
        _check_number(key, values.get(key), "positive", lambda value: value > 0)
    for key in "rms_norm_eps", "intermediate_size", "moe_intermediate_size":
        _check_number(key, values.get(key), "0 or more", lambda value: value >= 0)
    for key in "attention_multiplier", "embedding_multiplier", "logits_scaling", "residual_multiplier":
        if values["model_type"] == "granitemoe" and values.get(key, 1) is None:
            raise ModelError(f"{key} in config.json must be a number, got null")
        _check_number(key, values.get(key), "finite", math.isfinite)


def _is_only_pruned(compression: Any) -> bool:
    """compressed-tensors also describes plain weights that merely have many zeros."""
    if not isinstance(compression, dict) or not isinstance(sparsity := compression.get("sparsity_config"), dict):
        return False
    others = "config_groups", "kv_cache_scheme", "quantization_config", "transform_config"
    return sparsity.get("format") == "dense" and not any(map(compression.get, others))


def _check_own_code(model: str, plain: dict[str, Any]) -> None:
    """Nothing tells whether such code computes what Transformers' class does. A name whose file is gone is stale."""
    classes = plain.get("auto_map")
    name = str(classes.get("AutoModelForCausalLM") or "") if isinstance(classes, dict) else ""
    if name and ("--" in name or find_file(model, f"{name.rpartition('.')[0]}.py")):
        raise ModelError(
            f"the model is defined by its own code ({name}), which is never run; "
            f"remove auto_map from config.json to run it as {ARCHITECTURES[plain['model_type']]}"
        )


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _check_sizes(config: Any) -> None:
    heads, rope = config.num_attention_heads, config.rope_parameters
    even_sizes = range(2, MAX_HEAD_SIZE + 1, 2)
    _check_number("head_dim", _head_size(config), f"even and at most {MAX_HEAD_SIZE}", lambda size: size in even_sizes)
    _check_number("num_key_value_heads", config.num_key_value_heads, f"a factor of {heads}", lambda n: heads % n == 0)
    _check_number("sliding_window", getattr(config, "sliding_window", None), "positive", lambda value: value > 0)
    for key in "rope_theta", "factor", "original_max_position_embeddings":
        _check_number(f"rope's {key}", rope.get(key), "positive", lambda value: value > 0)
    if config.model_type in ("mixtral", "granitemoe") or (config.model_type == "qwen3_moe" and config.num_experts):
        experts, top_k = config.num_local_experts, config.num_experts_per_tok
        _check_number("num_local_experts", experts, f"from 1 to {MAX_EXPERTS}", lambda n: 0 < n <= MAX_EXPERTS)
        _check_number("num_experts_per_tok", top_k, f"from 1 to the {experts} experts", lambda k: 0 < k <= experts)


def _check_number(
    key: str, value: Any, expectation: str, holds: Callable[[Any], bool], file: str = "config.json"
) -> None:
    """An absent one passes."""
    if value is None:
        return
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise ModelError(f"{key} in {file} must be a finite number, got {value!r}")
    if not holds(value):
        raise ModelError(f"{key} in {file} must be {expectation}, got {value!r}")
