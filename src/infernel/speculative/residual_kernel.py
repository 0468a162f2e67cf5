"""Speculative sampling's last token, drawn from the residual distribution `max(target - rejected, 0)`."""

import torch
import triton
import triton.language as tl

from infernel.device.draw import draw_chunk, draw_index
from infernel.device.pdl import await_inputs
from infernel.device.strided import Heads, Vector, heads_of, vector_of
from infernel.runtime.plan import Launch, Plan, ceil_div, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant
from infernel.runtime.view import Scratch
from infernel.speculative.tuning import VERIFY, VerifyConfig
from infernel.speculative.verify import MIN_THRESHOLD, VerifyTreeSampling
from infernel.speculative.walk_kernel import (
    END_FIELDS,
    HAS_REJECTS,
    LAST_INDEX,
    LAST_NODE,
    emit_token,
    prob_pointers,
    walk_launch,
)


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
    """The target's probabilities and the residual, without NaN."""
    target = tl.load(prob_pointers(target_probs, request, node, token), token < WIDTH, 0.0)
    weights = target
    if has_rejects != 0:
        weights -= tl.load(prob_pointers(rejected_probs, request, node, token), token < WIDTH, 0.0)
    return tl.where(target > 0, target, 0.0), tl.where(weights > 0, weights, 0.0)


@triton.jit
def residual_mass_kernel(
    target_probs: Heads,
    rejected_probs: Heads,
    ends: tl.tensor,
    sums: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program finds the residual mass and the target's max in one chunk of a last node's row.

    Memory bandwidth limits it.
    """
    await_inputs(PDL)
    request, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    node, has_rejects = (
        tl.load(ends + END_FIELDS * request + LAST_NODE),
        tl.load(ends + END_FIELDS * request + HAS_REJECTS),
    )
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
    node, index = tl.load(ends + END_FIELDS * request + LAST_NODE), tl.load(ends + END_FIELDS * request + LAST_INDEX)
    has_rejects = tl.load(ends + END_FIELDS * request + HAS_REJECTS)
    chunks = tl.arange(0, PADDED_CHUNKS)
    masses = tl.load(sums + 2 * request * CHUNKS + chunks, chunks < CHUNKS, 0.0)
    chunk, threshold = draw_chunk(masses, tl.load(final_uniforms.pointer + request * final_uniforms.stride))
    is_empty = tl.max(masses) == 0
    if is_empty:
        chunk = tl.argmax(tl.load(sums + (2 * request + 1) * CHUNKS + chunks, chunks < CHUNKS, -1.0), 0)
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    target, weights = _load_chunk(target_probs, rejected_probs, request, node, has_rejects, token, WIDTH)
    if is_empty:
        weights = tl.where(target == tl.max(target), target, 0.0)
    emit_token(tokens, token_count, index, chunk * CHUNK + tl.maximum(draw_index(weights, threshold), 0))


def _plan(call: VerifyTreeSampling, target: Target, config: VerifyConfig) -> Plan:
    requests, _, width = call.target_probs.shape
    chunk = min(config.chunk, next_power_of_2(width))
    chunks = ceil_div(width, chunk)
    walk = walk_launch(
        call,
        config,
        target_probs=heads_of(call.target_probs),
        rejected_probs=heads_of(call.rejected_probs),
        uniforms=heads_of(call.uniforms),
        threshold_single=call.threshold_single,
        threshold_sum=max(call.threshold_sum, MIN_THRESHOLD),
        ends=Scratch(END_FIELDS.value * requests, torch.int32),
        WIDTH=width,
    )
    arguments = walk.arguments | {
        "final_uniforms": vector_of(call.final_uniforms),
        "sums": Scratch(2 * requests * chunks),  # For each request, the chunks' masses and then their maxes.
        "CHUNK": chunk,
        "CHUNKS": chunks,
        "PADDED_CHUNKS": next_power_of_2(chunks),
    }
    return [
        walk,
        Launch(residual_mass_kernel, (requests, chunks), arguments),
        Launch(last_token_kernel, (requests,), arguments),
    ]


PORTABLE = Variant(name="portable", configure=VERIFY, plan=_plan)
