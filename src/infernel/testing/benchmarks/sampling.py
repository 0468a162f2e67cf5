"""Benchmarks of the samplers, their filters and the token bitmask."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from infernel.testing import peers
from infernel.testing.agreement import Agreement, Outcome, equal
from infernel.testing.entry import Arguments, Benchmark, Peer
from infernel.testing.ops.sampling import logits_batch, masked_logits, probs_batch
from infernel.testing.timing import Work

VOCABULARY = 128256
SPREADS = {"peaked": 3.0, "flat": 0.1}


def _flashinfer_renormalize(probs: Tensor, top_k: int | None = None, top_p: float | None = None) -> Work:
    sampling = peers.flashinfer().sampling
    if top_k is None:
        return partial(sampling.top_p_renorm_probs, probs, top_p)
    return partial(sampling.top_k_renorm_probs, probs, top_k)


def _flashinfer_sample_probs(probs: Tensor, seed: int, joint: bool = False, **filters: float) -> Work:
    function = getattr(peers.flashinfer().sampling, f"{'_'.join(filters)}_sampling_from_probs")
    order = {"filter_apply_order": "joint"} if joint else {}
    return partial(function, probs, *filters.values(), **order, seed=seed, offset=0)


def _flashinfer_sample(logits: Tensor, top_k: int, top_p: float, seed: int) -> Work:
    return partial(
        peers.flashinfer().sampling.top_k_top_p_sampling_from_logits, logits, top_k, top_p, seed=seed, offset=0
    )


def _sglang_bitmask(logits: Tensor, bitmask: Tensor) -> Work:
    return partial(peers.sglang().apply_token_bitmask_inplace_cuda, logits, bitmask)


def share_outside(draw: Outcome) -> float:
    """Of the tokens drawn, those that the filters should have dropped. Top-p allows for the order of a sum in fp32."""
    probs = draw["probs"].double() if "probs" in draw else draw["logits"].double().softmax(1)
    own, top_k = probs.gather(1, draw["out"].long()[:, None]), draw.get("top_k", probs.shape[1])
    likelier = probs > own
    mass = probs.topk(top_k).values.sum(1) if "top_k" in draw and not draw.get("joint") else 1
    is_kept = (likelier.sum(1) < top_k) & ((probs * likelier).sum(1) < (draw.get("top_p", 1) + 1e-4) * mass)
    is_kept &= own[:, 0] >= draw.get("min_p", 0) * (1 - 1e-6) * probs.amax(1)
    return (~is_kept).double().mean().item()


def _mass_moved(ours: Outcome, theirs: Outcome) -> dict[str, float]:
    """Top-p's last few tokens depend on the order of a sum in fp32."""
    return {"out": (ours["out"] - theirs["out"]).abs().sum(1).max().item() / 2}


# Each side has its own random numbers.
IN_SUPPORT = Agreement({"out": 0}, lambda *sides: {"out": max(map(share_outside, sides))})
SAME_DISTRIBUTION = Agreement({"out": 5e-4}, _mass_moved)


def _benchmarks(
    label: str, make: Callable[..., Arguments], peer: Peer, agreement: Agreement, **settings: Any
) -> list[Benchmark]:
    cases = [(label, rows, VOCABULARY, spread) for rows in (1, 64) for spread in SPREADS]
    return [
        Benchmark(
            f"{name}, {rows} x {width}, {spread}",
            partial(make, shape=(rows, width), std=SPREADS[spread], **settings),
            (4 if agreement is IN_SUPPORT else 8) * rows * width,
            peers={"FlashInfer": peer},
            agreement=agreement,
            dtype=torch.float32,
        )
        for name, rows, width, spread in [*cases, (f"untuned, {label}", 24, 151936, "peaked")]
    ]


BENCHMARKS = {
    "sample": _benchmarks(
        "top-k then top-p", logits_batch, _flashinfer_sample, IN_SUPPORT, top_k=50, top_p=0.9, seed=1
    ),
    "sample_probs": [
        *_benchmarks("top-p", probs_batch, _flashinfer_sample_probs, IN_SUPPORT, top_p=0.9, seed=1),
        *_benchmarks(
            "joint", probs_batch, _flashinfer_sample_probs, IN_SUPPORT, top_k=50, top_p=0.9, joint=True, seed=1
        ),
        *_benchmarks("min-p", probs_batch, _flashinfer_sample_probs, IN_SUPPORT, min_p=0.05, seed=1),
    ],
    "renormalize_probs": [
        *_benchmarks("top-k", probs_batch, _flashinfer_renormalize, SAME_DISTRIBUTION, top_k=50),
        *_benchmarks("top-p", probs_batch, _flashinfer_renormalize, SAME_DISTRIBUTION, top_p=0.9),
    ],
    "apply_token_bitmask": [
        Benchmark(
            f"{rows} x {VOCABULARY}",
            partial(masked_logits, shape=(rows, VOCABULARY)),
            8 * rows * VOCABULARY,
            peers={"SGLang": _sglang_bitmask},
            agreement=equal("logits"),
            dtype=torch.float32,
        )
        for rows in (1, 64)
    ],
}
