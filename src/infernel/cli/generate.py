"""`infernel generate`."""

import math
import os
from enum import Enum
from typing import Annotated

import torch
import typer

from infernel.cli.common import fail, this_machine
from infernel.models import DEFAULT_MODEL, ModelError, load_model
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

    def __call__(self, index: int, text: str, is_last: bool) -> None:
        self.held[index] += text + ("\n\n" if is_last else "")
        self.finished[index] = is_last
        while self.current < len(self.held):
            typer.echo(self.held[self.current], nl=False)
            self.held[self.current] = ""
            if not self.finished[self.current]:
                break
            self.current += 1


def generate(
    prompts: Annotated[list[str], typer.Argument(help="Prompts, decoded together.", metavar="PROMPT...")],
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
            result = loaded.generate(
                prompts,
                max_new_tokens=max_new_tokens,
                chat=chat,
                temperature=temperature,
                top_k=top_k,
                top_p=top_p,
                min_p=min_p,
                seed=common_seed(ranks) if ranks and seed is None else seed,
                on_text=_Printer(prompts) if prints else None,
            )
        except ModelError as error:
            fail(str(error))
    tokens = sum(map(len, result.token_ids))
    backend = f"{result.backend}, {ranks.world_size} ranks" if ranks else result.backend
    if prints:
        typer.echo(f"{tokens} tokens, {result.tokens_per_second:.1f} tokens/s, backend: {backend}")
