"""The samplers' last kernel."""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from infernel.device.draw import draw_chunk, draw_index
from infernel.device.pdl import await_inputs
from infernel.device.softmax import LN_2
from infernel.device.strided import Vector, vector_of
from infernel.runtime.plan import Launch, Plan
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant
from infernel.sampling.cutoff_device import IS_GREEDY, ROW_MAX, ROW_SUM, SCALE_LOG2, search_cutoff
from infernel.sampling.cutoff_kernel import plan_cutoff
from infernel.sampling.filters import Setting
from infernel.sampling.requests_kernel import plan_gather
from infernel.sampling.row_device import INFINITY, PerRow, Source, find_row, load_values, per_row, source_of, weight_of
from infernel.sampling.sample import Draws, Sample, SampleProbs
from infernel.sampling.tiling import choose_config
from infernel.sampling.tuning import CutoffConfig


@triton.jit
def _philox_uniform(seeds: PerRow, seed: tl.tensor, offset: PerRow, draw: tl.tensor, stream: tl.tensor) -> tl.tensor:
    """`draw.philox_uniforms`."""
    key = tl.full((), seed, tl.int64)
    if seeds is not None:
        key = tl.load(seeds.value + draw * seeds.stride).to(tl.int64)
    counter = tl.zeros((), tl.int64)
    if offset is not None:
        counter = tl.load(offset.value + draw * offset.stride).to(tl.int64)
    low, high = counter.to(tl.uint32), (counter >> 32).to(tl.uint32)
    word, _, _, _ = tl.philox(key, low, high, stream.to(tl.uint32), tl.zeros((), tl.uint32))
    return (word >> 8).to(tl.float32) * 2.0**-24


@triton.jit(do_not_specialize=["seed"])
def sample_kernel(
    source: Source,
    scratch: tl.tensor,
    uniforms: Vector,
    seeds: PerRow,
    seed: tl.int64,
    offset: PerRow,
    out: Vector,
    logprobs: Vector,
    SEEDS_EACH_DRAW: tl.constexpr,
    TILING: tl.constexpr,
    LAYOUT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program finds a row's cutoff and draws its token. The latency of its reductions limits it."""
    await_inputs(PDL)
    draw = tl.program_id(0).to(tl.int64)
    row, workspace = find_row(source, draw), scratch + draw * LAYOUT.size
    row_max, scale_log2 = tl.load(workspace + ROW_MAX), tl.load(workspace + SCALE_LOG2)
    if uniforms is None:
        uniform = _philox_uniform(seeds, seed, offset, draw, draw * (0 if SEEDS_EACH_DRAW else 1))
    else:
        uniform = tl.load(uniforms.pointer + draw * uniforms.stride)
    # A greedy row keeps its largest logits, of which 0 draws the first.
    uniform = tl.where(tl.load(workspace + IS_GREEDY) > 0, 0.0, uniform)

    cutoff, kept = search_cutoff(source, row, workspace, TILING, LAYOUT)
    chunk, threshold = draw_chunk(kept, uniform)
    column = chunk * TILING.chunk + tl.arange(0, TILING.chunk)
    values = load_values(source, row, column, column < TILING.width)
    weights = tl.where(values >= cutoff, weight_of(source, values, row_max, scale_log2), 0.0)
    token = chunk * TILING.chunk + tl.maximum(draw_index(weights, threshold), 0)
    tl.store(out.pointer + draw * out.stride, token)
    if logprobs is not None:
        value = tl.max(tl.where(column == token, values, -INFINITY))
        logprob = ((value - row_max) * scale_log2 - tl.log2(tl.load(workspace + ROW_SUM))) * LN_2
        tl.store(logprobs.pointer + draw * logprobs.stride, tl.where(value > -INFINITY, logprob, -INFINITY))


def _configure(call: Draws, target: Target) -> CutoffConfig:
    return choose_config(call.out.shape[0], call.values.shape[1], target)


def _plan(
    call: Draws,
    source: Source,
    target: Target,
    config: CutoffConfig,
    *,
    temperature: Setting | None = None,
    joint: bool = False,
    logprobs: Tensor | None = None,
) -> Plan:
    draws = call.out.shape[0]
    settings = {"top_k": call.top_k, "top_p": call.top_p, "min_p": call.min_p}
    cutoff = plan_cutoff(source, draws, target, config, **settings, temperature=temperature, joint=joint)
    arguments = cutoff.search_arguments | {
        "uniforms": vector_of(call.uniforms),
        "seeds": per_row(call.seeds),
        "seed": call.seed,
        "offset": per_row(call.offset),
        "out": vector_of(call.out),
        "logprobs": vector_of(logprobs),
        "SEEDS_EACH_DRAW": call.seeds_each_draw,
    }
    return [*cutoff.passes, Launch(sample_kernel, (draws,), arguments, cutoff.search_warps)]


def _plan_logits(call: Sample, target: Target, config: CutoffConfig) -> Plan:
    source = source_of(call.values, is_logits=True, bitmask=call.bitmask)
    launches, gathered = plan_gather(call.request_tensors(), call.requests)
    call = replace(call, **gathered)  # type: ignore[arg-type]
    return [*launches, *_plan(call, source, target, config, temperature=call.temperature, logprobs=call.logprobs)]


def _plan_probs(call: SampleProbs, target: Target, config: CutoffConfig) -> Plan:
    return _plan(call, source_of(call.values, is_logits=False, rows=call.rows), target, config, joint=call.joint)


PORTABLE_LOGITS = Variant(name="portable", configure=_configure, plan=_plan_logits)
PORTABLE_PROBS = Variant(name="portable", configure=_configure, plan=_plan_probs)
