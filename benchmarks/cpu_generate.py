"""Times `generate` against Transformers' on the CPU, as a Markdown table. Usage: cpu_generate.py [--help]"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers

from infernel.models import DEFAULT_MODEL, load_model

PROMPTS = [
    "What is a GPU kernel? Answer in two sentences.",
    "Name three rivers.",
    "A train leaves at 9:40 and travels 210 km at 84 km/h. When does it arrive? Show each step of the calculation.",
    "Write a short poem about the first snow of winter in a mountain village.",
]


def generate_with_transformers(model: Any, tokenizer: Any, prompts: list[str], count: int) -> list[str]:
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    with torch.inference_mode():
        ids = model.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=None)[:, -count:]
    return tokenizer.batch_decode(ids, skip_special_tokens=True)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--tokens", type=int, default=32, help="new tokens for each prompt")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, padding_side="left")
    print(f"{options.model}, {options.tokens} new tokens, {options.threads} threads, best of {options.rounds}")
    print(f"torch {torch.__version__}, Transformers {transformers.__version__}\n")
    print("| Dtype | Prompts | Ours, s | Transformers, s | Theirs / ours |\n|---|--:|--:|--:|--:|")
    for name in options.dtypes:
        dtype = getattr(torch, name)
        # Neither side stops early, so both do the same work even where rounding makes their texts differ.
        ours = replace(load_model(options.model, device="cpu", dtype=dtype), stop_tokens=frozenset())
        theirs = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
        for prompts in PROMPTS[:1], PROMPTS:
            sides = (
                partial(ours.generate, prompts, max_new_tokens=options.tokens),
                partial(generate_with_transformers, theirs, tokenizer, prompts, options.tokens),
            )
            # The sides take turns, so that other load on the machine falls on both.
            rounds = [[seconds(side) for side in sides] for _ in range(options.rounds)]
            mine, other = map(min, zip(*rounds, strict=True))
            print(f"| {name} | {len(prompts)} | {mine:.2f} | {other:.2f} | {other / mine:.2f} |", flush=True)


if __name__ == "__main__":
    main()
