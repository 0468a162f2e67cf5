"""Compares vLLM's log-probabilities with and without the plugin, beside the distance between two of stock's back ends.

python benchmarks/vllm_agreement.py FOLDER [--only REGEX] [--limit SECONDS]

The models are small and seeded. Every engine scores the same tokens: prompts in chunks, forced decode steps that
share batches with them, and those again after the prefix cache. The plugin runs with vLLM's defaults
(torch.compile, CUDA graphs, the engine in its own process), and stock runs eagerly. Distances are mean absolute
differences. A case agrees if ours from stock is at most 1.5 times that between stock's two, in prefill and in decode.

Each engine is a process, and many share the GPU. FOLDER gets each one's log, and results.json.
"""

import argparse
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "integrations"))

MAX_RATIO, VOCABULARY = 1.5, 2048
PROMPTS, STEPS = (5, 37, 130, 300, 700, 1100), (64, 40, 64, 24, 48, 64)
SHAPE = {"vocab_size": VOCABULARY, "hidden_size": 512, "intermediate_size": 1024, "max_position_embeddings": 2048}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
MODELS = {
    "llama": HEADS,
    "gemma3_text": HEADS | {"head_dim": 256, "num_attention_heads": 4, "sliding_window": 128},
    "qwen3_moe": HEADS | {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256},
    "deepseek_v3": {"q_lora_rank": 256, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128}
    | {"num_attention_heads": 16, "num_key_value_heads": 16, "n_routed_experts": 16, "moe_intermediate_size": 256}
    | {
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
        | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0}
    },
}
ENGINE = {"skip_tokenizer_init": True, "enable_trace_replay": True, "max_model_len": 1280, "max_num_seqs": 8}
ENGINE |= {"max_num_batched_tokens": 512, "kv_cache_memory_bytes": 2**27, "gpu_memory_utilization": 0.02}
# So stock needs neither package, and chooses the same kernels whether they are installed or not.
WITHOUT_EXTRAS = {"VLLM_USE_DEEP_GEMM": "0", "VLLM_DEEP_GEMM_WARMUP": "skip", "VLLM_USE_FLASHINFER_SAMPLER": "0"}


class Case(NamedTuple):
    model: str
    families: str
    """Those that the start-up table must give to infernel, besides the norms and the sampler."""
    format: str | None = None
    other_linear: str = "auto"
    dtype: str = "bfloat16"


LINEAR = "attention activation linear"
CASES = {
    "deepseek-v3": Case("deepseek_v3", "mla rope activation routing moe"),
    "qwen3-moe": Case("qwen3_moe", "attention rope routing moe"),
    "llama": Case("llama", "attention activation"),
    "gemma3": Case("gemma3_text", "attention rope activation"),
    "qwen3-moe-fp8-blocks": Case("qwen3_moe", "attention rope linear routing moe", "fp8 blocks", "triton"),
    "fp8-tensor": Case("llama", LINEAR, "fp8 tensor", "torch"),
    "fp8-channel": Case("llama", LINEAR, "fp8 channel", "torch"),
    "fp8-blocks": Case("llama", LINEAR, "fp8 blocks", "triton"),
    "w8a8": Case("llama", LINEAR, "int8 channel", "triton"),
    "w4a16": Case("llama", LINEAR, "W4A16", "triton"),
    "gptq": Case("llama", LINEAR, "GPTQ", "triton", "float16"),
    "awq": Case("llama", LINEAR, "AWQ", "triton", "float16"),
}
SIDES = "plugin", "stock", "other"


def sequences() -> list[tuple[list[int], list[int]]]:
    """Prompts, and the tokens that follow them."""
    draw, tokens = random.Random(0), range(3, VOCABULARY)
    return [(draw.choices(tokens, k=n), draw.choices(tokens, k=m)) for n, m in zip(PROMPTS, STEPS, strict=True)]


def write_checkpoint(case: Case, folder: Path) -> dict[str, Any]:
    """Gives Transformers' scores, in fp32 on the weights that the checkpoint decodes to."""
    import torch
    from vllm_checkpoints import save_quantized
    from vllm_engines import tiny

    model = tiny(case.model, std=0.05, **SHAPE | MODELS[case.model]).to(getattr(torch, case.dtype))
    if case.format:
        save_quantized(model.float(), case.format, folder, group=128)
    else:
        model.save_pretrained(folder)
    model = type(model).from_pretrained(folder / "plain" if case.format else folder, dtype=torch.float32)
    prefill, decode = [], []
    for prompt, forced in sequences():
        tokens = torch.tensor(prompt + forced)
        scores = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None]).flatten().tolist()
        prefill, decode = prefill + scores[: len(prompt) - 1], decode + scores[len(prompt) - 1 :]
    return {"prefill": prefill, "decode": decode * 2}


def engine_options(case: Case, side: str) -> dict[str, Any]:
    options = ENGINE | {"dtype": case.dtype}
    if side == "plugin":
        return options
    kernels: dict[str, Any] = {"enable_jit_warmup": False}
    if side.startswith("other"):
        options["attention_backend"] = "TRITON_MLA" if case.model == "deepseek_v3" else "TRITON_ATTN"
        kernels["linear_backend"] = case.other_linear
        kernels["ir_op_priority"] = {op: ["native"] for op in ("rms_norm", "fused_add_rms_norm", "rotary_embedding")}
    return options | {"enforce_eager": True, "kernel_config": kernels}


def score(case: Case, side: str, folder: Path) -> dict[str, Any]:
    from vllm_engines import QUIET, served

    os.environ.update(QUIET | WITHOUT_EXTRAS, INFERNEL_VLLM=str(int(side.startswith("plugin"))))
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = str(int(side == "plugin"))
    from vllm import LLM, SamplingParams

    llm = LLM(str(folder / "plain" if side.endswith("dequantized") else folder), **engine_options(case, side))
    results: dict[str, Any] = {"prefill": [], "decode": []}
    if side.startswith("plugin"):
        results["not_served"] = sorted({"norm", "sampler", *case.families.split()} - served(llm))
    else:
        from vllm.model_inspection import collect_layer_backends

        results["backends"] = [repr(layer) for layer in llm.apply_model(collect_layer_backends)[0]]
    pairs, options = sequences(), {"temperature": 0, "ignore_eos": True}
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in pairs]
    forcing = [SamplingParams(max_tokens=len(x), trace_decode_token_ids=x, logprobs=0, **options) for _, x in pairs]
    for _ in "new", "from the prefix cache":
        for (_, forced), output in zip(pairs, llm.generate(prompts, forcing, use_tqdm=False), strict=True):
            steps = zip(forced, output.outputs[0].logprobs, strict=True)
            results["decode"] += [found[token].logprob for token, found in steps]
    outputs = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0, **options), use_tqdm=False)
    for (prompt, _), output in zip(pairs, outputs, strict=True):
        steps = zip(prompt[1:], output.prompt_logprobs[1:], strict=True)
        results["prefill"] += [found[token].logprob for token, found in steps]
    return results


class Runner:
    def __init__(self, logs: Path, scratch: Path, seconds: float) -> None:
        self.logs, self.scratch, self.deadline = logs, scratch, time.monotonic() + seconds

    def run(self, name: str, side: str) -> dict[str, Any] | None:
        result, start = self.scratch / f"{name}.{side}.json", time.monotonic()
        if start < self.deadline:
            with (self.logs / f"{name}.{side}.log").open("w") as log:
                command = [sys.executable, "-u", __file__, str(self.scratch), "--child", name, side]
                child = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
            # An engine may take seconds more to end, or never do so.
            while child.poll() is None and not result.exists() and time.monotonic() < self.deadline:
                time.sleep(0.2)
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        seconds = time.monotonic() - start
        print(f"{name}, {side}: {'done' if result.exists() else 'FAILED'} after {seconds:.0f} s", flush=True)
        return json.loads(result.read_text()) | {"side": side, "seconds": seconds} if result.exists() else None

    def run_or_substitute(self, name: str, side: str, checkpoint: Future[Any]) -> dict[str, Any] | None:
        """A substitute is named in the results. It tells where a fault lies, and its case does not pass."""
        if not checkpoint.result():
            return None
        if (found := self.run(name, side)) or not (side == "plugin" or CASES[name].format):
            return found
        return self.run(name, "plugin-eager" if side == "plugin" else f"{side}-dequantized")


def compare(runs: dict[str, Any]) -> dict[str, Any]:
    faults = [f"{side} failed" for side in SIDES if not runs[side] or runs[side]["side"] != side]
    faults += [f"used {runs[side]['side']}" for side in SIDES if runs[side] and runs[side]["side"] != side]
    faults += [f"stock serves {family}" for family in (runs["plugin"] or {}).get("not_served", ())]
    distances: dict[str, dict[str, float]] = {"prefill": {}, "decode": {}}
    for phase, found in distances.items():
        for one, two in ("plugin", "stock"), ("other", "stock"), ("plugin", "fp32"), ("stock", "fp32"):
            if runs[one] and runs[two]:
                gaps = [abs(a - b) for a, b in zip(runs[one][phase], runs[two][phase], strict=True)]
                found |= {f"{one} to {two}": statistics.fmean(gaps), f"{one} to {two}, max": max(gaps)}
        ours, theirs = found.get("plugin to stock"), found.get("other to stock")
        if ours is not None and theirs is not None and not ours <= MAX_RATIO * theirs:
            faults.append(f"{phase} is too far")
    engines = {side: {key: run[key] for key in run.keys() - distances} for side, run in runs.items() if run}
    return {**distances, "faults": faults, "engines": engines}


def main(arguments: argparse.Namespace) -> bool:
    arguments.folder.mkdir(parents=True, exist_ok=True)
    names = [name for name in CASES if re.search(arguments.only, name)]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.jobs) as pool:
        runner = Runner(arguments.folder, Path(scratch), arguments.limit)
        runs = {name: {"fp32": pool.submit(runner.run, name, "fp32")} for name in names}
        for side in SIDES:  # The slowest start first.
            for name in names:
                runs[name][side] = pool.submit(runner.run_or_substitute, name, side, runs[name]["fp32"])
        results = {name: compare({side: run.result() for side, run in runs[name].items()}) for name in names}
    (arguments.folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    columns = "plugin to stock", "other to stock", "plugin to fp32", "stock to fp32"
    print(f"| Case | Phase | {' | '.join(columns)} | |\n" + "|---" * 7 + "|")
    for name, result in results.items():
        for phase in "prefill", "decode":
            cells = [f"{result[phase][column]:.4f}" if column in result[phase] else "" for column in columns]
            print(f"| {name} | {phase} | {' | '.join(cells)} | {'; '.join(result['faults']) or 'agrees'} |")
    return not any(result["faults"] for result in results.values())


def child(scratch: Path, name: str, side: str) -> None:
    # Transformers is imported before vLLM can set the last, without which asking for a GPU spoils vLLM's fork.
    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", PYTORCH_NVML_BASED_CUDA_CHECK="1")
    case, folder = CASES[name], scratch / name
    results = write_checkpoint(case, folder) if side == "fp32" else score(case, side, folder)
    (draft := scratch / f"{name}.{side}.draft").write_text(json.dumps(results))
    draft.rename(draft.with_suffix(".json"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", metavar="REGEX", help=f"cases among {', '.join(CASES)}")
    parser.add_argument("--limit", type=float, default=900, metavar="SECONDS", help="end all engines after this long")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="engines at a time, each with about 2 GB")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.child:
        child(given.folder, *given.child)
    else:
        sys.exit(not main(given))
