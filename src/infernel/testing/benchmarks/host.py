"""The host's time for eager calls. A server meets a new token count on most steps."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from infernel.testing import peers
from infernel.testing.benchmarks.attention_peers import flash_attention_3
from infernel.testing.entry import HOST, Arguments, Benchmark, EagerCalls, Peer
from infernel.testing.inputs import Inputs
from infernel.testing.ops.cache import E4M3
from infernel.testing.timing import Work

TOKENS, WIDTH = 900, 4096
EARLIER_COUNTS, NEW_COUNTS = range(600, 700), range(700, 800)


def _norm(inputs: Inputs) -> Arguments:
    return {"x": inputs.normal(TOKENS, WIDTH), "weight": inputs.normal(WIDTH)}


def _vllm_norm(x: Tensor, weight: Tensor) -> Work:
    """In place, so it allocates nothing, where we allocate the result."""
    norm = peers.vllm()._C.rms_norm
    return lambda: norm(x, x, weight, 1e-6) or x


def _prompt(inputs: Inputs) -> Arguments:
    caches = {name: inputs.normal(64, 16, 8, 128) for name in ("key_cache", "value_cache")}
    table = inputs.permutation(64, torch.int32)[None]
    return _cut_prompt({"query": inputs.normal(TOKENS, 32, 128), "block_table": table, **caches}, TOKENS)


def _cut_prompt(arguments: Arguments, count: int) -> Arguments:
    starts = arguments["block_table"].new_tensor([0, count])
    return arguments | {"query": arguments["query"][:count], "seq_lens": starts.diff(), "query_starts": starts}


def _gemm(inputs: Inputs) -> Arguments:
    operands = {"x": inputs.normal(TOKENS, WIDTH).to(E4M3), "weight": inputs.normal(WIDTH, WIDTH).to(E4M3)}
    scales = {"x_scale": inputs.normal(TOKENS).float().abs(), "weight_scale": inputs.normal(WIDTH).float().abs()}
    return operands | scales | {"dtype": inputs.dtype}


def _sglang_gemm(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, dtype: torch.dtype) -> Work:
    return partial(peers.sglang().fp8_scaled_mm, x, weight.T, x_scale, weight_scale, dtype)


def _cut(*names: str) -> Callable[[Arguments, int], Arguments]:
    return lambda arguments, count: arguments | {name: arguments[name][:count] for name in names}


def _rows(
    make: Callable[[Inputs], Arguments], cut: Callable[[Arguments, int], Arguments], others: Mapping[str, Peer]
) -> list[Benchmark]:
    """The host moves no data, so the floor is only that of one token."""
    repeated = [NEW_COUNTS[0]] * len(NEW_COUNTS)
    counts = {"new token count": (EARLIER_COUNTS, NEW_COUNTS), "repeated call": (repeated, repeated)}
    return [
        Benchmark(f"{HOST} {case}", make, 4 * WIDTH, peers=others, eager=EagerCalls(cut, *runs))
        for case, runs in counts.items()
    ]


BENCHMARKS = {
    "rms_norm": _rows(_norm, _cut("x"), {"vLLM": _vllm_norm}),
    "paged_attention": _rows(_prompt, _cut_prompt, {"FA3": partial(flash_attention_3, out=None)}),
    "scaled_matmul": _rows(_gemm, _cut("x", "x_scale"), {"SGLang": _sglang_gemm}),
}
