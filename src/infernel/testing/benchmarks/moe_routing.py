"""Benchmarks of routing, sorting and row movement."""

from functools import partial

import torch
from torch import Tensor

from infernel.testing.agreement import Agreement, Outcome, equal, row_difference
from infernel.testing.benchmarks import moe_peers
from infernel.testing.entry import Benchmark, Peer
from infernel.testing.ops.moe_routing import biased_routing, ids_to_sort, routing, rows_by_index, rows_to_combine


def _routes_apart(ours: Outcome, theirs: Outcome) -> dict[str, float]:
    """A token's choices may come in any order, and either of two whose scores all but tie may be its last."""
    scores = ours["logits"] if "bias" not in ours else ours["logits"].sigmoid() + ours["bias"]
    chosen, ids, weights = [], [], []
    for side in ours, theirs:
        rising, order = side["ids"].long().sort(1)
        chosen.append(scores.gather(1, rising).sort(1).values)
        ids.append(rising)
        weights.append(side["weights"].gather(1, order))
    alike = (ids[0] == ids[1]).all(1, keepdim=True)
    return {"weights": row_difference(weights[0], weights[1].where(alike, weights[0])), "ids": row_difference(*chosen)}


def _orders_apart(ours: Outcome, theirs: Outcome) -> dict[str, float]:
    """The peers leave an expert's pairs in any order, and pad with the number of pairs."""
    order, (pairs, block_experts, total) = ours["returned"], theirs["returned"]
    count, size = ours["ids"].numel(), ours["block_size"]

    def by_expert(pairs: Tensor, block_experts: Tensor, total: Tensor) -> Tensor:
        used, experts = pairs[: int(total)].long(), block_experts[: int(total) // size].repeat_interleave(size).long()
        return (experts * (count + 1) + used.where(used >= 0, count)).sort().values

    first = by_expert(order.pairs, order.block_experts, order.offsets[-1])
    return {"pairs": row_difference(first, by_expert(pairs, block_experts, total))}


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
            agreement=Agreement({"weights": 1e-4, "ids": 1e-5}, _routes_apart),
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
            agreement=Agreement({"pairs": 0}, _orders_apart),
        )
        for t in TOKENS
    ],
    "gather_rows": [
        Benchmark(
            f"{t} x 8 x 2048",
            partial(rows_by_index, rows=t, copies=8, width=2048),
            18 * t * 2048,
            peers={"SGLang": moe_peers.sglang_gather},
            agreement=equal("out"),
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
