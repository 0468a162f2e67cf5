"""Compares a checkpoint's perplexity in vLLM with and without infernel, and fails if they are more than 0.5% apart.

python benchmarks/vllm_perplexity.py [MODEL] [--engine JSON]

The text is that of perplexity.py, in eight pieces. They are scored as prompts, and again a token at a time, since the
plugin's GEMMs and their fusions serve only small batches.
"""

import argparse
import json
import math
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from vllm_models import QUIET

PIECES, MAX_GAP = 8, 0.005


def perplexities(model: str, engine: dict[str, Any], has_plugin: bool) -> dict[str, float]:
    os.environ.update(QUIET, INFERNEL_VLLM=str(int(has_plugin)), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import LLM, SamplingParams

    llm = LLM(model, **{"enable_trace_replay": True, "max_model_len": 1024, "max_num_seqs": PIECES} | engine)
    tokens = llm.get_tokenizer().encode(Path(__file__).with_name("opticks.txt").read_text())
    length, greedy = len(tokens) // PIECES, {"temperature": 0, "ignore_eos": True}
    pieces = [tokens[index * length : (index + 1) * length] for index in range(PIECES)]
    whole = SamplingParams(max_tokens=1, prompt_logprobs=0, **greedy)
    forced = [SamplingParams(max_tokens=length - 1, trace_decode_token_ids=x[1:], logprobs=0, **greedy) for x in pieces]
    prefill = llm.generate([{"prompt_token_ids": x} for x in pieces], whole, use_tqdm=False)
    decode = llm.generate([{"prompt_token_ids": x[:1]} for x in pieces], forced, use_tqdm=False)
    scores = {"prefill": [x.prompt_logprobs[1:] for x in prefill], "decode": [x.outputs[0].logprobs for x in decode]}
    return {phase: perplexity(pieces, found) for phase, found in scores.items()}


def perplexity(pieces: list[list[int]], scores: list[Any]) -> float:
    pairs = (pair for piece, found in zip(pieces, scores, strict=True) for pair in zip(piece[1:], found, strict=True))
    return math.exp(-statistics.fmean(step[token].logprob for token, step in pairs))


def main(arguments: argparse.Namespace) -> bool:
    sides = []
    for has_plugin in False, True:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            sides.append(pool.submit(perplexities, arguments.model, arguments.engine, has_plugin).result())
    stock, ours = sides
    gaps = {phase: ours[phase] / stock[phase] - 1 for phase in stock}
    print("| Phase | Stock | infernel | Difference |\n|---|--:|--:|--:|")
    for phase, gap in gaps.items():
        print(f"| {phase} | {stock[phase]:.3f} | {ours[phase]:.3f} | {gap:+.2%} |")
    return all(abs(gap) <= MAX_GAP for gap in gaps.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engine", type=json.loads, default={}, metavar="JSON", help="more arguments of vllm.LLM")
    sys.exit(not main(parser.parse_args()))
