"""Benchmarks of the activations."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from infernel.activation.gated import ACTIVATIONS
from infernel.testing import peers
from infernel.testing.entry import Benchmark
from infernel.testing.ops.activation import joined_gates
from infernel.testing.timing import Work


def _peer(ops: Callable[[], Any], x: Tensor, out: Tensor, activation: str) -> Work:
    return partial(getattr(ops(), f"{activation}_and_mul"), out, x)


PEERS = {"vLLM": partial(_peer, lambda: peers.vllm()._C), "SGLang": partial(_peer, peers.sglang_ops)}


BENCHMARKS = {
    "gated_activation": [
        Benchmark(
            f"{label}, {tokens} x {width}",
            partial(joined_gates, tokens=tokens, width=width, activation=name),
            6 * tokens * width,
            peers=PEERS,
        )
        for label, name, tokens, width in [
            *((name, name, tokens, 14336) for name in ACTIVATIONS for tokens in (16, 8192)),
            ("untuned, silu", "silu", 777, 18944),
        ]
    ],
}
