"""Benchmarks of the number formats."""

from functools import partial

import torch
from torch import Tensor

from infernel.testing import peers
from infernel.testing.agreement import E4M3_STEP, close
from infernel.testing.entry import Arguments, Benchmark
from infernel.testing.inputs import Inputs
from infernel.testing.timing import Work


def _whole_cache(inputs: Inputs) -> Arguments:
    out = inputs.poisoned(2048, 16384, dtype=torch.float8_e4m3fn)
    return {"x": inputs.normal(2048, 16384), "dtype": out.dtype, "scale": 0.05, "out": out}


def _vllm(x: Tensor, dtype: torch.dtype, scale: float, out: Tensor) -> Work:
    return partial(peers.vllm()._C_cache_ops.convert_fp8, out.view(torch.uint8), x, scale, "fp8")


BENCHMARKS = {
    "convert_fp8": [
        Benchmark(
            "encode 2048 x 16384",
            _whole_cache,
            3 * 2048 * 16384,
            peers={"vLLM": _vllm},
            agreement=close("out", bound=E4M3_STEP),
        )
    ],
}
