"""A consumer of Hopper's paged attention: FlashAttention 3's main loop, for 64 rows of each work tile."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from infernel.attention import hopper_device as hopper
from infernel.attention.hopper_device import WARPGROUP_M, Outputs, Sight
from infernel.attention.paged.hopper_producer_device import KEY_BARRIERS, VALUE_BARRIERS, SharedStorage
from infernel.attention.tile_device import fp16_factors
from infernel.attention.work_list_device import END, FIRST_PAIR, GROUP, LAST_PAIR, SEQUENCE, SPLITS, START
from infernel.device.pipeline import (
    consumer_release,
    consumer_wait,
    lines,
    mma_layout,
    ping_pong_signal,
    ping_pong_wait,
    release_by_barrier,
    synchronize,
)
from infernel.device.softmax import LOG2_E, fold_statistics, inverse, sink_statistics


class Scale(NamedTuple):
    """A number, times an element of a tensor if there is one."""

    number: gl.tensor
    pointer: gl.tensor
    sequence_stride: gl.tensor
    head_stride: gl.tensor


class Logits(NamedTuple):
    """What turns a row's dot products into logits, in base 2."""

    gain: gl.tensor
    slope: gl.tensor
    sight: Sight


class State(NamedTuple):
    row_max: gl.tensor
    sums: gl.tensor
    acc: gl.tuple
    words: gl.tensor
    """The weights of the step before, which have yet to meet their values."""


@gluon.jit
def _scale(scale: Scale, work: gl.shared_memory_descriptor, HAS_TENSOR: gl.constexpr) -> gl.tensor:
    number = scale.number
    if HAS_TENSOR:
        offset = hopper.read(work, SEQUENCE) * scale.sequence_stride + hopper.read(work, GROUP) * scale.head_stride
        number *= gl.load(scale.pointer + offset).to(gl.float32)
    return number


@gluon.jit
def _by_head(
    vector: gl.tensor,
    work: gl.shared_memory_descriptor,
    FIRST_M: gl.constexpr,
    STRIDE: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tensor:
    member = hopper.own_pairs(work, FIRST_M, mma_layout(SPEC.block_n)) % SPEC.group_size
    return gl.load(vector + (hopper.read(work, GROUP) * SPEC.group_size + member).to(gl.int64) * STRIDE).to(gl.float32)


@gluon.jit
def _prepare_query(query: gl.tuple, scale: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """Rewrites the queries where they need it, and returns each row's gain, which is then positive."""
    gain = gl.zeros((WARPGROUP_M,), gl.float32, gl.SliceLayout(1, mma_layout(SPEC.block_n))) + gl.abs(scale)
    if SPEC.query_to_fp16:
        # fp8 widens to fp16 in one instruction but to bf16 in several, so the query becomes fp16 instead.
        wide: gl.tuple = ()
        largest = gl.zeros_like(gain)
        for part in gl.static_range(len(query)):
            wide += (query[part].load(mma_layout(query[part].shape[1])).to(gl.bfloat16, bitcast=True).to(gl.float32),)
            row_max = gl.max(gl.abs(wide[part]), 1)
            largest = gl.maximum(largest, gl.convert_layout(row_max, gain.type.layout, assert_trivial=True))
        factor, undone = fp16_factors(largest)
        for part in gl.static_range(len(query)):
            query[part].store(hopper.scale_rows(wide[part], gl.where(scale < 0, -factor, factor)).to(gl.float16))
        gain *= undone
        fence_async_shared()
        synchronize()
    elif SPEC.may_be_negative:
        if scale < 0:
            DTYPE: gl.constexpr = query[0].dtype
            BITS: gl.constexpr = DTYPE.primitive_bitwidth
            for part in gl.static_range(len(query)):
                codes = query[part].load(lines(BITS)).to(gl.uint8 if BITS == 8 else gl.uint16, bitcast=True)
                query[part].store((codes ^ (1 << BITS - 1)).to(DTYPE, bitcast=True))
            fence_async_shared()
            synchronize()
    return gl.maximum(gain, 1e-37)


@gluon.jit
def _biased(scores: gl.tensor, logits: Logits, step: gl.tensor, SPEC: gl.constexpr) -> gl.tuple:
    """Capped, biased and masked, with the gain that is left to apply."""
    gain, slope, sight = logits
    if SPEC.softcap is not None:
        scores = hopper.scale_rows(scores, gain * (1 / (SPEC.softcap * LOG2_E)))
        scores = gl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=r,r", [scores], gl.float32, is_pure=True, pack=1
        )
        gain = gl.full_like(gain, SPEC.softcap * LOG2_E)
    if SPEC.slope_stride is not None:
        column = gl.arange(0, SPEC.block_n, gl.SliceLayout(0, scores.type.layout))
        own = (sight.position - step * SPEC.block_n)[:, None] - (column & 6)[None, :]
        distance = gl.abs(own.to(gl.float32) - (column & ~6).to(gl.float32)[None, :])
        bias = hopper.scale_rows(gl.sqrt(distance) if SPEC.sqrt_alibi else distance, -slope)
        scores, gain = gl.fma(scores, hopper.down_rows(gain, scores), bias), gl.full_like(gain, 1.0)
    return hopper.masked(scores, sight, step, SPEC), gain


@gluon.jit
def _zeros(COLUMNS: gl.constexpr, OPERAND_BITS: gl.constexpr) -> gl.tensor:
    return gl.zeros((WARPGROUP_M, COLUMNS), gl.float32, mma_layout(COLUMNS, OPERAND_BITS))


@gluon.jit
def _start_qk(query: gl.tuple, keys: gl.tuple, stage: gl.tensor) -> Any:
    qk = _zeros(keys[0].shape[1], keys[0].dtype.primitive_bitwidth)
    for part in gl.static_range(len(keys)):
        qk = warpgroup_mma(query[part], keys[part].index(stage).permute((1, 0)), qk, use_acc=part > 0, is_async=True)
    return qk


@gluon.jit
def _finish_qk(qk: gl.tensor, PENDING: gl.constexpr) -> gl.tensor:
    scores = warpgroup_mma_wait(PENDING, [qk])
    return gl.convert_layout(scores, mma_layout(scores.shape[1]), assert_trivial=True)


@gluon.jit
def _as_words(weights: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Rounded, and two to an int32: 16-bit values would be unpacked and packed again on their way round a loop."""
    low, high = gl.split(weights.reshape(WARPGROUP_M, weights.shape[1] // 2, 2))
    ROUND: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, $2;" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $1, $2;"
    return gl.inline_asm_elementwise(ROUND, "=r,r,r", [high, low], gl.int32, is_pure=True, pack=1)


@gluon.jit
def _start_pv(state: State, values: gl.tuple, stage: gl.tensor) -> gl.tuple:
    """For each part its GEMM, and then the operand, whose registers it needs until it is done."""
    words = state.words
    halves = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)).reshape(WARPGROUP_M, 2 * words.shape[1])
    pending: gl.tuple = ()
    for part in gl.static_range(len(values)):
        operand = gl.convert_layout(
            halves.to(values[0].dtype, bitcast=True),
            gl.DotOperandLayout(0, state.acc[part].type.layout, 2),
            assert_trivial=True,
        )
        pending += (warpgroup_mma(operand, values[part].index(stage), state.acc[part], is_async=True), operand)
    return pending


@gluon.jit
def _scale_parts(parts: gl.tuple, factor: gl.tensor, STRIDE: gl.constexpr = 1) -> gl.tuple:
    scaled: gl.tuple = ()
    for part in gl.static_range(len(parts) // STRIDE):
        scaled += (hopper.scale_rows(parts[part * STRIDE], factor),)
    return scaled


@gluon.jit
def _step(
    state: State,
    query: gl.tuple,
    shared: SharedStorage,
    count: gl.tensor,
    logits: Logits,
    step: gl.tensor,
    CONSUMER: gl.constexpr,
    SPEC: gl.constexpr,
) -> State:
    """In one turn on the tensor cores, QK for key tile `count` and PV for the tile before. Then the softmax."""
    keys, values = shared.key, shared.value
    key_stage = consumer_wait(keys, count)
    ping_pong_wait(CONSUMER)
    qk = _start_qk(query, keys.tiles, key_stage)
    value_stage = consumer_wait(values, count - 1)
    pv = _start_pv(state, values.tiles, value_stage)
    ping_pong_signal(CONSUMER, SPEC.block_m // WARPGROUP_M)
    scores = _finish_qk(qk, len(values.tiles))
    release_by_barrier(key_stage, KEY_BARRIERS, SPEC.threads)
    scores, gain = _biased(scores, logits, step, SPEC)
    powers, row_max, rescale = hopper.exponents(scores, state.row_max, gain)
    # This wait passes at once. Its branch keeps ptxas from moving the next one above the row max.
    consumer_wait(values, count - 1)
    done = warpgroup_mma_wait(0, pv + (powers,))
    release_by_barrier(value_stage, VALUE_BARRIERS, SPEC.threads)
    # The rescaling and the rounding hide behind the exponentials.
    weights = gl.exp2(done[len(pv)])
    sums = hopper.add_weights(state.sums, rescale, weights)
    return State(row_max, sums, _scale_parts(done, rescale, 2), _as_words(weights, values.tiles[0].dtype))


@gluon.jit
def _walk(
    row_max: gl.tensor,
    sums: gl.tensor,
    query: gl.tuple,
    shared: SharedStorage,
    count: gl.tensor,
    logits: Logits,
    step: gl.tensor,
    steps: gl.tensor,
    CONSUMER: gl.constexpr,
    SPEC: gl.constexpr,
) -> State:
    """Backwards from `step`, up to the last use of the queries."""
    keys, values = shared.key, shared.value.tiles
    key_stage = consumer_wait(keys, count)
    scores = _finish_qk(_start_qk(query, keys.tiles, key_stage), 0)
    release_by_barrier(key_stage, KEY_BARRIERS, SPEC.threads)
    scores, gain = _biased(scores, logits, step, SPEC)
    weights, row_max, sums, _ = hopper.online_softmax(scores, row_max, sums, gain)
    acc: gl.tuple = ()
    for part in gl.static_range(len(values)):
        acc += (_zeros(values[part].shape[2], 16),)
    state = State(row_max, sums, acc, _as_words(weights, values[0].dtype))
    for back in range(1, steps):
        state = _step(state, query, shared, count + back, logits, step - back, CONSUMER, SPEC)
    return state


@gluon.jit
def _finish(
    state: State, shared: SharedStorage, count: gl.tensor, value_scale: gl.tensor, SPEC: gl.constexpr
) -> gl.tuple:
    """Takes value tile `count`, the walk's last, and returns the row sums and the normalised result."""
    stage = consumer_wait(shared.value, count)
    pv = _start_pv(state, shared.value.tiles, stage)
    row_sum = hopper.whole_sums(state.sums, state.row_max)
    factor = inverse(row_sum) * value_scale
    done = warpgroup_mma_wait(0, pv)
    release_by_barrier(stage, VALUE_BARRIERS, SPEC.threads)
    return row_sum, _scale_parts(done, factor, 2)


@gluon.jit
def _store(
    row_max: gl.tensor,
    row_sum: gl.tensor,
    result: gl.tuple,
    work: gl.shared_memory_descriptor,
    lse: gl.tensor,
    outputs: Outputs,
    FIRST_M: gl.constexpr,
    SPEC: gl.constexpr,
    SIZE: gl.constexpr,
    HEAD_STRIDES: gl.constexpr,
) -> None:
    hopper.store_statistics(row_max, row_sum, work, lse, outputs, FIRST_M, SPEC, SIZE, HEAD_STRIDES)
    for part in gl.static_range(len(result)):
        hopper.store_result(result[part], work, outputs, FIRST_M, part * result[0].shape[1], SPEC, SIZE, HEAD_STRIDES)


@gluon.jit
def _own_scratch(
    acc: gl.tuple, scratch: gl.tensor, FIRST_M: gl.constexpr, SPEC: gl.constexpr, SIZE: gl.constexpr
) -> gl.tuple:
    """Pointers to where this program keeps the sum of its segments so far. No registers are left for it."""
    first_row = SIZE.scratch_rows + gl.program_id(0) * SPEC.block_m + FIRST_M
    pointers: gl.tuple = ()
    for part in gl.static_range(len(acc)):
        pointers += (hopper.scratch_tile(scratch, first_row, acc[part], SPEC, SIZE) + part * acc[0].shape[1],)
    return pointers


@gluon.jit
def _load_parts(pointers: gl.tuple, exists: gl.tensor) -> gl.tuple:
    parts: gl.tuple = ()
    for part in gl.static_range(len(pointers)):
        parts += (gl.load(pointers[part], exists, 0.0),)
    return parts


@gluon.jit
def _fold_segment(
    total: gl.tuple,
    state: State,
    shared: SharedStorage,
    count: gl.tensor,
    value_scale: gl.tensor,
    pointers: gl.tuple,
    is_first: gl.tensor,
    is_last: gl.tensor,
    is_whole: gl.tensor,
    SPEC: gl.constexpr,
) -> gl.tuple:
    """`_finish`, and unless the tile is a split, `softmax.fold` into `total`. Returns the new total and the result."""
    # Where the scores' registers hold it, the sum so far loads during the last GEMM.
    if SPEC.value_columns <= SPEC.block_n:
        before = _load_parts(pointers, ~is_first)
    row_sum, result = _finish(state, shared, count, value_scale, SPEC)
    if SPEC.value_columns > SPEC.block_n:
        before = _load_parts(pointers, ~is_first)
    row_max = state.row_max
    if is_whole:
        row_max, row_sum, rescale, weight = fold_statistics(total[0], total[1], row_max, row_sum)
        acc: gl.tuple = ()
        for part in gl.static_range(len(result)):
            weights = hopper.down_rows(weight, result[part])
            acc += (gl.fma(result[part], weights, hopper.scale_rows(before[part], rescale)),)
            gl.store(pointers[part], acc[part], ~is_last)
        result = _scale_parts(acc, inverse(row_sum))
    return (row_max, row_sum), result


@gluon.jit
def _stand_by(
    shared: SharedStorage,
    count: gl.tensor,
    step: gl.tensor,
    steps: gl.tensor,
    CONSUMER: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """With no rows in a narrow tile, a consumer only takes its turns, and leaves the tensor cores to the others."""
    for back in range(steps):
        stage, takes_turn = consumer_wait(shared.key, count + back), back > 0
        release_by_barrier(stage, KEY_BARRIERS, SPEC.threads)
        if SPEC.segment is not None:
            takes_turn &= (step - back + 1) % (SPEC.segment // SPEC.block_n) != 0
        if takes_turn:
            ping_pong_wait(CONSUMER)
            ping_pong_signal(CONSUMER, SPEC.block_m // WARPGROUP_M)
        release_by_barrier(consumer_wait(shared.value, count + back), VALUE_BARRIERS, SPEC.threads)


@gluon.jit
def consumer(
    shared: SharedStorage,
    key_scale: Scale,
    value_scale: Scale,
    alibi_slopes: gl.tensor,
    sinks: gl.tensor,
    outputs: Outputs,
    lse: gl.tensor,
    CONSUMER: gl.constexpr,
    SPEC: gl.constexpr,
    SIZE: gl.constexpr,
    HEAD_STRIDES: gl.constexpr,
) -> None:
    """Attends its rows of each work tile that the producer passes on, in batch-invariant mode a segment at a time."""
    queries, _, _, work_copies = shared
    CONSUMERS: gl.constexpr = SPEC.block_m // WARPGROUP_M
    FIRST_M: gl.constexpr = CONSUMER * WARPGROUP_M
    if CONSUMER == CONSUMERS - 1:
        ping_pong_signal(CONSUMER, CONSUMERS)
    turn, count = gl.to_tensor(CONSUMER), 0
    stage = consumer_wait(queries, turn)
    while hopper.read(work_copies.index(turn % work_copies.shape[0]), LAST_PAIR) > 0:
        work = work_copies.index(turn % work_copies.shape[0])
        step, steps = hopper.count_steps(hopper.read(work, START), hopper.read(work, END), SPEC)
        if CONSUMER > 0 and hopper.read(work, FIRST_PAIR) + FIRST_M >= hopper.read(work, LAST_PAIR):
            consumer_release(queries, stage)
            _stand_by(shared, count, step, steps, CONSUMER, SPEC)
        else:
            query: gl.tuple = ()
            for part in gl.static_range(len(queries.tiles)):
                query += (queries.tiles[part].index(stage),)
            factor = _scale(value_scale, work, SPEC.has_value_scales)
            gain = _prepare_query(query, _scale(key_scale, work, SPEC.has_key_scales) * LOG2_E, SPEC)
            slope = gain
            if SPEC.slope_stride is not None:
                slope = _by_head(alibi_slopes, work, FIRST_M, SPEC.slope_stride, SPEC) * LOG2_E
            logits = Logits(gain, slope, hopper.sight_of(work, FIRST_M, SPEC))
            row_max, sums = hopper.no_keys_yet(SPEC)
            total, is_whole = (row_max, gl.zeros_like(row_max)), hopper.read(work, SPLITS) == 1
            if SPEC.sink_stride is not None:
                sink = _by_head(sinks, work, FIRST_M, SPEC.sink_stride, SPEC)
                total = sink_statistics(gl.where(is_whole, sink, float("-inf")))
            if SPEC.segment is None:
                sums += hopper.down_rows(total[1] / 4, sums)
                state = _walk(total[0], sums, query, shared, count, logits, step, steps, CONSUMER, SPEC)
                consumer_release(queries, stage)
                row_sum, result = _finish(state, shared, count + steps - 1, factor, SPEC)
                _store(state.row_max, row_sum, result, work, lse, outputs, FIRST_M, SPEC, SIZE, HEAD_STRIDES)
            else:
                done = 0
                while done < steps:
                    some = gl.minimum((step - done) % (SPEC.segment // SPEC.block_n) + 1, steps - done)
                    is_last = done + some == steps
                    state = _walk(row_max, sums, query, shared, count + done, logits, step - done, some, CONSUMER, SPEC)
                    if is_last:
                        consumer_release(queries, stage)
                    kept, last = _own_scratch(state.acc, outputs.scratch, FIRST_M, SPEC, SIZE), count + done + some - 1
                    total, result = _fold_segment(
                        total, state, shared, last, factor, kept, done == 0, is_last, is_whole, SPEC
                    )
                    if is_last:
                        _store(total[0], total[1], result, work, lse, outputs, FIRST_M, SPEC, SIZE, HEAD_STRIDES)
                    done += some
        turn, count = turn + CONSUMERS, count + steps
        stage = consumer_wait(queries, turn)
    if CONSUMER == 0:
        ping_pong_wait(0)
