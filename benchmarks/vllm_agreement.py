"""Compares vLLM's log-probabilities with and without the plugin, beside the distance between two of stock's back ends.

python benchmarks/vllm_agreement.py FOLDER [--only REGEX] [--limit SECONDS]

The models are small and seeded. Every engine scores the same tokens: prompts in chunks, forced decode steps that
share batches with them, and those again after the prefix cache. The plugin runs with vLLM's defaults
(torch.compile, CUDA graphs, the engine in its own process), and stock runs eagerly. Distances are mean absolute
differences. A case agrees if ours from stock is at most 1.5 times that between stock's two, in prefill and in decode.
Qwen3-VL's prompts have images of noise. Qwen3.5 needs FlashInfer, whose delta rule is stock's second.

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
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e4}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
MODELS = {
    "llama": HEADS,
    "gemma3_text": HEADS | {"head_dim": 256, "num_attention_heads": 4, "sliding_window": 128},
    "qwen3_moe": HEADS | {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256},
    "deepseek_v3": {"q_lora_rank": 256, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128}
    | {"num_attention_heads": 16, "num_key_value_heads": 16, "n_routed_experts": 16, "moe_intermediate_size": 256}
    | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "qwen3_5_text": HEADS
    | {"head_dim": 256, "num_hidden_layers": 3, "layer_types": ["linear_attention"] * 2 + ["full_attention"]}
    | {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    | {"rope_parameters": MROPE | {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}},
    "qwen3_vl": HEADS | {"rope_parameters": MROPE | {"mrope_section": [24, 20, 20]}},
    "gpt_oss": HEADS
    | {"head_dim": 64, "sliding_window": 128, "num_local_experts": 16, "num_experts_per_tok": 4}
    | {"hidden_size": 576, "intermediate_size": 576}  # Like 2880, an odd multiple of 64.
    | {"rope_parameters": YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}},
    "gemma4_text": HEADS
    | {"head_dim": 256, "sliding_window": 128, "vocab_size_per_layer_input": VOCABULARY}
    | {"num_experts": 16, "top_k_experts": 4, "moe_intermediate_size": 256},
}
# For each prompt, its images' heights and widths in tokens.
IMAGES = [(2, 3)], [(7, 4), (3, 9)], [], [(10, 10)], [(5, 16)], []
ENGINE = {"skip_tokenizer_init": True, "enable_trace_replay": True, "max_model_len": 1280, "max_num_seqs": 8}
ENGINE |= {"max_num_batched_tokens": 512, "kv_cache_memory_bytes": 2**27, "gpu_memory_utilization": 0.02}
# So stock's GEMMs and sampler are the same whether DeepGEMM and FlashInfer are installed or not.
WITHOUT_EXTRAS = {"VLLM_USE_DEEP_GEMM": "0", "VLLM_DEEP_GEMM_WARMUP": "skip", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
WITHOUT_EXTRAS |= {"VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER": "0"}
# Its first choices for these need FlashInfer and the CuTe DSL.
STOCK_BACK_ENDS = {
    "qwen3_5_text": {"gdn_prefill_backend": "triton"},
    "gemma4_text": {"attention_backend": "TRITON_ATTN"},
}


class Case(NamedTuple):
    model: str
    families: str
    """Those that the start-up table must give to infernel, besides the norms and the sampler."""
    format: str | None = None
    other_linear: str = "auto"
    dtype: str = "bfloat16"


LINEAR = "attention activation linear"
CASES = {
    "qwen3.5": Case("qwen3_5_text", "attention recurrent rope activation"),
    "qwen3-vl": Case("qwen3_vl", "attention vision rope activation"),
    "gpt-oss": Case("gpt_oss", "attention rope routing moe", "MXFP4"),
    "gemma4": Case("gemma4_text", "attention rope activation moe"),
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


def sequences(case: Case) -> list[tuple[dict[str, Any], list[int]]]:
    """Prompts, and the tokens that follow them."""
    has_images = case.model == "qwen3_vl"
    if has_images:
        from vllm_images import VIDEO, with_images
    draw, tokens = random.Random(0), range(VIDEO + 1 if has_images else 3, VOCABULARY)
    pairs = [(draw.choices(tokens, k=n), draw.choices(tokens, k=m)) for n, m in zip(PROMPTS, STEPS, strict=True)]
    return [
        (with_images(prompt, *grids) if has_images else {"prompt_token_ids": prompt}, forced)
        for (prompt, forced), grids in zip(pairs, IMAGES, strict=True)
    ]


def seeded_model(case: Case, folder: Path) -> Any:
    from vllm_engines import tiny

    shape = SHAPE | MODELS[case.model]
    if case.model == "qwen3_vl":
        from vllm_images import TOWER, tiny_qwen3_vl

        return tiny_qwen3_vl(folder, 0.05, TOWER | {"hidden_size": 288, "num_heads": 4}, **shape)
    model = tiny(case.model, std=0.05, **shape)
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # States then last for many tokens.
            tensor -= 4
        elif case.model == "gemma4_text" and name.endswith("q_norm.weight"):  # Its attention has no other scale.
            tensor /= len(tensor) ** 0.5
    return model


def write_checkpoint(case: Case, folder: Path) -> dict[str, Any]:
    """Gives Transformers' scores, in fp32 on the weights that the checkpoint decodes to."""
    import torch
    from vllm_checkpoints import save_quantized

    model = seeded_model(case, folder).to(getattr(torch, case.dtype))
    if case.format:
        save_quantized(model.float(), case.format, folder, group=128)
    else:
        model.save_pretrained(folder)
    model = type(model).from_pretrained(folder / "plain" if case.format else folder, dtype=torch.float32)
    prefill, decode = [], []
    for prompt, forced in sequences(case):
        inputs = {"input_ids": torch.tensor([prompt["prompt_token_ids"] + forced])}
        if "multi_modal_data" in prompt:
            from vllm_images import transformers_inputs

            inputs = transformers_inputs(prompt, forced)
        scores = model(**inputs).logits[0, :-1].log_softmax(-1).gather(1, inputs["input_ids"].T[1:]).flatten().tolist()
        prefill, decode = prefill + scores[: -len(forced)], decode + scores[-len(forced) :]
    return {"prefill": prefill, "decode": decode * 2}


def engine_options(case: Case, side: str) -> dict[str, Any]:
    options = ENGINE | {"dtype": case.dtype}
    if case.model == "qwen3_vl":
        from vllm_images import WITH_IMAGES

        options |= WITH_IMAGES | ({"mm_encoder_attn_backend": "TORCH_SDPA"} if side.startswith("other") else {})
    kernels: dict[str, Any] = {"enable_flashinfer_autotune": False}
    if side == "plugin":
        return options | {"kernel_config": kernels}
    kernels["enable_jit_warmup"] = False
    if not side.startswith("plugin"):
        options |= STOCK_BACK_ENDS.get(case.model, {})
    if side.startswith("other"):
        options["attention_backend"] = "TRITON_MLA" if case.model == "deepseek_v3" else "TRITON_ATTN"
        kernels["linear_backend"] = case.other_linear
        kernels["ir_op_priority"] = {op: ["native"] for op in ("rms_norm", "fused_add_rms_norm", "rotary_embedding")}
        if case.model == "qwen3_5_text":
            options["gdn_prefill_backend"] = "flashinfer"
    return options | {"enforce_eager": True, "kernel_config": kernels}


def admit_qwen(case: Case) -> None:
    if case.model in ("qwen3_5_text", "qwen3_vl"):
        from vllm_images import do_without_torchvision

        do_without_torchvision()


def score(case: Case, side: str, folder: Path) -> dict[str, Any]:
    from vllm_engines import QUIET, served

    os.environ.update(QUIET | WITHOUT_EXTRAS, INFERNEL_VLLM=str(int(side.startswith("plugin"))))
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = str(int(side == "plugin"))
    if side.startswith("other"):  # The delta rule's other decode kernel. No option chooses the convolution's.
        os.environ["VLLM_ENABLE_FLA_PACKED_RECURRENT_DECODE"] = "0"
    from vllm import LLM, SamplingParams

    admit_qwen(case)
    llm = LLM(str(folder / "plain" if side.endswith("dequantized") else folder), **engine_options(case, side))
    results: dict[str, Any] = {"prefill": [], "decode": []}
    if side.startswith("plugin"):
        results["not_served"] = sorted({"norm", "sampler", *case.families.split()} - served(llm))
    else:
        from vllm.model_inspection import collect_layer_backends

        results["backends"] = [repr(layer) for layer in llm.apply_model(collect_layer_backends)[0]]
    pairs, options = sequences(case), {"temperature": 0, "ignore_eos": True, "detokenize": False}
    prompts = [prompt for prompt, _ in pairs]
    forcing = [SamplingParams(max_tokens=len(x), trace_decode_token_ids=x, logprobs=0, **options) for _, x in pairs]
    for _ in "new", "from the prefix cache":
        for (_, forced), output in zip(pairs, llm.generate(prompts, forcing, use_tqdm=False), strict=True):
            steps = zip(forced, output.outputs[0].logprobs, strict=True)
            results["decode"] += [found[token].logprob for token, found in steps]
    outputs = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0, **options), use_tqdm=False)
    for output in outputs:
        steps = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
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
elif __name__ == "__mp_main__":  # vLLM spawns its engine, rather than fork it, if an import has woken the GPU.
    admit_qwen(CASES[sys.argv[-2]])
