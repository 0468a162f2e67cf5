"""Benchmarks of routing, sorting and row movement."""

from functools import partial

import torch

from infernel.testing.benchmarks import moe_peers
from infernel.testing.entry import Benchmark, Peer
from infernel.testing.ops.moe_routing import biased_routing, ids_to_sort, routing, rows_by_index, rows_to_combine

TOKENS = (16, 8192)

SOFTMAX_PEERS: dict[str, Peer] = {"SGLang": moe_peers.sglang_softmax, "vLLM": moe_peers.vllm_softmax}
GATE_PEERS: dict[str, Peer] = {"SGLang": moe_peers.sglang_gate, "vLLM": moe_peers.vllm_gate}
SORT_PEERS: dict[str, Peer] = {"vLLM": moe_peers.vllm_alignment, "SGLang": moe_peers.sglang_alignment}
ROUTERS = ("topk_softmax", routing, 128, SOFTMAX_PEERS), ("moe_fused_gate", biased_routing, 256, GATE_PEERS)


BENCHMARKS = {
    "route_tokens": [
        Benchmark(
            f"{case}, {t} x {experts} experts",
            partial(make, tokens=t, experts=experts, top_k=8),
            (4 * experts + 64) * t,
            peers=peers,
            dtype=torch.float32,
        )
        for case, make, experts, peers in ROUTERS
        for t in TOKENS
    ],
    "sort_by_expert": [
        Benchmark(
            f"moe_align_block_size, {t} x 256 experts",
            partial(ids_to_sort, tokens=t, top_k=8, experts=256, block_size=64),
            64 * t,
            peers=SORT_PEERS,
        )
        for t in TOKENS
    ],
    "gather_rows": [
        Benchmark(
            f"{t} x 8 x 2048",
            partial(rows_by_index, rows=t, copies=8, width=2048),
            18 * t * 2048,
            peers={"SGLang": moe_peers.sglang_gather},
        )
        for t in TOKENS
    ],
    "combine_rows": [
        Benchmark(
            f"{t} x 8 x 2048",
            partial(rows_to_combine, tokens=t, top_k=8, width=2048),
            18 * t * 2048,
            peers={"SGLang": moe_peers.sglang_combine},
        )
        for t in TOKENS
    ],
}
