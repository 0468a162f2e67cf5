"""The tree walk, and the draw of the last token after a stochastic one."""

from typing import Any

import torch
import triton
import triton.language as tl

from infernel.device.draw import draw_chunk, draw_index
from infernel.device.pdl import await_inputs
from infernel.device.strided import Heads, Vector, heads_of, matrix_pointers, offsets_along, vector_of
from infernel.runtime.plan import Launch, Plan, ceil_div, clamp, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.view import Scratch
from infernel.speculative.verify import MIN_THRESHOLD, TreeWalk, VerifyTreeGreedy, VerifyTreeSampling

NODES_PER_WARP = 256
CHUNK = 2048


@triton.jit
def _element(vector: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, vector.shape[0]) == index, vector, 0))


@triton.jit
def _load_indices(matrix: Heads, request: tl.tensor, node: tl.tensor, mask: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """-1 where out of range."""
    index = tl.load(matrix_pointers(matrix, request, node), mask, -1)
    return tl.where((index >= 0) & (index < limit), index, -1).to(tl.int32)


@triton.jit
def _prob_pointers(probs: Heads, request: tl.tensor, node: tl.tensor, token: tl.tensor) -> tl.tensor:
    return matrix_pointers(probs, request, node) + offsets_along(token, probs.column_stride, probs.unit)


@triton.jit
def _emit(tokens: Vector, token_count: tl.tensor, index: tl.tensor, token: tl.tensor) -> None:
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
        coins = tl.load(matrix_pointers(uniforms, request, nodes), is_node, 0.0)

    node, depth, tried = tl.zeros((), tl.int32), tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    total = tl.zeros((), tl.float32)
    index, child = _element(indices, node), _element(children, node)
    tl.store(matrix_pointers(path, request, depth), index)
    while (child >= 0) & (depth < STEPS - 1) & (tried < NODES):
        token = _element(drafts, child)
        if target_tokens is not None:
            passes = token == _element(targets, node)
        else:
            q = tl.load(_prob_pointers(target_probs, request, node, token), token >= 0, 0.0)
            total += q
            wins = _element(coins, node) <= tl.div_rn(total, tl.full((), threshold_sum, tl.float32))
            passes = (token >= 0) & ((wins & (q > 0)) | (q >= threshold_single))
            tl.store(_prob_pointers(rejected_probs, request, node, token), q, (token >= 0) & ~passes)
        if passes:
            _emit(tokens, token_count, index, token)
            node, depth, tried, total = child, depth + 1, tl.zeros_like(tried), tl.zeros_like(total)
            index, child = _element(indices, node), _element(children, node)
            tl.store(matrix_pointers(path, request, depth), index)
        else:
            child, tried = _element(siblings, child), tried + 1
    tl.store(accepted.pointer + request * accepted.stride, depth)
    if target_tokens is not None:
        _emit(tokens, token_count, index, _element(targets, node))
    else:
        tl.store(ends + 3 * request, node)
        tl.store(ends + 3 * request + 1, index)
        tl.store(ends + 3 * request + 2, (depth < STEPS - 1).to(tl.int32))


@triton.jit
def _load_chunk(
    target_probs: Heads,
    rejected_probs: Heads,
    request: tl.tensor,
    node: tl.tensor,
    has_rejects: tl.tensor,
    token: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """The target's probabilities and what is left of them, without NaN."""
    target = tl.load(_prob_pointers(target_probs, request, node, token), token < WIDTH, 0.0)
    weights = target
    if has_rejects != 0:
        weights -= tl.load(_prob_pointers(rejected_probs, request, node, token), token < WIDTH, 0.0)
    return tl.where(target > 0, target, 0.0), tl.where(weights > 0, weights, 0.0)


@triton.jit
def weigh_kernel(
    target_probs: Heads,
    rejected_probs: Heads,
    ends: tl.tensor,
    sums: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program finds the mass and the peak of one chunk of a last node's row. Memory bandwidth limits it."""
    await_inputs(PDL)
    request, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    node, has_rejects = tl.load(ends + 3 * request), tl.load(ends + 3 * request + 2)
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    target, weights = _load_chunk(target_probs, rejected_probs, request, node, has_rejects, token, WIDTH)
    tl.store(sums + 2 * request * CHUNKS + chunk, tl.sum(weights))
    tl.store(sums + (2 * request + 1) * CHUNKS + chunk, tl.max(target))


@triton.jit(do_not_specialize=["token_count"])
def last_token_kernel(
    target_probs: Heads,
    rejected_probs: Heads,
    final_uniforms: Vector,
    ends: tl.tensor,
    sums: tl.tensor,
    tokens: Vector,
    token_count: tl.int64,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    PADDED_CHUNKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program draws one request's last token. Latency limits it."""
    await_inputs(PDL)
    request = tl.program_id(0).to(tl.int64)
    node, index = tl.load(ends + 3 * request), tl.load(ends + 3 * request + 1)
    has_rejects = tl.load(ends + 3 * request + 2)
    chunks = tl.arange(0, PADDED_CHUNKS)
    masses = tl.load(sums + 2 * request * CHUNKS + chunks, chunks < CHUNKS, 0.0)
    chunk, rest = draw_chunk(masses, tl.load(final_uniforms.pointer + request * final_uniforms.stride))
    is_empty = tl.max(masses) == 0
    if is_empty:
        chunk = tl.argmax(tl.load(sums + (2 * request + 1) * CHUNKS + chunks, chunks < CHUNKS, -1.0), 0)
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    target, weights = _load_chunk(target_probs, rejected_probs, request, node, has_rejects, token, WIDTH)
    if is_empty:
        weights = tl.where(target == tl.max(target), target, 0.0)
    _emit(tokens, token_count, index, chunk * CHUNK + tl.maximum(draw_index(weights, rest), 0))


def _launch_walk(call: TreeWalk, **arguments: Any) -> Launch:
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
    return Launch(walk_kernel, (requests,), arguments, clamp(next_power_of_2(nodes) // NODES_PER_WARP, 1, 8))


def plan_greedy(call: VerifyTreeGreedy, target: Target) -> Plan:
    return [_launch_walk(call, target_tokens=heads_of(call.target_tokens))]


def plan_sampling(call: VerifyTreeSampling, target: Target) -> Plan:
    requests, _, width = call.target_probs.shape
    chunk = min(CHUNK, next_power_of_2(width))
    chunks = ceil_div(width, chunk)
    walk = _launch_walk(
        call,
        target_probs=heads_of(call.target_probs),
        rejected_probs=heads_of(call.rejected_probs),
        uniforms=heads_of(call.uniforms),
        threshold_single=call.threshold_single,
        threshold_sum=max(call.threshold_sum, MIN_THRESHOLD),
        # Each walk's last node, its index, and whether its children were rejected.
        ends=Scratch(3 * requests, torch.int32),
        WIDTH=width,
    )
    arguments = walk.arguments | {
        "final_uniforms": vector_of(call.final_uniforms),
        "sums": Scratch(2 * requests * chunks),
        "CHUNK": chunk,
        "CHUNKS": chunks,
        "PADDED_CHUNKS": next_power_of_2(chunks),
    }
    return [
        walk,
        Launch(weigh_kernel, (requests, chunks), arguments),
        Launch(last_token_kernel, (requests,), arguments),
    ]
