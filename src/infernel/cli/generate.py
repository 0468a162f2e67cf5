"""`infernel generate`."""

import math
import os
from enum import Enum
from pathlib import Path
from typing import Annotated

import torch
import typer

from infernel.cli.common import fail, say, this_machine
from infernel.cli.prompts import read_prompts
from infernel.models import DEFAULT_MODEL, load_model
from infernel.models.language_model import check_prompts
from infernel.models.parallel import common_seed, torchrun_ranks


class Dtype(str, Enum):
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"


class Quantization(str, Enum):
    fp8 = "fp8"
    int8 = "int8"
    int4 = "int4"


class _Printer:
    """Streams one answer at a time, in the prompts' order, and holds the others' text until their turn."""

    def __init__(self, prompts: list[str]) -> None:
        self.held = [f"> {prompt}\n" if len(prompts) > 1 else "" for prompt in prompts]
        self.finished = [False] * len(prompts)
        self.current = 0
        self.has_started = False

    def __enter__(self) -> "_Printer":
        return self

    def __exit__(self, *_: object) -> None:
        """Ends a broken-off answer's line, so that the message which follows has its own."""
        if self.has_started and self.current < len(self.held):
            typer.echo()

    def __call__(self, index: int, text: str, is_last: bool) -> None:
        self.held[index] += text + ("\n\n" if is_last else "")
        self.finished[index], self.has_started = is_last, True
        while self.current < len(self.held):
            typer.echo(self.held[self.current], nl=False)
            self.held[self.current] = ""
            if not self.finished[self.current]:
                break
            self.current += 1


def generate(
    prompts: Annotated[
        list[str] | None, typer.Argument(help="Prompts, decoded together.", metavar="[PROMPT]...")
    ] = None,
    files: Annotated[
        list[Path] | None,
        typer.Option("--file", help="A prompt from a file, or from standard input for -. Repeatable.", metavar="FILE"),
    ] = None,
    lines: Annotated[bool, typer.Option("--lines", help="Each line of a --file is a prompt of its own.")] = False,
    model: Annotated[
        str, typer.Option(help="A Hugging Face model id or a folder.", metavar="ID_OR_FOLDER")
    ] = DEFAULT_MODEL,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="For each prompt.")] = 128,
    dtype: Annotated[Dtype | None, typer.Option(help="The checkpoint's by default.")] = None,
    quantize: Annotated[Quantization | None, typer.Option(help="Quantize the weights as they load.")] = None,
    chat: Annotated[bool, typer.Option(help="Use the model's chat template, if it has one.")] = True,
    temperature: Annotated[
        float | None,
        typer.Option(min=0, help="0 is greedy, and is the default unless a filter is given; then it is 1."),
    ] = None,
    top_k: Annotated[int | None, typer.Option(min=1, help="Draw among this many of the likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, typer.Option(min=0, max=1, help="Draw among the likeliest tokens that reach this probability.")
    ] = None,
    min_p: Annotated[
        float | None, typer.Option(min=0, max=1, help="Drop tokens below this share of the likeliest's probability.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="A new one for each run by default.")] = None,
) -> None:
    """Generate text with a Hugging Face checkpoint."""
    for name, number in ("temperature", temperature), ("top-p", top_p), ("min-p", min_p):
        if number is not None and math.isnan(number):
            fail(f"--{name} must be a number, got nan")
    if lines and not files:
        fail("--lines needs a --file", status=2)
    if "LOCAL_RANK" in os.environ and Path("-") in (files or []):
        fail("the ranks that torchrun starts cannot share standard input; name a file", status=2)
    prompts = [*(prompts or []), *(prompt for file in files or [] for prompt in read_prompts(file, lines))]
    if not prompts:
        fail("give a prompt, or a --file that holds one", status=2)
    check_prompts(prompts)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    with this_machine() as device, torchrun_ranks(device) as ranks:
        prints = not ranks or ranks.rank == 0
        try:
            loaded = load_model(
                model,
                device=device,
                dtype=getattr(torch, dtype.value) if dtype else None,
                quantize=quantize.value if quantize else None,
                communicator=ranks,
            )
        except ValueError as error:  # Such as a dtype that the current mode does not take.
            fail(str(error))
        with _Printer(prompts) as printer:
            result = loaded.generate(
                prompts,
                max_new_tokens=max_new_tokens,
                chat=chat,
                temperature=temperature,
                top_k=top_k,
                top_p=top_p,
                min_p=min_p,
                seed=common_seed(ranks) if ranks and seed is None else seed,
                on_text=printer if prints else None,
            )
    if not prints:
        return
    tokens = sum(map(len, result.token_ids))
    backend = f"{result.backend}, {ranks.world_size} ranks" if ranks else result.backend
    typer.echo(f"{tokens} tokens, {result.tokens_per_second:.1f} tokens/s, backend: {backend}")
    for number, ids in enumerate(result.token_ids, 1):
        if len(ids) < max_new_tokens and ids[-1] not in loaded.stop_tokens:
            say(f"answer {number} is cut short: the model's context of {loaded.decoder.max_positions} tokens is full")
