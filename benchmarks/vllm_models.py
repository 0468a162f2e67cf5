"""What the vLLM benchmarks share: real models' shapes with random weights, and calls into an engine's worker."""

import json
from pathlib import Path
from typing import Any

import psutil
import torch
import triton

# Without the first, vLLM looks for its address by connecting a socket to a public one.
QUIET = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_LOOPBACK_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
QUIET |= {"NCCL_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

COMMON = {"hidden_act": "silu", "head_dim": 128, "tie_word_embeddings": False, "dtype": "bfloat16"}
COMMON |= {"num_attention_heads": 32, "max_position_embeddings": 32768, "rope_theta": 1e6, "rms_norm_eps": 1e-6}
LLAMA = COMMON | {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 128256}
LLAMA |= {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}
QWEN3_MOE = COMMON | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "vocab_size": 151936}
QWEN3_MOE |= {"hidden_size": 2048, "num_hidden_layers": 12, "num_key_value_heads": 4, "norm_topk_prob": True}
QWEN3_MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
# No kernel was tuned on Qwen2.5 3B's shape.
QWEN2 = COMMON | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "vocab_size": 151936}
QWEN2 |= {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36, "tie_word_embeddings": True}
QWEN2 |= {"num_attention_heads": 16, "num_key_value_heads": 2}
E4M3 = {"num_bits": 8, "type": "float", "symmetric": True}
FP8_SCHEME = {"targets": ["Linear"], "weights": E4M3 | {"strategy": "channel"}}
FP8_SCHEME |= {"input_activations": E4M3 | {"strategy": "token", "dynamic": True}}
FP8 = {"quant_method": "compressed-tensors", "format": "float-quantized", "ignore": ["lm_head"]}
FP8 |= {"config_groups": {"all": FP8_SCHEME}}
SHAPES = {
    "llama-8b": LLAMA,
    "llama-8b-fp8": LLAMA | {"quantization_config": FP8},
    "qwen3-30b-a3b-12-layers": QWEN3_MOE,
    "qwen2.5-3b": QWEN2,
}
WEIGHT_STD, FP8_STD = 0.02, 64


def engine_options(model: str, folder: Path) -> dict[str, Any]:
    """`model` is a checkpoint or one of `SHAPES`, whose config goes into `folder`."""
    options = {"model": model, "worker_extension_cls": f"{__name__}.Probe"}
    if model not in SHAPES:
        return options
    (folder / "config.json").write_text(json.dumps(SHAPES[model]))
    return options | {"model": str(folder), "load_format": "dummy", "skip_tokenizer_init": True}


class Probe:
    """vLLM adds these methods to its worker."""

    @torch.inference_mode()
    def prepare(self: Any) -> None:
        """Starts to list compiles, and spreads dummy weights, which vLLM draws so near 0 that every token is alike."""
        self.compiled = []
        triton.knobs.compilation.listener = lambda src, **_: self.compiled.append(src.name)
        torch.manual_seed(0)
        for name, weight in self.get_model().named_parameters() if self.load_config.load_format == "dummy" else ():
            if "norm" in name:
                weight.fill_(1)
            elif name.endswith("_scale"):
                weight.fill_(WEIGHT_STD / FP8_STD)
            elif weight.dtype == torch.float8_e4m3fn:
                weight.copy_(torch.empty_like(weight, dtype=torch.bfloat16).normal_(0, FP8_STD))
            elif weight.is_floating_point():  # Large embeddings spread the tokens over the experts.
                weight.normal_(0, 1 if "embed_tokens" in name else WEIGHT_STD)

    def usage(self: Any) -> dict[str, Any]:
        """The Triton kernels compiled or loaded since `prepare`, and the memory that the worker holds."""
        gpu_bytes = torch.cuda.memory_reserved() if self.device.type == "cuda" else 0
        return {"compiled": self.compiled, "gpu_bytes": gpu_bytes, "host_bytes": psutil.Process().memory_info().rss}
