"""Benchmarks of the draft tree ops."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from infernel.testing import peers
from infernel.testing.agreement import Agreement, equal
from infernel.testing.benchmarks.sampling import VOCABULARY
from infernel.testing.entry import Arguments, Benchmark
from infernel.testing.ops.speculative import LINKS, USUAL, WIDE, greedy_walk, sampled_walk, segments, tree_to_build
from infernel.testing.timing import Work


def sglang_build(parents: Tensor, selected: Tensor, seq_lens: Tensor, top_k: int, **out: Tensor) -> Work:
    sizes = top_k, (parents.shape[1] - 1) // top_k + 1, selected.shape[1] + 1
    outputs = [out[name] for name in ("mask", "positions", *LINKS)]
    full_mask = 0
    return partial(peers.sglang().build_tree_kernel_efficient, parents, selected, seq_lens, *outputs, *sizes, full_mask)


def _sglang_walk(arguments: Arguments, *more: str) -> list[Tensor]:
    return [arguments[name] for name in ("tokens", "path", "accepted", "candidates", *LINKS, *more)]


def sglang_greedy(**arguments: Any) -> Work:
    return partial(peers.sglang().verify_tree_greedy, *_sglang_walk(arguments, "target_tokens"))


def sglang_sampling(threshold_single: float = 1.0, threshold_sum: float = 1.0, **arguments: Any) -> Work:
    tensors = _sglang_walk(arguments, "uniforms", "final_uniforms", "target_probs", "rejected_probs")
    return partial(peers.sglang().tree_speculative_sampling_target_only, *tensors, threshold_single, threshold_sum)


def sglang_pack(flags: Tensor, starts: Tensor, out_starts: Tensor, out: Tensor) -> Work:
    ends = torch.cat([out_starts, out_starts.new_tensor([len(out)])])
    return partial(peers.sglang().segment_packbits, flags, starts, ends, out, len(out_starts))


_SIZES = [(1, USUAL), (64, USUAL), (16, WIDE)]


def _benchmarks(
    make: Callable[..., Arguments], peer: Any, size: Callable[[int], int], *outputs: str
) -> list[Benchmark]:
    """`size` gives the bytes of one request from its number of nodes."""
    return [
        Benchmark(
            f"{requests} x {shape[2]} nodes",
            partial(make, requests=requests, shape=shape),
            requests * size(shape[2]),
            peers={"SGLang": peer},
            agreement=equal(*outputs),
            dtype=torch.float32,
        )
        for requests, shape in _SIZES
    ]


BENCHMARKS = {
    "build_tree": _benchmarks(
        partial(tree_to_build, context=1024),
        sglang_build,
        lambda nodes: nodes * (nodes + 48),
        "mask",
        "positions",
        *LINKS,
    ),
    "verify_tree_greedy": _benchmarks(
        greedy_walk, sglang_greedy, lambda nodes: 40 * nodes, "tokens", "path", "accepted"
    ),
    "verify_tree_sampling": [
        Benchmark(
            f"{requests} x 8 nodes x {VOCABULARY}",
            partial(sampled_walk, requests=requests, shape=USUAL, width=VOCABULARY),
            8 * requests * VOCABULARY,
            peers={"SGLang": sglang_sampling},
            # The order of a sum in fp32 can move the last token to a neighbouring id.
            agreement=Agreement({"tokens": 2**-11, "path": 0, "accepted": 0, "rejected_probs": 0}),
            dtype=torch.float32,
        )
        for requests in (1, 64)
    ],
    "pack_bits": [
        Benchmark(
            f"{count} masks of 8 x 1033",
            partial(segments, lengths=[8 * 1033] * count),
            9 * 1033 * count,
            peers={"SGLang": sglang_pack},
            agreement=equal("out"),
        )
        for count in (1, 64)
    ],
}
