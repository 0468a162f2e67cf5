"""The tree walk: all of greedy verification, and the first step of speculative sampling."""

from typing import Any

import triton
import triton.language as tl

from infernel.device.pdl import await_inputs
from infernel.device.strided import Heads, Vector, heads_of, matrix_pointers, offsets_along, vector_of
from infernel.runtime.plan import Launch, Plan, clamp, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant
from infernel.speculative.tuning import VERIFY, VerifyConfig
from infernel.speculative.verify import TreeWalk, VerifyTreeGreedy

# What a stochastic walk leaves in `ends`: its last node, that node's index, and whether its children were rejected.
LAST_NODE, LAST_INDEX, HAS_REJECTS, END_FIELDS = map(tl.constexpr, range(4))


@triton.jit
def _element(vector: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, vector.shape[0]) == index, vector, 0))


@triton.jit
def _load_indices(matrix: Heads, request: tl.tensor, node: tl.tensor, mask: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """-1 where out of range."""
    index = tl.load(matrix_pointers(matrix, request, node), mask, -1)
    return tl.where((index >= 0) & (index < limit), index, -1).to(tl.int32)


@triton.jit
def prob_pointers(probs: Heads, request: tl.tensor, node: tl.tensor, token: tl.tensor) -> tl.tensor:
    return matrix_pointers(probs, request, node) + offsets_along(token, probs.column_stride, probs.unit)


@triton.jit
def emit_token(tokens: Vector, token_count: tl.tensor, index: tl.tensor, token: tl.tensor) -> None:
    tl.store(tokens.pointer + index.to(tl.int64) * tokens.stride, token, (index >= 0) & (index < token_count))


@triton.jit(do_not_specialize=["token_count"])
def walk_kernel(
    candidates: Heads,
    node_index: Heads,
    first_child: Heads,
    next_sibling: Heads,
    tokens: Vector,
    token_count: tl.int64,
    path: Heads,
    accepted: Vector,
    target_tokens: Heads,
    target_probs: Heads,
    rejected_probs: Heads,
    uniforms: Heads,
    threshold_single: tl.float32,
    threshold_sum: tl.float32,
    ends: tl.tensor,
    NODES: tl.constexpr,
    PADDED_NODES: tl.constexpr,
    STEPS: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program walks one tree. Latency limits it, so the tree is read once, into registers."""
    await_inputs(PDL)
    request = tl.program_id(0).to(tl.int64)
    nodes = tl.arange(0, PADDED_NODES)
    is_node = nodes < NODES
    indices = tl.load(matrix_pointers(node_index, request, nodes), is_node, -1).to(tl.int32)
    children = _load_indices(first_child, request, nodes, is_node, NODES)
    siblings = _load_indices(next_sibling, request, nodes, is_node, NODES)
    if target_tokens is not None:
        drafts = tl.load(matrix_pointers(candidates, request, nodes), is_node, -1).to(tl.int32)
        fits = (indices >= 0) & (indices < tl.num_programs(0) * NODES)
        pointers = matrix_pointers(target_tokens, (indices // NODES).to(tl.int64), indices % NODES)
        targets = tl.load(pointers, fits, -1).to(tl.int32)
    else:
        drafts = _load_indices(candidates, request, nodes, is_node, WIDTH)
        node_uniforms = tl.load(matrix_pointers(uniforms, request, nodes), is_node, 0.0)

    node, depth, tried = tl.zeros((), tl.int32), tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    tried_mass = tl.zeros((), tl.float32)
    index, child = _element(indices, node), _element(children, node)
    tl.store(matrix_pointers(path, request, depth), index)
    while (child >= 0) & (depth < STEPS - 1) & (tried < NODES):
        token = _element(drafts, child)
        if target_tokens is not None:
            passes = token == _element(targets, node)
        else:
            q = tl.load(prob_pointers(target_probs, request, node, token), token >= 0, 0.0)
            tried_mass += q
            wins = _element(node_uniforms, node) <= tl.div_rn(tried_mass, tl.full((), threshold_sum, tl.float32))
            passes = (token >= 0) & ((wins & (q > 0)) | (q >= threshold_single))
            tl.store(prob_pointers(rejected_probs, request, node, token), q, (token >= 0) & ~passes)
        if passes:
            emit_token(tokens, token_count, index, token)
            node, depth, tried, tried_mass = child, depth + 1, tl.zeros_like(tried), tl.zeros_like(tried_mass)
            index, child = _element(indices, node), _element(children, node)
            tl.store(matrix_pointers(path, request, depth), index)
        else:
            child, tried = _element(siblings, child), tried + 1
    tl.store(accepted.pointer + request * accepted.stride, depth)
    if target_tokens is not None:
        emit_token(tokens, token_count, index, _element(targets, node))
    else:
        tl.store(ends + END_FIELDS * request + LAST_NODE, node)
        tl.store(ends + END_FIELDS * request + LAST_INDEX, index)
        tl.store(ends + END_FIELDS * request + HAS_REJECTS, (depth < STEPS - 1).to(tl.int32))


def walk_launch(call: TreeWalk, config: VerifyConfig, **arguments: Any) -> Launch:
    """`arguments` are those of the greedy walk or of the stochastic one. The other's are compiled out."""
    requests, nodes = call.candidates.shape
    matrices = "candidates", "node_index", "first_child", "next_sibling", "path"
    arguments = {
        **{name: heads_of(getattr(call, name)) for name in matrices},
        "tokens": vector_of(call.tokens),
        "token_count": call.tokens.shape[0],
        "accepted": vector_of(call.accepted),
        **dict.fromkeys(["target_tokens", "target_probs", "rejected_probs", "uniforms", "ends", "WIDTH"]),
        "threshold_single": 1.0,
        "threshold_sum": 1.0,
        "NODES": nodes,
        "PADDED_NODES": next_power_of_2(nodes),
        "STEPS": call.path.shape[1],
        **arguments,
    }
    return Launch(walk_kernel, (requests,), arguments, clamp(next_power_of_2(nodes) // config.nodes_per_warp, 1, 8))


def _plan(call: VerifyTreeGreedy, target: Target, config: VerifyConfig) -> Plan:
    return [walk_launch(call, config, target_tokens=heads_of(call.target_tokens))]


PORTABLE = Variant(name="portable", configure=VERIFY, plan=_plan)
