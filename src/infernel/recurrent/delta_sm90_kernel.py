"""The chunked delta rule on Hopper, in Gluon: a producer, solvers and consumers, with a pipeline of chunks."""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from infernel.device.axes import Axes, pointer_at, rows_at
from infernel.device.pdl import await_inputs, prefetch
from infernel.device.pipeline import (
    LINES,
    Pipeline,
    consumer_release,
    consumer_wait,
    copy_async,
    finish_copies,
    make_pipeline,
    make_tiles,
    make_vectors,
    mma_layout,
    producer_acquire,
    producer_commit,
    producer_commit_copies,
    synchronize,
    expect_bytes,
    tma_load,
    tma_descriptor,
)
from infernel.device.strided import Heads, Vector, matrix_pointers
from infernel.recurrent.delta_chunk_kernel import CHUNKED
from infernel.recurrent.delta_device import Sizes, delta_arguments
from infernel.recurrent.delta_rule import GatedDeltaRule
from infernel.recurrent.delta_sm90_scan_device import GAINS, STRIP, Stages, chunk_rows, copy_chunk, scan_chunk
from infernel.recurrent.delta_sm90_solve_device import (
    BY_ROW,
    CHUNK,
    GATES,
    IN_EVERY_WARP,
    Workspace,
    anew,
    chunk_gates,
    make_workspace,
    solve_chunk,
    store_gates,
)
from infernel.recurrent.delta_step_kernel import is_chunked, step_launch
from infernel.recurrent.sequences_device import COUNTS, entry, find_tile, first_tile, is_slot, span_of, tile_count
from infernel.recurrent.tuning import DELTA_STEP, DeltaSm90Config, delta_sm90_config
from infernel.runtime.plan import Launch, Plan, ceil_div, in_aligned_rows
from infernel.runtime.target import Feature, Target
from infernel.runtime.variants import Variant
from infernel.runtime.view import Scratch

SIZE = 128


@gluon.jit
def _item(
    item: gl.tensor, slots: Axes, query_starts: Axes, accepted: Axes, counts: gl.tuple, HEADS: gl.constexpr, PARTS: gl.constexpr
) -> gl.tuple:
    sequence, head = item // (PARTS * HEADS), item // PARTS % HEADS
    start, length = span_of(query_starts, sequence)
    slot = gl.load(pointer_at(slots, (sequence,)))
    is_taken = is_chunked(length, entry(accepted, sequence, 0), is_slot(slot, counts[1], counts[2]))
    return sequence, head, start, gl.where(is_taken, length, 0), slot


@gluon.jit
def _matrix_tile(matrices: gl.tensor, record: gl.tensor) -> gl.tuple:
    row = gl.arange(0, CHUNK, gl.SliceLayout(1, LINES))[:, None]
    column = gl.arange(0, CHUNK, gl.SliceLayout(0, LINES))[None, :]
    return matrices + record * (2 * CHUNK * CHUNK) + (row * CHUNK + column), column < (row // 16 + 1) * 16


@gluon.jit
def _prefetch_chunk(x: Heads, first: gl.tensor, count: gl.tensor, head: gl.tensor) -> None:
    line = gl.arange(0, 2 * CHUNK, gl.BlockedLayout([1], [32], [4], [0]))
    prefetch(matrix_pointers(x, first + gl.minimum(line // 2, count - 1), head) + line % 2 * 64)


@gluon.jit
def _producer(
    loaded: Pipeline, boxes: gl.tuple, query: Heads, key: Heads, value: Heads, a: Heads, b: Heads, a_log: Vector, dt_bias: Vector,
    states: Axes, matrices: gl.tensor, gains: gl.tensor, flags: gl.tensor,
    slots: Axes, query_starts: Axes, accepted: Axes, counts: gl.tuple, sizes: Sizes, CONFIG: gl.constexpr,
) -> None:
    PARTS: gl.constexpr = sizes.value // (CONFIG.consumers * STRIP)
    THREADS: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    tiles, count = loaded.tiles, 0
    for item in range(gl.program_id(0), counts[0] * (sizes.heads * PARTS), gl.num_programs(0)):
        sequence, head, start, length, slot = _item(item, slots, query_starts, accepted, counts, sizes.heads, PARTS)
        chunks, ready, origin = gl.cdiv(length, CHUNK), 0, first_tile(start, sequence, CHUNK).to(gl.int64)
        for chunk in range(chunks):
            first, left = start + chunk * CHUNK, length - chunk * CHUNK
            if matrices is None:
                gates = chunk_gates(a, b, a_log, dt_bias, first, left, head)
            else:
                while ready <= chunk:
                    ahead = gl.arange(0, 32, THREADS)
                    flag = flags + (origin + gl.minimum(chunk + ahead, chunks - 1)) * (sizes.heads // sizes.group) + head // sizes.group
                    is_set = gl.inline_asm_elementwise("ld.acquire.gpu.global.b32 $0, [$1];", "=r,l", [flag], gl.int32, is_pure=False, pack=1)
                    ready = chunk + gl.min(gl.where(is_set != 0, 32, ahead), 0)
            stage = producer_acquire(loaded, anew(count + chunk))
            if matrices is None:
                tiles.gains.index(GAINS * stage + 2).store(store_gates(tiles.gates, GATES * stage, gates))
                synchronize()
            column = item % PARTS * CONFIG.consumers * STRIP
            if CONFIG.tma and left >= CHUNK:
                landed = expect_bytes(loaded, stage, 2 * CHUNK * (2 * sizes.key + CONFIG.consumers * STRIP))
                tma_load(boxes[1], [first, head // sizes.group * key.head_stride], landed, tiles.key.index(stage))
                tma_load(boxes[0], [first, head // sizes.group * query.head_stride], landed, tiles.query.index(stage))
                for strip in gl.static_range(CONFIG.consumers):
                    target = tiles.value.index(CONFIG.consumers * stage + strip)
                    tma_load(boxes[2], [first, head * value.head_stride + column + strip * STRIP], landed, target)
            else:
                copy_chunk(tiles.key.index(stage), key, first, left, head // sizes.group, 0)
                copy_chunk(tiles.query.index(stage), query, first, left, head // sizes.group, 0)
                for strip in gl.static_range(CONFIG.consumers):
                    copy_chunk(tiles.value.index(CONFIG.consumers * stage + strip), value, first, left, head, column + strip * STRIP)
                producer_commit(loaded, stage)
            if matrices is not None:
                record = (origin + chunk) * sizes.heads + head
                pointers, in_triangle = _matrix_tile(matrices, record)
                for matrix in gl.static_range(2):
                    copy_async(tiles.matrices.index(2 * stage + matrix), pointers + matrix * CHUNK * CHUNK, in_triangle, cache_modifier=".cg")
                for gain in gl.static_range(3):
                    index = gl.arange(0, CHUNK, gl.BlockedLayout([4], [32], [4], [0]))
                    copy_async(tiles.gains.index(GAINS * stage + gain), gains + (record * GAINS + gain) * CHUNK + index, cache_modifier=".cg")
            producer_commit_copies(loaded, stage)
            if left > CHUNK:
                if matrices is None:
                    token = first + gl.minimum(CHUNK + gl.arange(0, 2 * CHUNK, THREADS), left - 1)
                    prefetch(matrix_pointers(a, token, head))
                    prefetch(matrix_pointers(b, token, head))
                if CONFIG.prefetch:
                    _prefetch_chunk(key, first + CHUNK, left - CHUNK, head // sizes.group)
                    _prefetch_chunk(query, first + CHUNK, left - CHUNK, head // sizes.group)
                    _prefetch_chunk(value, first + CHUNK, left - CHUNK, head)
        count += chunks
    finish_copies()


@gluon.jit
def _solver(
    loaded: Pipeline, solved: Pipeline, work: Workspace,
    slots: Axes, query_starts: Axes, accepted: Axes, counts: gl.tuple, sizes: Sizes, SOLVER: gl.constexpr, CONFIG: gl.constexpr,
) -> None:
    PARTS: gl.constexpr = sizes.value // (CONFIG.consumers * STRIP)
    tiles, count, end = loaded.tiles, gl.to_tensor(SOLVER), 0
    for item in range(gl.program_id(0), counts[0] * (sizes.heads * PARTS), gl.num_programs(0)):
        end += gl.cdiv(_item(item, slots, query_starts, accepted, counts, sizes.heads, PARTS)[3], CHUNK)
        while count < end:
            stage = consumer_wait(loaded, anew(count))
            if not CONFIG.skip & 1:
                to_state, to_out, key_gain, query_gain = solve_chunk(
                    tiles.query.index(stage), tiles.key.index(stage), tiles.gates, GATES * stage, work, CONFIG
                )
                tiles.matrices.index(2 * stage).store(to_state)
                tiles.gains.index(GAINS * stage).store(key_gain)
                tiles.matrices.index(2 * stage + 1).store(to_out)
                tiles.gains.index(GAINS * stage + 1).store(query_gain)
            fence_async_shared()
            synchronize()
            producer_commit(solved, stage)
            count += CONFIG.solvers


@gluon.jit
def _consumer(
    pipeline: Pipeline, states: Axes, out: Heads, has_state: Axes,
    slots: Axes, query_starts: Axes, accepted: Axes, counts: gl.tuple, sizes: Sizes, CONSUMER: gl.constexpr, CONFIG: gl.constexpr,
) -> None:
    PARTS: gl.constexpr = sizes.value // (CONFIG.consumers * STRIP)
    LAYOUT: gl.constexpr = mma_layout(sizes.key)
    tiles, count = pipeline.tiles, 0
    for item in range(gl.program_id(0), counts[0] * (sizes.heads * PARTS), gl.num_programs(0)):
        is_resumed = entry(has_state, item // (PARTS * sizes.heads), 1) != 0
        _, head, start, length, slot = _item(item, slots, query_starts, accepted, counts, sizes.heads, PARTS)
        if length > 0:
            first_row = (item % PARTS * CONFIG.consumers + CONSUMER) * STRIP
            row = first_row + gl.arange(0, STRIP, gl.SliceLayout(1, LAYOUT))
            pointers = rows_at(states, (slot, head, row), gl.arange(0, sizes.key, gl.SliceLayout(0, LAYOUT)))
            state = gl.load(pointers, is_resumed, 0.0).to(gl.float32)
            for position in range(0, length, CHUNK):
                stage = consumer_wait(pipeline, anew(count))
                rows, is_token = chunk_rows(out, start + position, length - position, head)
                value = tiles.value.index(CONFIG.consumers * stage + CONSUMER)
                if not CONFIG.skip & 2:
                    state = scan_chunk(state, tiles, stage, value, rows + first_row, is_token, CONFIG.overlaps)
                synchronize()
                consumer_release(pipeline, stage)
                count += 1
            gl.store(pointers, state)


@gluon.jit(do_not_specialize=COUNTS)
def delta_sm90_kernel(
    query: Heads,
    key: Heads,
    value: Heads,
    a: Heads,
    b: Heads,
    a_log: Vector,
    dt_bias: Vector,
    states: Axes,
    out: Heads,
    query_box: gl.tensor,
    key_box: gl.tensor,
    value_box: gl.tensor,
    matrices: gl.tensor,
    gains: gl.tensor,
    flags: gl.tensor,
    slots: Axes,
    query_starts: Axes,
    has_state: Axes,
    accepted: Axes,
    sequence_count: gl.int32,
    slot_count: gl.int32,
    padding_slot: gl.int32,
    sizes: Sizes,
    CONFIG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    STAGES: gl.constexpr = CONFIG.num_stages
    tiles = Stages(
        make_tiles(gl.bfloat16, (STAGES, CHUNK, sizes.key)),
        make_tiles(gl.bfloat16, (STAGES, CHUNK, sizes.key)),
        make_tiles(gl.bfloat16, (CONFIG.consumers * STAGES, CHUNK, STRIP)),
        make_tiles(gl.bfloat16, (2 * STAGES, CHUNK, CHUNK)),
        make_vectors(gl.float32, (GAINS * STAGES, CHUNK)),
        make_vectors(gl.float32, (GATES * STAGES, CHUNK)),
    )
    loaded = make_pipeline(tiles, STAGES, 129, CONFIG.consumers)
    counts, boxes = (sequence_count, slot_count, padding_slot), (query_box, key_box, value_box)
    fence_async_shared()
    if matrices is not None:
        gl.warp_specialize(
            [
                (_consumer, (loaded, states, out, has_state, slots, query_starts, accepted, counts, sizes, 0, CONFIG)),
                (_producer, (loaded, boxes, query, key, value, a, b, a_log, dt_bias, states, matrices, gains, flags, slots, query_starts, accepted, counts, sizes, CONFIG)),
            ],
            [4],
            [CONFIG.producer_registers],
        )
        await_inputs(PDL)
    else:
        solved = Pipeline(tiles, make_pipeline(tiles, STAGES, 1, 0).full, loaded.empty)
        work = make_workspace()
        await_inputs(PDL)
        if CONFIG.consumers == 2:
            gl.warp_specialize(
                [
                    (_consumer, (solved, states, out, has_state, slots, query_starts, accepted, counts, sizes, 0, CONFIG)),
                    (_consumer, (solved, states, out, has_state, slots, query_starts, accepted, counts, sizes, 1, CONFIG)),
                    (_solver, (loaded, solved, work, slots, query_starts, accepted, counts, sizes, 0, CONFIG)),
                    (_producer, (loaded, boxes, query, key, value, a, b, a_log, dt_bias, states, matrices, gains, flags, slots, query_starts, accepted, counts, sizes, CONFIG)),
                ],
                [4, 4, 4],
                [CONFIG.consumer_registers, CONFIG.solver_registers, CONFIG.producer_registers],
            )
        else:
            other = make_workspace()
            gl.warp_specialize(
                [
                    (_consumer, (solved, states, out, has_state, slots, query_starts, accepted, counts, sizes, 0, CONFIG)),
                    (_solver, (loaded, solved, work, slots, query_starts, accepted, counts, sizes, 0, CONFIG)),
                    (_solver, (loaded, solved, other, slots, query_starts, accepted, counts, sizes, 1, CONFIG)),
                    (_producer, (loaded, boxes, query, key, value, a, b, a_log, dt_bias, states, matrices, gains, flags, slots, query_starts, accepted, counts, sizes, CONFIG)),
                ],
                [4, 4, 4],
                [CONFIG.solver_registers, CONFIG.solver_registers, CONFIG.producer_registers],
            )


@gluon.jit
def _lone_solver(
    query: Heads, key: Heads, a: Heads, b: Heads, a_log: Vector, dt_bias: Vector,
    matrices: gl.tensor, gains: gl.tensor, flags: gl.tensor, tiles: gl.tensor,
    slots: Axes, query_starts: Axes, accepted: Axes, counts: gl.tuple, sizes: Sizes, SOLVER: gl.constexpr, CONFIG: gl.constexpr,
) -> None:
    KEY_HEADS: gl.constexpr = sizes.heads // sizes.group
    inputs, staging = make_tiles(gl.bfloat16, (2, CHUNK, sizes.key)), make_tiles(gl.bfloat16, (1, CHUNK, CHUNK))
    vectors, work = make_vectors(gl.float32, (GATES, CHUNK)), make_workspace()
    for unit in range(CONFIG.lone * gl.program_id(0) + SOLVER, tiles * KEY_HEADS, CONFIG.lone * gl.num_programs(0)):
        tile, key_head = unit // KEY_HEADS, unit % KEY_HEADS
        sequence, start, length, position = find_tile(query_starts, counts[0], tile, CHUNK)
        slot = gl.load(pointer_at(slots, (sequence,)))
        if is_chunked(length, entry(accepted, sequence, 0), is_slot(slot, counts[1], counts[2]) & (position < length)):
            first, left = start + position, length - position
            copy_chunk(inputs.index(0), query, first, left, key_head, 0)
            copy_chunk(inputs.index(1), key, first, left, key_head, 0)
            for head in range(key_head * sizes.group, (key_head + 1) * sizes.group):
                record = tile.to(gl.int64) * sizes.heads + head
                gain = gains + record * (GAINS * CHUNK)
                decay = store_gates(vectors, 0, chunk_gates(a, b, a_log, dt_bias, first, left, head))
                gl.store(gain + 2 * CHUNK + gl.arange(0, CHUNK, IN_EVERY_WARP), decay)
                finish_copies()
                fence_async_shared()
                synchronize()
                solution = solve_chunk(inputs.index(0), inputs.index(1), vectors, 0, work, CONFIG)
                pointers, in_triangle = _matrix_tile(matrices, record)
                for part in gl.static_range(2):
                    gl.store(gain + part * CHUNK + gl.arange(0, CHUNK, BY_ROW), solution[2 + part])
                    staging.index(0).store(solution[part])
                    synchronize()
                    gl.store(pointers + part * CHUNK * CHUNK, staging.index(0).load(LINES), in_triangle)
                    synchronize()
            gl.atomic_xchg(flags + unit, 1, sem="release")


@gluon.jit(do_not_specialize=[*COUNTS, "tiles"])
def delta_sm90_solve_kernel(
    query: Heads,
    key: Heads,
    a: Heads,
    b: Heads,
    a_log: Vector,
    dt_bias: Vector,
    matrices: gl.tensor,
    gains: gl.tensor,
    flags: gl.tensor,
    tiles: gl.int32,
    slots: Axes,
    query_starts: Axes,
    accepted: Axes,
    sequence_count: gl.int32,
    slot_count: gl.int32,
    padding_slot: gl.int32,
    sizes: Sizes,
    CONFIG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    await_inputs(PDL)
    counts = sequence_count, slot_count, padding_slot
    if CONFIG.lone == 4:
        gl.warp_specialize(
            [
                (_lone_solver, (query, key, a, b, a_log, dt_bias, matrices, gains, flags, tiles, slots, query_starts, accepted, counts, sizes, 0, CONFIG)),
                (_lone_solver, (query, key, a, b, a_log, dt_bias, matrices, gains, flags, tiles, slots, query_starts, accepted, counts, sizes, 1, CONFIG)),
                (_lone_solver, (query, key, a, b, a_log, dt_bias, matrices, gains, flags, tiles, slots, query_starts, accepted, counts, sizes, 2, CONFIG)),
                (_lone_solver, (query, key, a, b, a_log, dt_bias, matrices, gains, flags, tiles, slots, query_starts, accepted, counts, sizes, 3, CONFIG)),
            ],
            [4, 4, 4],
            [128, 128, 128],
        )
    else:
        gl.warp_specialize(
            [
                (_lone_solver, (query, key, a, b, a_log, dt_bias, matrices, gains, flags, tiles, slots, query_starts, accepted, counts, sizes, 0, CONFIG)),
                (_lone_solver, (query, key, a, b, a_log, dt_bias, matrices, gains, flags, tiles, slots, query_starts, accepted, counts, sizes, 1, CONFIG)),
                (_lone_solver, (query, key, a, b, a_log, dt_bias, matrices, gains, flags, tiles, slots, query_starts, accepted, counts, sizes, 2, CONFIG)),
            ],
            [4, 4],
            [168, 168],
        )


@triton.jit(do_not_specialize=["flag_count"])
def delta_clear_kernel(flags: tl.tensor, flag_count: tl.int32, PDL: tl.constexpr) -> None:
    await_inputs(PDL)
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(flags + index, 0, index < flag_count)


def _plan(call: GatedDeltaRule, target: Target, config: DeltaSm90Config) -> Plan:
    _, heads, value_size, _ = call.states.shape
    items = call.slots.shape[0] * heads * (value_size // (config.consumers * STRIP.value))
    arguments: dict[str, Any] = delta_arguments(call) | {"CONFIG": replace(config, persistent=True, solve_programs=0, no_step=0, skip=config.skip & 7), "matrices": None, "gains": None, "flags": None}
    for name, width in ("query", SIZE), ("key", SIZE), ("value", STRIP.value):
        x = getattr(call, name)
        shape = x.shape[0], (x.shape[1] - 1) * x.stride(1) + SIZE
        arguments[f"{name}_box"] = tma_descriptor(x, shape, x.stride(0), (CHUNK.value, width))
    step = step_launch(call, target, DELTA_STEP[target], skip_chunked=True)
    if config.solvers:
        return [step, Launch(delta_sm90_kernel, (min(items, target.sm_count) if config.persistent else items,), arguments)][config.no_step:]
    tiles = tile_count(call, CHUNK.value)
    flags = tiles * call.key.shape[1]
    arguments |= {
        "matrices": Scratch(tiles * heads * 2 * CHUNK.value**2, torch.bfloat16),
        "gains": Scratch(tiles * heads * GAINS.value * CHUNK.value),
        "flags": Scratch(flags, torch.int32),
        "tiles": tiles,
        "flag_count": flags,
    }
    return [
        step,
        Launch(delta_clear_kernel, (ceil_div(flags, 1024),), arguments),
        Launch(delta_sm90_solve_kernel, (config.solve_programs or max(target.sm_count - items, target.sm_count // 4),), arguments),
        Launch(delta_sm90_kernel, (0 if config.skip & 8 else items,), arguments),
    ]


def _declines(call: GatedDeltaRule, target: Target) -> str | None:
    if call.query.dtype != torch.bfloat16:
        return "query is not bf16"
    if call.states.shape[2] != SIZE or call.states.shape[3] != SIZE:
        return f"the heads are not of {SIZE}"
    for name in "query", "key", "value", "out":
        if not in_aligned_rows(2, getattr(call, name)):
            return f"{name} does not have dense rows that start at multiples of 16 bytes"
    return CHUNKED.declines(call, target)


HOPPER = Variant(
    name="hopper",
    needs=Feature.WGMMA,
    batch_invariant=False,
    declines=_declines,
    defers=CHUNKED.defers,
    configure=delta_sm90_config,
    plan=_plan,
)
