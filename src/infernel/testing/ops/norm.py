"""Samples and benchmarks of the norms."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from infernel import rms_norm
from infernel.testing import peers
from infernel.testing.entry import ONE_ROUNDING, Arguments, Benchmark, Entry, Peer, Sample
from infernel.testing.inputs import Inputs


def _rows(inputs: Inputs, shape: tuple[int, ...], **options: Any) -> Arguments:
    return {"x": inputs.normal(*shape), "weight": inputs.normal(shape[-1]), "out": inputs.poisoned(*shape), **options}


def _fused(inputs: Inputs, shape: tuple[int, ...], **options: Any) -> Arguments:
    x = inputs.normal(*shape)
    return {"x": x, "weight": inputs.normal(shape[-1]), "residual": inputs.normal(*shape), "out": x, **options}


def _heads_of_fused_qkv(inputs: Inputs) -> Arguments:
    heads = inputs.normal(9, 7, 72)[:, 1:6]
    return {"x": heads, "weight": inputs.normal(72, dtype=torch.float32), "out": heads}


def _transposed(inputs: Inputs) -> Arguments:
    return {
        "x": inputs.normal(111, 6).T,
        "weight": inputs.normal(222)[::2],
        "residual": inputs.normal(6, 120)[:, 3:114],
    }


def _vllm(x: Tensor, weight: Tensor, out: Tensor, residual: Tensor | None = None) -> Callable[[], Any]:
    if residual is None:
        return partial(peers.vllm()._C.rms_norm, out, x, weight, 1e-6)
    return partial(peers.vllm()._C.fused_add_rms_norm, x, residual, weight, 1e-6)


def _sglang(x: Tensor, weight: Tensor, out: Tensor, residual: Tensor | None = None, *, pdl: bool) -> Callable[[], Any]:
    if residual is None:
        return partial(peers.sglang_ops().rmsnorm.default, out, x, weight, 1e-6, pdl)
    return partial(peers.sglang_ops().fused_add_rmsnorm.default, x, residual, weight, 1e-6, pdl)


PEERS: dict[str, Peer] = {
    "vLLM": _vllm,
    "SGLang": partial(_sglang, pdl=False),
    "SGLang with PDL": partial(_sglang, pdl=True),
}

ENTRIES = [
    Entry(
        "norm",
        rms_norm,
        ONE_ROUNDING,
        samples=[
            Sample("plain", partial(_rows, shape=(3, 4096))),
            Sample("residual, in place", partial(_fused, shape=(2, 3, 3584))),
            Sample("Gemma with residual", partial(_fused, shape=(19, 500), weight_offset=1.0, eps=0.25)),
            Sample("wider than the registers", partial(_fused, shape=(2, 20001))),
            Sample("heads of a fused QKV", _heads_of_fused_qkv),
            Sample("transposed", _transposed),
            Sample("no rows", partial(_rows, shape=(0, 64))),
        ],
        benchmarks=[
            *(Benchmark(f"{t} x 4096", partial(_rows, shape=(t, 4096)), 4 * t * 4096, peers=PEERS) for t in (16, 8192)),
            *(
                Benchmark(f"residual, {t} x 4096", partial(_fused, shape=(t, 4096)), 8 * t * 4096, peers=PEERS)
                for t in (16, 8192)
            ),
            Benchmark("untuned, residual, 777 x 3584", partial(_fused, shape=(777, 3584)), 8 * 777 * 3584, peers=PEERS),
            Benchmark("host time, eager", partial(_rows, shape=(1, 4096)), 4 * 4096, peers=PEERS, host_time=True),
        ],
    )
]
