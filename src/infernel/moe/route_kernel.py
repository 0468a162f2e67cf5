"""The routing kernel."""

from dataclasses import dataclass

import triton
import triton.language as tl

from infernel.device.absmax import LARGEST, divide
from infernel.device.pdl import release_and_await
from infernel.device.strided import Rows, Vector, load_at, offsets_along, row_pointers, rows_of, vector_of
from infernel.moe.route import RouteTokens
from infernel.moe.routing_tuning import ROUTE, RouteConfig
from infernel.runtime.plan import Launch, Plan, ceil_div, clamp, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant

# Below the key of every number.
_OUT = tl.constexpr(-(2**31) + 1)


@dataclass(frozen=True, kw_only=True)
class Router:
    experts: int
    top_k: int
    shared_experts: int
    softmax: bool
    renormalize: bool
    top_groups: int
    groups: int
    group_size: int
    group_lanes: int
    member_lanes: int
    """A row of a tile is `group_lanes` x `member_lanes`, both powers of two."""
    choice_lanes: int


@triton.jit
def _renormalized(logits: tl.tensor, SOFTMAX: tl.constexpr) -> tl.tensor:
    """The scores are first multiplied by a factor that brings the largest to 1/2 or more."""
    if not SOFTMAX:
        # A sigmoid is exp(min(x, 0)) / (1 + exp(-|x|)), and only that numerator can underflow.
        damping = divide(1.0, 1 + tl.exp(-tl.abs(logits)))
        logits = tl.where(logits > 0, 0.0, logits)
    shares = tl.exp(logits - tl.maximum(tl.max(logits, 1, keep_dims=True), -LARGEST))
    if not SOFTMAX:
        shares *= damping
    row_sum = tl.sum(shares, 1, keep_dims=True)
    return divide(shares, tl.broadcast_to(tl.where(row_sum == 0, 1.0, row_sum), shares.shape))


@triton.jit
def _key_of(x: tl.tensor) -> tl.tensor:
    """Integers that rank as the floats do, with NaN lowest. A warp finds the largest in one instruction."""
    bits = tl.where(x == x, x, float("-inf")).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _value_of(key: tl.tensor) -> tl.tensor:
    size = tl.abs(key).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -size, size)


@triton.jit
def _first_largest(keys: tl.tensor, index: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.min(tl.where(keys == tl.max(keys, AXIS, keep_dims=True), index, 2**30), AXIS, keep_dims=True)


@triton.jit
def _keep_best_groups(keys: tl.tensor, ROUTER: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = keys.shape[0]
    members = keys.reshape(ROWS, ROUTER.group_lanes, ROUTER.member_lanes)
    group_score = _value_of(tl.max(members, 2))
    if ROUTER.group_size > 1:
        member = tl.arange(0, ROUTER.member_lanes)[None, None, :]
        others = tl.where(member == _first_largest(members, member, 2), _OUT, members)
        group_score += _value_of(tl.max(others, 2))
    group = tl.arange(0, ROUTER.group_lanes)[None, :]
    left = tl.where(group < ROUTER.groups, _key_of(group_score), _OUT)
    for _ in range(ROUTER.top_groups):
        left = tl.where(group == _first_largest(left, group, 1), _OUT, left)
    return tl.where((left == _OUT)[:, :, None], members, _OUT).reshape(ROWS, ROUTER.group_lanes * ROUTER.member_lanes)


@triton.jit(do_not_specialize=["token_count"])
def route_kernel(
    logits: Rows,
    bias: Vector,
    padding: Vector,
    weights: Rows,
    ids: Rows,
    places: Rows,
    token_count: tl.int32,
    scale: tl.float32,
    shared_weight: tl.float32,
    ROUTER: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program routes ROWS tokens, taking one expert at a time. The latency of those reductions limits it."""
    release_and_await(PDL)
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_token = (token < token_count)[:, None]
    if padding is not None:
        is_padding = load_at(padding, token[:, None], is_token)
    lane = tl.arange(0, ROUTER.group_lanes * ROUTER.member_lanes)
    if ROUTER.group_lanes == 1 or ROUTER.group_size == ROUTER.member_lanes:
        expert = lane
        is_expert = lane < ROUTER.experts
    else:
        expert = lane // ROUTER.member_lanes * ROUTER.group_size + lane % ROUTER.member_lanes
        is_expert = (lane % ROUTER.member_lanes < ROUTER.group_size) & (expert < ROUTER.experts)
    x = tl.load(row_pointers(logits, token, expert), is_token & is_expert[None, :], float("-inf")).to(tl.float32)
    if ROUTER.softmax:
        row_max = tl.maximum(tl.max(x, 1, keep_dims=True), -LARGEST)
        scores = tl.exp(x - row_max)
        row_sum = tl.sum(scores, 1, keep_dims=True)
        inverse_sum = divide(1.0, tl.where(row_sum == 0, 1.0, row_sum))
        scores *= inverse_sum
        x = tl.where(row_sum == row_sum, x, row_sum)
    else:
        scores = divide(1.0, 1 + tl.exp(-x))
    # Logits rank as their scores do, and still differ where those are all 0 or all 1.
    ranked = x if bias is None and ROUTER.groups == 1 else scores
    if bias is not None:
        ranked += load_at(bias, expert, is_expert).to(tl.float32)[None, :]
    keys = tl.where(is_expert[None, :], _key_of(ranked), _OUT)
    if ROUTER.top_groups < ROUTER.groups:
        keys = _keep_best_groups(keys, ROUTER)

    choice = tl.arange(0, ROUTER.choice_lanes)
    chosen = tl.broadcast_to((choice + (ROUTER.experts - ROUTER.top_k))[None, :], (ROWS, ROUTER.choice_lanes))
    top_keys = tl.zeros((ROWS, ROUTER.choice_lanes), tl.int32)
    for turn in tl.range(ROUTER.top_k, loop_unroll_factor=min(ROUTER.top_k, 8)):
        top_key = tl.max(keys, 1, keep_dims=True)
        best = tl.min(tl.where(keys == top_key, lane[None, :], 2**30), 1, keep_dims=True)
        keys = tl.where(lane[None, :] == best, _OUT, keys)
        top_keys = tl.where(choice[None, :] == turn, top_key, top_keys)
        best = best // ROUTER.member_lanes * ROUTER.group_size + best % ROUTER.member_lanes
        chosen = tl.where(choice[None, :] == turn, best, chosen)

    # The chosen logits come from their keys, or from L1. Either way spares a third reduction for each.
    is_routed = (choice < ROUTER.top_k)[None, :]
    if ROUTER.softmax and bias is None and ROUTER.groups == 1:
        picked = tl.where(is_routed, _value_of(top_keys), float("-inf"))
    else:
        row = row_pointers(logits, token, tl.zeros((1,), tl.int32))
        places_in_row = offsets_along(chosen, logits.column_stride, logits.unit)
        picked = tl.load(row + places_in_row, is_token & is_routed, float("-inf")).to(tl.float32)
    if ROUTER.softmax:
        picked = tl.where(row_sum == row_sum, picked, row_sum)
    if ROUTER.renormalize:
        shares = _renormalized(picked, ROUTER.softmax)
    elif ROUTER.softmax:
        shares = tl.exp(picked - row_max) * inverse_sum
    else:
        shares = divide(1.0, 1 + tl.exp(-picked))
    shares = tl.where(is_routed, shares * scale, shared_weight)
    mask = is_token & (choice < ROUTER.top_k + ROUTER.shared_experts)[None, :]
    tl.store(row_pointers(weights, token, choice), shares, mask)
    if padding is not None:
        chosen = tl.where(is_padding, -1, chosen)
    tl.store(row_pointers(ids, token, choice), chosen, mask)
    if places is not None:
        tl.store(row_pointers(places, token, choice), choice[None, :] * token_count + token[:, None], mask)


def _plan(call: RouteTokens, target: Target, config: RouteConfig) -> Plan:
    tokens, experts = call.logits.shape
    # Keeping every group is the same as having one.
    top_groups, groups = (1, 1) if call.top_groups == call.groups else (call.top_groups, call.groups)
    router = Router(
        experts=experts,
        top_k=call.top_k,
        shared_experts=call.shared_experts,
        softmax=call.scoring == "softmax",
        renormalize=call.renormalize,
        top_groups=top_groups,
        groups=groups,
        group_size=experts // groups,
        group_lanes=next_power_of_2(groups),
        member_lanes=next_power_of_2(experts // groups),
        choice_lanes=next_power_of_2(call.ids.shape[1]),
    )
    lanes = router.group_lanes * router.member_lanes
    is_small = target.planned_count(tokens, 1) <= config.small_batch_per_sm * target.sm_count
    rows = 1 if is_small else clamp(config.scores_per_warp // lanes, 1, config.max_rows)
    arguments = {
        **{name: rows_of(getattr(call, name)) for name in ("logits", "weights", "ids", "places")},
        "bias": vector_of(call.bias),
        "padding": vector_of(call.padding),
        "token_count": tokens,
        "scale": call.scale,
        "shared_weight": call.shared_weight,
        "ROUTER": router,
        "ROWS": rows,
    }
    warps = clamp(lanes // config.scores_per_warp, 1, 16)
    return [Launch(route_kernel, (ceil_div(tokens, rows),), arguments, warps)]


PORTABLE = Variant(name="portable", configure=ROUTE, plan=_plan)
