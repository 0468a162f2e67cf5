"""Benchmarks of an API server's whole sampler, and of its steps before and after the draw."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from infernel import process_logits, sample, top_logprobs, use_backend
from infernel.testing.agreement import Agreement, Outcome, close
from infernel.testing.benchmarks.sampling import share_outside
from infernel.testing.entry import Arguments, Benchmark
from infernel.testing.inputs import Inputs
from infernel.testing.ops.logits import penalties, scored_tokens, token_list

VOCABULARY, TOP_LOGPROBS = 151936, 20
TEMPERATURE, TOP_K, TOP_P = 0.8, 50, 0.9
Scores = tuple[Tensor, Tensor, Tensor]


def _requests(inputs: Inputs, rows: int) -> Arguments:
    """Each has all three penalties, about 200 different tokens of output, and a bias on 16."""
    batch = {"logits": inputs.normal(rows, VOCABULARY, std=3), "requests": inputs.permutation(rows, torch.int32)}
    return batch | penalties(inputs, rows, VOCABULARY, 3.0) | token_list(inputs, "bias", [16] * rows, 1024, VOCABULARY)


def _seeded_requests(inputs: Inputs, rows: int) -> Arguments:
    return _requests(inputs, rows) | {
        "temperature": inputs.tensor([TEMPERATURE] * rows, torch.float32),
        "top_k": inputs.tensor([TOP_K] * rows),
        "top_p": inputs.tensor([TOP_P] * rows, torch.float32),
        "seed": inputs.permutation(rows),
        "offset": inputs.permutation(rows),
    }


def _split(call: Outcome) -> tuple[Arguments, Arguments]:
    """The arguments of `process_logits`, and the settings of `sample`."""
    settings = {name: call[name] for name in ("temperature", "top_k", "top_p", "seed", "offset")}
    results = "ids", "logprobs", "ranks", "returned"
    return {name: value for name, value in call.items() if name not in (*settings, *results)}, settings


def whole_sampler(**call: Any) -> Scores:
    edits, settings = _split(call)
    tokens = sample(process_logits(**edits), requests=call["requests"], **settings)
    return top_logprobs(call["logits"], tokens, TOP_LOGPROBS)


def _vllm(module: str) -> Any:
    return import_module(f"vllm.v1.worker.gpu.sample.{module}")


def _vllm_process(logits: Tensor, requests: Tensor, **call: Any) -> Callable[[], Tensor]:
    add_bias, penalise = _vllm("logit_bias").apply_logit_bias, _vllm("penalties").apply_penalties
    none, listed = torch.zeros_like(requests), call["bias_tokens"]
    lists = none, listed, call["bias_lens"], listed, call["bias"], none, none, none, listed
    names = "repetition_penalty", "frequency_penalty", "presence_penalty", "prompt_mask", "output_counts"

    def run() -> Tensor:
        scores = logits.float()
        add_bias(scores, requests, none, *lists)
        penalise(scores, requests, none, none, *(call[name] for name in names))
        return scores

    return run


def _vllm_logprobs(logits: Tensor, tokens: Tensor, count: int) -> Callable[[], Scores]:
    score = _vllm("logprob").compute_topk_scores
    return lambda: score(logits, count, tokens)[:3]


def _vllm_sampler(**call: Any) -> Callable[[], Scores]:
    """The kernels that its `Sampler` runs for seeded requests, which FlashInfer's cannot serve."""
    process, gumbel, requests = _vllm_process(**call), _vllm("gumbel"), call["requests"]
    keep_likeliest = import_module("vllm.v1.sample.ops.topk_topp_sampler").apply_top_k_top_p
    draw = requests, call["temperature"], call["seed"], call["offset"]

    def run() -> Scores:
        scores = process()
        gumbel.apply_temperature(scores, requests, call["temperature"])
        scores = keep_likeliest(scores, call["top_k"][requests], call["top_p"][requests], has_topp_only_rows=False)
        tokens = gumbel.gumbel_sample(scores, *draw, apply_temperature=False, is_drafting=False)
        return _vllm_logprobs(call["logits"], tokens, TOP_LOGPROBS)()

    return run


def _score_errors(ours: Outcome, theirs: Outcome) -> dict[str, float]:
    """Each side may draw its own token and order ties its own way, so both are held to the logits."""
    logits, errors = ours["logits"].float(), []
    exact = logits.log_softmax(1)
    likeliest = exact.topk(TOP_LOGPROBS).values
    for side in ours, theirs:
        ids, logprobs = side["ids"], side["logprobs"]
        misplaced = (exact.gather(1, ids[:, 1:]) != likeliest).sum()
        misranked = (side["ranks"] != (logits >= logits.gather(1, ids[:, :1])).sum(1)).sum()
        errors.append([misplaced.item(), (logprobs - exact.gather(1, ids)).abs().max().item(), misranked.item()])
    return dict(zip(("ids", "logprobs", "ranks"), map(max, *errors), strict=True))


def _sampler_errors(ours: Outcome, theirs: Outcome) -> dict[str, float]:
    with use_backend("torch"):
        filtered = {"logits": process_logits(**_split(ours)[0]) / TEMPERATURE, "top_k": TOP_K, "top_p": TOP_P}
    errors = _score_errors(ours, theirs)
    errors["ids"] += sum(share_outside(filtered | {"out": side["ids"][:, 0]}) for side in (ours, theirs))
    return errors


_BOUNDS = {"ids": 0, "logprobs": 1e-4, "ranks": 0}

BENCHMARKS = {
    "process_logits": [
        Benchmark(
            f"new: penalties and a bias, {rows} x {VOCABULARY}",
            partial(_requests, rows=rows),
            10 * rows * VOCABULARY,
            peers={"vLLM": _vllm_process},
            agreement=close("out", bound=1e-5),
        )
        for rows in (1, 128)
    ],
    "top_logprobs": [
        Benchmark(
            f"new: top {TOP_LOGPROBS}, {rows} x {VOCABULARY}",
            partial(scored_tokens, shape=(rows, VOCABULARY), count=TOP_LOGPROBS),
            2 * rows * VOCABULARY,
            peers={"vLLM": _vllm_logprobs},
            agreement=Agreement(_BOUNDS, _score_errors),
        )
        for rows in (1, 128)
    ],
    "sample": [
        Benchmark(
            f"new: the whole sampler, seeded, with penalties and log-probabilities, {rows} x {VOCABULARY}",
            partial(_seeded_requests, rows=rows),
            6 * rows * VOCABULARY,
            peers={"vLLM": _vllm_sampler},
            agreement=Agreement(_BOUNDS, _sampler_errors),
            function=whole_sampler,
        )
        for rows in (1, 128)
    ],
}
