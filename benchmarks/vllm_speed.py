"""Times a whole vLLM engine with and without infernel, with the same settings and the same random requests.

python benchmarks/vllm_speed.py MODEL [MODEL ...] [--json FILE] [--engine JSON] [--context TOKENS]

A model is a checkpoint's name or folder, or a shape with random weights. Each side starts twice in a process of its
own: with empty caches, and then with those that the first start left. The second one is timed:

- A decode step, from the difference between a short and a long answer to prompts that are in the prefix cache.
- The first token after a prompt of 8 times the context.
- 256 requests at once, with prompts of up to 1.5 times the context and answers of up to half of it: the time for an
  output token, greedy and with top-p, and while streaming the 99th percentile of the time between a request's tokens.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

STARTED = time.perf_counter()

import torch  # noqa: E402
from vllm_models import QUIET, SHAPES, engine_options  # noqa: E402

BATCHES, MIXED_REQUESTS = (1, 32, 128), 256
GRAPH_SIZES = [1, 2, 4, 8, 16, 24, 32, *range(48, 128, 16), *range(128, 257, 32)]
CACHE_FOLDERS = "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"
PEER = "stock vLLM"


class Traffic:
    """Seeded requests to one engine. Its methods give seconds."""

    def __init__(self, llm: Any, context: int) -> None:
        self.llm, self.context, self.draw = llm, context, random.Random(0)
        self.vocabulary = range(llm.model_config.get_vocab_size())

    def prompt(self, length: int) -> dict[str, Any]:
        return {"prompt_token_ids": self.draw.choices(self.vocabulary, k=length)}

    def settings(self, tokens: int, **options: Any) -> Any:
        from vllm import SamplingParams

        return SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False, **{"temperature": 0} | options)

    def generate(self, prompts: list[dict[str, Any]], lengths: list[int], **options: Any) -> float:
        settings, start = [self.settings(length, **options) for length in lengths], time.perf_counter()
        outputs = self.llm.generate(prompts, settings, use_tqdm=False)
        seconds = time.perf_counter() - start
        if [len(item.outputs[0].token_ids) for item in outputs] != lengths:
            raise RuntimeError("an answer was cut short: raise max_model_len")
        return seconds

    def decode_step(self, batch: int) -> float:
        """The steps that count see the context on average."""
        short, long = self.context // 32, 5 * self.context // 32
        prompts = [self.prompt(self.context - (short + long) // 2) for _ in range(batch)]
        self.generate(prompts, [short] * batch)
        pairs = [[self.generate(prompts, [length] * batch) for length in (short, long)] for _ in range(3)]
        return statistics.median(slow - fast for fast, slow in pairs) / (long - short)

    def first_token(self) -> float:
        return statistics.median([self.generate([self.prompt(8 * self.context)], [1]) for _ in range(6)][1:])

    def mixed(self) -> tuple[list[dict[str, Any]], list[int]]:
        between, context, requests = self.draw.randint, self.context, range(MIXED_REQUESTS)
        prompts = [self.prompt(between(context // 16, 3 * context // 2)) for _ in requests]
        return prompts, [between(context // 32, context // 2) for _ in requests]

    def meet_every_size(self) -> None:
        """Stock compiles some kernels on first use, which is not to be timed. Triton tells multiples of 16 apart."""
        for length in sorted({n * 2**power // 4 for n in (4, 5, 6) for power in range(self.context.bit_length() + 2)}):
            self.generate([self.prompt(length)], [1])
            self.generate([self.prompt(length + 1)], [1])

    def mixed_token(self, **options: Any) -> float:
        self.generate([self.prompt(self.context // 16) for _ in range(64)], [1 + i // 4 for i in range(64)], **options)
        prompts, lengths = self.mixed()
        return self.generate(prompts, lengths, **options) / sum(lengths)

    def slow_gap(self) -> float:
        from vllm.sampling_params import RequestOutputKind

        engine, latest, gaps = self.llm.llm_engine, {}, []
        for index, (prompt, length) in enumerate(zip(*self.mixed(), strict=True)):
            engine.add_request(f"stream {index}", prompt, self.settings(length, output_kind=RequestOutputKind.DELTA))
        while engine.has_unfinished_requests():
            requests, now = [item.request_id for item in engine.step()], time.perf_counter()
            gaps += [now - latest[request] for request in requests if request in latest]
            latest |= dict.fromkeys(requests, now)
        return statistics.quantiles(gaps, n=100)[-1]

    def measure(self) -> Iterator[tuple[str, float]]:
        for batch in BATCHES:
            yield f"step at batch {batch}", self.decode_step(batch)
        yield f"first token after {8 * self.context}", self.first_token()
        self.meet_every_size()
        yield f"a token of {MIXED_REQUESTS} mixed requests", self.mixed_token()
        yield f"a token of {MIXED_REQUESTS} mixed requests, top-p", self.mixed_token(temperature=0.8, top_p=0.95)
        yield "99th percentile between tokens", self.slow_gap()


def run_engine(arguments: argparse.Namespace, folder: Path, caches: str) -> dict[str, Any]:
    from vllm import LLM

    options = engine_options(arguments.models[0], folder) | {"max_model_len": 33 * arguments.context // 4}
    options |= {"max_num_seqs": MIXED_REQUESTS, "max_num_batched_tokens": 8 * arguments.context}
    llm = LLM(**options | {"compilation_config": {"cudagraph_capture_sizes": GRAPH_SIZES}} | arguments.engine)
    seconds = {f"start-up, {caches} caches": time.perf_counter() - STARTED}
    llm.collective_rpc("prepare")
    if caches == "warm":
        seconds |= Traffic(llm, arguments.context).measure()
    cache, compiled = llm.llm_engine.vllm_config.cache_config, llm.collective_rpc("usage")[0]["compiled"]
    return {"seconds": seconds, "kv_cache_tokens": cache.num_gpu_blocks * cache.block_size, "compiled": compiled}


def run_side(arguments: argparse.Namespace, model: str, has_plugin: bool) -> dict[str, Any]:
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        variables = QUIET | {name: f"{folder}/{name}" for name in CACHE_FOLDERS}
        variables["INFERNEL_VLLM"] = str(int(has_plugin))
        command = [sys.executable, __file__, model, f"--context={arguments.context}"]
        command += [f"--engine={json.dumps(arguments.engine)}", "--child", folder]
        for caches in "cold", "warm":
            if subprocess.run([*command, caches], env=os.environ | variables, stdout=sys.stderr).returncode:
                sys.exit(f"{model} failed {'with' if has_plugin else 'without'} infernel: see vLLM's log above.")
            found = json.loads(Path(folder, "found.json").read_text())
            seconds |= found["seconds"]
    return found | {"seconds": seconds}


def results_of(engines: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """In the format of `infernel bench --json`. `engines` has what `run_side` found, by model and side."""
    # Not at the top, where stock's start would pay for it.
    from infernel.testing.results import Row, describe_machine

    rows = [
        Row("vllm", model, case, 1e6 * seconds, peers={PEER: 1e6 * sides["stock"]["seconds"][case]})
        for model, sides in engines.items()
        for case, seconds in sides["infernel"]["seconds"].items()
    ]
    notes = {
        key: {model: {side: found[key] for side, found in sides.items()} for model, sides in engines.items()}
        for key in ("kv_cache_tokens", "compiled")
    }
    return describe_machine(torch.device("cuda")) | {"rows": [row.as_json() for row in rows], "failed_rows": []} | notes


def main(arguments: argparse.Namespace) -> None:
    engines = {
        model: {side: run_side(arguments, model, side == "infernel") for side in ("stock", "infernel")}
        for model in arguments.models
    }
    results = results_of(engines) | {"engine_options": arguments.engine}
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    print("| Model | Measure | Stock, ms | infernel, ms | Stock / infernel |\n|---|---|--:|--:|--:|")
    for row in results["rows"]:
        stock, ours = row["peer_us"] / 1e3, row["us"] / 1e3
        print(f"| {row['op']} | {row['case']} | {stock:.3f} | {ours:.3f} | {stock / ours:.3f} |")
    for model, tokens in results["kv_cache_tokens"].items():
        print(f"{model}: the KV cache holds {tokens['infernel']} tokens with infernel, and {tokens['stock']} without.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL", help=f"the shapes are {', '.join(SHAPES)}")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--engine", type=json.loads, default={}, metavar="JSON", help="more arguments of vllm.LLM")
    parser.add_argument("--context", type=int, default=1024, metavar="TOKENS", help="at least 32")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.context < 32:
        parser.error("--context must be at least 32")
    if given.json and (given.json.is_dir() or not os.access(given.json.parent, os.W_OK)):
        parser.error(f"cannot write {given.json}")
    if given.child:
        scratch = Path(given.child[0])
        (scratch / "found.json").write_text(json.dumps(run_engine(given, scratch, given.child[1])))
    else:
        main(given)
