"""A layer of 16-bit experts for very few tokens, as two launches of GEMVs: no sort, and no kernel for the sum."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from infernel.device.activation import glu
from infernel.device.operands import Dense, dense_operand, load_dense
from infernel.device.pdl import await_inputs
from infernel.device.strided import Heads, Rows, heads_of, matrix_pointers, row_pointers, rows_of
from infernel.moe.fused import FusedMoe
from infernel.moe.grouped_kernel import gate_and_up
from infernel.moe.heuristics import planned_rows
from infernel.moe.pairs_device import local_expert, pair_pointers
from infernel.moe.tuning import GEMV_LAYER, GemvConfig
from infernel.runtime.plan import Launch, Plan, ceil_div, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant
from infernel.runtime.view import Scratch

MAX_TOKENS, MAX_TOP_K = 8, 16


@dataclass(frozen=True, kw_only=True)
class Layer:
    hidden: int
    width: int
    top_k: int
    choices: int
    """`top_k`, up to a power of two."""
    first_expert: int
    expert_count: int
    activation: str
    limit: float | None


@triton.jit(do_not_specialize=["pair_count"])
def gate_up_gemv_kernel(
    x: Rows,
    weight: Dense,
    ids: Heads,
    activated: tl.tensor,
    pair_count: tl.int32,
    LAYER: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program computes a few activations of one pair. Reading the weight limits it.

    Neighbours take the same rows for other pairs, so pairs that share an expert meet in L2.
    """
    await_inputs(PDL)
    pair, first = tl.program_id(0) % pair_count, tl.program_id(0) // pair_count * ROWS
    expert = local_expert(tl.load(pair_pointers(ids, pair, LAYER.top_k)), LAYER.first_expert, LAYER.expert_count)
    if expert < 0:
        return
    window = gate_and_up(expert, first, LAYER.width, ROWS)
    acc = tl.zeros((2 * ROWS,), tl.float32)
    for start in range(0, LAYER.hidden, BLOCK_K):
        column = start + tl.arange(0, BLOCK_K)
        tile = load_dense(weight, window, start, BLOCK_K)
        row = tl.load(row_pointers(x, pair // LAYER.top_k + tl.arange(0, 1), column), column[None, :] < LAYER.hidden, 0)
        acc += tl.sum(tile.to(tl.float32) * row.to(tl.float32), 1)
    gate, up = acc.reshape(2, ROWS).T.split()
    own = first + tl.arange(0, ROWS)
    result = glu(gate, up, LAYER.activation, LAYER.limit)
    tl.store(activated + pair.to(tl.int64) * LAYER.width + own, result, own < LAYER.width)


@triton.jit
def _rows_of_down(weight: Dense, expert: tl.tensor, row: tl.tensor) -> tl.tensor:
    """`[choices, rows, 1]`. Warps split the first axis, so each needs just one row of x."""
    offset = expert.to(tl.int64)[:, None] * weight.matrix_stride + row.to(tl.int64)[None, :] * weight.layout.row_stride
    return weight.pointer + offset[:, :, None]


@triton.jit(do_not_specialize=["token_count"])
def down_gemv_kernel(
    activated: tl.tensor,
    weight: Dense,
    ids: Heads,
    weights: Heads,
    out: Rows,
    token_count: tl.int32,
    LAYER: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program computes a few columns of one token's result, over all its choices. Reading the weight limits it."""
    token, own = tl.program_id(0) % token_count, tl.program_id(0) // token_count * ROWS + tl.arange(0, ROWS)
    choice, row = tl.arange(0, LAYER.choices), tl.minimum(own, LAYER.hidden - 1)
    places = matrix_pointers(ids, token, tl.minimum(choice, LAYER.top_k - 1))
    await_inputs(PDL)
    expert = local_expert(tl.load(places), LAYER.first_expert, LAYER.expert_count)
    counts = (expert >= 0) & (choice < LAYER.top_k)
    factor = tl.load(matrix_pointers(weights, token, choice), counts, 0).to(tl.float32)
    rows = _rows_of_down(weight, expert, row)
    x_rows = activated + ((token * LAYER.top_k + choice).to(tl.int64) * LAYER.width)[:, None, None]
    STEPS: tl.constexpr = (LAYER.width + BLOCK_K - 1) // BLOCK_K
    acc = tl.zeros((LAYER.choices, ROWS), tl.float32)
    for step in tl.range(STEPS, loop_unroll_factor=min(STEPS, 4)):
        column = (step * BLOCK_K + tl.arange(0, BLOCK_K))[None, None, :]
        mask = counts[:, None, None]
        if LAYER.width % BLOCK_K != 0:
            mask &= column < LAYER.width
        tile, x = tl.load(rows + column, mask, 0), tl.load(x_rows + column, mask, 0)
        acc += tl.sum(tile.to(tl.float32) * x.to(tl.float32), 2)
    result = tl.sum(acc.to(activated.dtype.element_ty).to(tl.float32) * factor[:, None], 0)
    tl.store(row_pointers(out, token + tl.arange(0, 1), own), result[None, :], own[None, :] < LAYER.hidden)


def _declines(call: FusedMoe, target: Target) -> str | None:
    if any(tensor.dtype != torch.bfloat16 for tensor in (call.x, call.gate_up, call.down)):
        return "x and the weights are not all bf16"
    if call.gate_up_bias is not None or call.down_bias is not None or call.interleaved:
        return "it takes no bias or interleaved rows"
    if call.ids.shape[0] > MAX_TOKENS or not 0 < call.ids.shape[1] <= MAX_TOP_K:
        return f"ids does not have up to {MAX_TOKENS} tokens, with 1 to {MAX_TOP_K} choices"
    return None if call.down.stride(2) == 1 else "the rows of down are not dense"


def _defers(call: FusedMoe, target: Target) -> str | None:
    """Each pair reads its expert anew, so few may share one."""
    config = GEMV_LAYER[target]
    if call.down.shape[2] > config.max_width:
        return f"the experts are wider than {config.max_width}"
    most = min(config.max_pairs, call.gate_up.shape[0] // 4)
    return f"ids has too many pairs for {most} GEMVs" if planned_rows(call.ids.numel()) > most else None


def _plan(call: FusedMoe, target: Target, config: GemvConfig) -> Plan:
    experts, hidden, width = map(int, call.down.shape)
    tokens, top_k = call.ids.shape[0], int(call.ids.shape[1])
    layer = Layer(
        hidden=hidden,
        width=width,
        top_k=top_k,
        choices=next_power_of_2(top_k),
        first_expert=int(call.first_expert or 0),
        expert_count=experts,
        activation=call.activation,
        limit=call.finite_limit(),
    )
    shared = {"ids": heads_of(call.ids), "activated": Scratch(tokens * top_k * width, call.x.dtype), "LAYER": layer}
    gate_up = {
        "x": rows_of(call.x),
        "weight": dense_operand(call.gate_up, target, is_weight=True).arguments,
        "pair_count": tokens * top_k,
        "ROWS": config.gate_up_rows,
        "BLOCK_K": min(config.gate_up_block_k, next_power_of_2(hidden)),
    }
    down = {
        "weight": dense_operand(call.down, target, is_weight=True).arguments,
        "weights": heads_of(call.weights),
        "out": rows_of(call.out),
        "token_count": tokens,
        "ROWS": config.down_rows,
        "BLOCK_K": min(config.down_block_k, next_power_of_2(width)),
    }
    first_grid = (tokens * top_k * ceil_div(width, config.gate_up_rows),)
    return [
        Launch(gate_up_gemv_kernel, first_grid, shared | gate_up, config.gate_up_warps),
        Launch(down_gemv_kernel, (tokens * ceil_div(hidden, config.down_rows),), shared | down, config.down_warps),
    ]


GEMV = Variant(
    name="gemv",
    batch_invariant=False,
    declines=_declines,
    defers=_defers,
    configure=GEMV_LAYER,
    plan=_plan,
)
