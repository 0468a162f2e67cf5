"""Times Transformers on a GPU with infernel's attention and experts, beside `sdpa` and the default experts.

python benchmarks/transformers_speed.py [results.json]

The models have real layers' shapes, four layers, a small vocabulary and random bf16 weights. Times are of whole
forward passes without torch.compile, so the host's share counts. Each side's last logits are compared with stock's.
Stock is timed with and without cuDNN's attention, and its faster time counts.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from infernel.integrations.transformers import register
from infernel.testing.results import describe_machine

COMMON = {"vocab_size": 4096, "num_hidden_layers": 4, "num_attention_heads": 32, "head_dim": 128}
MODELS = {
    "Llama 3.1 8B": ("llama", {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}),
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        {"hidden_size": 2048, "moe_intermediate_size": 768, "num_key_value_heads": 4}
        | {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
    ),
}
# Rows and tokens. Rows after the first are padded on the left, by up to half.
BATCHES = (1, 4096), (16, 1024)
PREFILLS, STEPS = 5, 24


def milliseconds(work: Callable[[], object], count: int) -> float:
    """The median, after two calls that compile."""
    times = []
    for _ in range(count + 2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:]) * 1000


def measure(model: torch.nn.Module, tokens: torch.Tensor) -> tuple[dict[str, float], torch.Tensor]:
    rows, length = tokens.shape
    mask = (torch.arange(length + STEPS + 2) >= torch.arange(rows)[:, None] * length // (2 * rows)).to(tokens.device)
    output = None

    def prefill() -> None:
        nonlocal output
        output = model(tokens, attention_mask=mask[:, :length], logits_to_keep=1)

    def step() -> None:
        nonlocal output, length
        length += 1
        output = model(tokens[:, :1], attention_mask=mask[:, :length], past_key_values=output.past_key_values)

    times = {"prefill": milliseconds(prefill, PREFILLS)}
    if model.config._experts_implementation == "grouped_mm":  # As `generate` does where that is the default.
        model.set_experts_implementation("batched_mm")
    return times | {"decode step": milliseconds(step, STEPS)}, output.logits.float()


@torch.no_grad()
def main(device: torch.device) -> None:
    register()
    torch.manual_seed(0)
    results = []
    print("| Model | Batch | Phase | Stock, ms | infernel, ms | Ratio | Logits' RMS difference |\n" + "|---" * 7 + "|")
    for name, (kind, shape) in MODELS.items():
        config = transformers.AutoConfig.for_model(kind, **COMMON, **shape)
        with device:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        default = model.config._experts_implementation
        sides = ("sdpa", default, True), ("sdpa", default, False), ("infernel", "infernel", True)
        for batch in BATCHES:
            tokens, runs = torch.randint(COMMON["vocab_size"], batch, device=device), []
            for attention, experts, uses_cudnn in sides:
                torch.backends.cuda.enable_cudnn_sdp(uses_cudnn)
                model.set_attn_implementation(attention)
                model.set_experts_implementation(experts)
                runs.append(measure(model, tokens))
            (usual, expected), (without_cudnn, _), (ours, logits) = runs
            stock = {phase: min(usual[phase], without_cudnn[phase]) for phase in usual}
            difference = float((logits - expected).norm() / expected.norm())
            for phase in stock:
                case = {"model": name, "batch": batch, "phase": phase, "stock_experts": default}
                case |= {"with_cudnn_ms": usual[phase], "without_cudnn_ms": without_cudnn[phase]}
                results.append(case | {"stock_ms": stock[phase], "infernel_ms": ours[phase], "difference": difference})
                times = f"{stock[phase]:.2f} | {ours[phase]:.2f} | {stock[phase] / ours[phase]:.2f}"
                print(f"| {name} | {batch[0]} x {batch[1]} | {phase} | {times} | {difference:.1%} |", flush=True)
    if sys.argv[1:]:
        machine = describe_machine(device) | {"transformers": transformers.__version__}
        Path(sys.argv[1]).write_text(json.dumps({"machine": machine, "results": results}, indent=1) + "\n")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU.")
    main(torch.device("cuda"))
