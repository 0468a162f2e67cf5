"""Tiny checkpoints, and vLLM engines on them that stay on loopback and report nothing."""

import os
import re
from contextlib import ExitStack, contextmanager

import torch
import transformers

# Without the first, vLLM looks for its address by connecting a socket to a public one.
QUIET = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_LOOPBACK_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
QUIET |= {"NCCL_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
WITH_PLUGIN = QUIET | {"INFERNEL_VLLM": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}

SHAPE = {"vocab_size": 320, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "pad_token_id": 0}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
WINDOWS = {"head_dim": 48, "sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
HYBRID = {"layer_types": ["linear_attention", "linear_attention", "full_attention"], "num_hidden_layers": 3}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "head_dim": 64}
HYBRID |= {"linear_value_head_dim": 16}
CONFIGS = {
    "llama": {},
    "gemma2": {**WINDOWS, "query_pre_attn_scalar": 24, "attn_logit_softcapping": 2.0},
    "gemma3_text": WINDOWS,
    # The global heads are of 512, and the last two layers read the caches of the first two.
    "gemma4_text": {
        **{**WINDOWS, "num_hidden_layers": 4, "layer_types": 2 * WINDOWS["layer_types"], "num_kv_shared_layers": 2},
        **{"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 30.0},
        **{"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 320},
        **{"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32},
    },
    "gpt_oss": {**WINDOWS, "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96}
    | {"rope_parameters": YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "norm_topk_prob": True},
    "deepseek_v3": {
        **{"q_lora_rank": 48, "kv_lora_rank": 256, "qk_nope_head_dim": 32, "qk_rope_head_dim": 64, "v_head_dim": 24},
        **{"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
        **{"num_key_value_heads": 4, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5},
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    },
    "bloom": {},
    "granite_swa": {"sliding_window": 20, "layer_types": WINDOWS["layer_types"]},
}
# The first two are such layers in fp32, or on a GPU that ours is not tuned for.
NEVER_OURS = "linear, unquantized", "LM head, unquantized", "rope in a tower", "RMS norm of Qwen3.5's residual"
# Bounds on `worst_gap`, by what the activations round to. A wrong scale or zero point costs 1 or more.
EXACT, SIXTEEN_BITS, EIGHT_BITS = 2e-4, 0.02, 0.35
# The fusions without Inductor.
TRACED = {"enforce_eager": False, "compilation_config": {"backend": "eager", "ir_enable_torch_wrap": True}}
# The last shares two pages with the first, and the first is cut into chunks that share a batch with decodes.
_TOKENS = torch.randint(3, 300, (120,), generator=torch.Generator().manual_seed(0)).tolist()
PROMPTS = [_TOKENS[:5], _TOKENS[10:100], _TOKENS[10:80] + _TOKENS[:9]]


def tiny(model_type, kind=transformers.AutoModelForCausalLM, std=0.1, **changes):
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | CONFIGS.get(model_type, {}) | changes)
    return randomized(kind.from_config(config, attn_implementation="eager"), std)


def randomized(model, std):
    """Norms and routers' biases too, so that dropping one shows."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.eval().requires_grad_(False).state_dict().items():
        if tensor.is_floating_point():
            is_factor = ("norm" in name.lower() and "weight" in name) or name.endswith(("scale", "scalar"))
            tensor.normal_(int(is_factor), std, generator=generator)
    return model


@contextmanager
def engine(folder, **options):
    """In this process, unless it has several ranks."""
    os.environ.update(WITH_PLUGIN, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    settings = {"dtype": "float32", "enforce_eager": True, "skip_tokenizer_init": True, "kv_cache_memory_bytes": 2**24}
    settings |= {"max_model_len": 160, "max_num_seqs": 4, "max_num_batched_tokens": 48, "block_size": 32}
    with ExitStack() as stack:
        stack.callback(cleanup_dist_env_and_memory)
        llm = LLM(str(folder), **settings | options)
        stack.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


def generate(llm, prompts=PROMPTS, tokens=4, **sampling):
    from vllm import SamplingParams

    settings = SamplingParams(**{"temperature": 0, "logprobs": 5} | sampling, max_tokens=tokens, ignore_eos=True)
    return [item.outputs[0] for item in llm.generate([{"prompt_token_ids": p} for p in prompts], settings)]


def worst_gap(llm, model, tokens=4):
    """The largest difference from Transformers in the likeliest log-probabilities of each step."""
    gaps = []
    for prompt, output in zip(PROMPTS, generate(llm, tokens=tokens), strict=True):
        logits = model(torch.tensor([prompt + [*output.token_ids]])).logits[0, len(prompt) - 1 : -1]
        for row, found in zip(logits.log_softmax(-1), output.logprobs, strict=True):
            gaps += [abs(row[token].item() - item.logprob) for token, item in found.items()]
    return max(gaps)


def rows_of_table(llm):
    """The start-up table's cells: family, layer, count and who serves it."""
    return [
        re.split("  +", line) for table in llm.collective_rpc("infernel_coverage") for line in table.splitlines()[1:]
    ]


def served(llm):
    """The families that the start-up table gives to infernel in every layer, but for those that it never takes."""
    rows = [row for row in rows_of_table(llm) if row[1] not in NEVER_OURS]
    print(*rows, sep="\n")
    return {row[0] for row in rows} - {row[0] for row in rows if row[3] != "infernel"}


@contextmanager
def ops_called():
    from infernel.runtime.mode import forget_calls
    from infernel.runtime.op import CACHES

    forget_calls()
    yield (names := set())
    names |= {name for name, cache in CACHES.items() if cache.calls}
