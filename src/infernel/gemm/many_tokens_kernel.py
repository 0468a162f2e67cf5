"""Products of many tokens and a 4-bit GPTQ weight on Hopper, in Gluon.

One warpgroup copies tiles. Each of the others decodes 64 features into the tensor cores' left operand, which may be in
registers. A thread holds rows `r` and `r + 8` of that operand, and gives them to neighbouring features, so that one
access reads or writes both.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from infernel.device.operands import Operand, Window, split_halves
from infernel.device.packed_operands import dequantize_in_ptx, pair_of
from infernel.device.pdl import await_inputs, prefetch
from infernel.device.pipeline import (
    LINES,
    Pipeline,
    consumer_release,
    consumer_wait,
    copy_async,
    copy_rows,
    finish_copies,
    make_pipeline,
    make_tiles,
    make_vectors,
    mma_layout,
    producer_acquire,
    producer_commit_copies,
)
from infernel.gemm import gptq_tiling
from infernel.gemm.gptq_tiling import RingTiling
from infernel.gemm.loop_device import Epilogue, banded, finish
from infernel.gemm.tiling import fewest_programs
from infernel.runtime.plan import Launch, ceil_div
from infernel.runtime.target import Target
from infernel.runtime.view import Scratch

ROWS, STEP, COPY_REGISTERS = map(
    gl.constexpr, (gptq_tiling.WARPGROUP_FEATURES, gptq_tiling.STEP, gptq_tiling.COPY_REGISTERS)
)
HALF = gl.constexpr(gptq_tiling.STEP // 2)
BAND, PREFETCHED_STEPS = gl.constexpr(8), gl.constexpr(2)
MAX_FEATURES = gl.constexpr(256)
MASKED_TOKENS = gl.constexpr(128)
"""A mask for more would not fit the copier's registers, so a last tile of more overlaps the one before it."""


@gluon.constexpr_function
def _pairs_layout() -> gl.DistributedLinearLayout:
    """Of `[words along K, features, pairs of a word]`. Four threads read each word, and each takes one pair."""
    registers = [[0, 1, 0], [1, 0, 0], [2, 0, 0], [4, 0, 0]]
    lanes = [[0, 0, 1], [0, 0, 2], [0, 2, 0], [0, 4, 0], [0, 8, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 16, 0], [0, 32, 0]], [], [8, 64, 4])


@gluon.constexpr_function
def _result_layout(tokens: int) -> gl.DistributedLinearLayout:
    """Of `[tokens, features]`."""
    registers = [[0, 1], [1, 0], *([1 << bit, 0] for bit in range(3, tokens.bit_length() - 1))]
    lanes = [[2, 0], [4, 0], [0, 2], [0, 4], [0, 8]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 16], [0, 32]], [], [tokens, 64])


@gluon.jit
def _corner(tile: gl.tensor, token_count: gl.tensor, T: gl.constexpr) -> gl.tuple:
    """A tile's first token, its first feature and its split of K."""
    token_tile, feature_tile = banded(tile // T.splits, gl.cdiv(token_count, T.tokens), T.feature_tiles, BAND)
    token = token_tile * T.tokens
    if T.tokens > MASKED_TOKENS:
        token = gl.minimum(token, token_count - T.tokens)
    return token, feature_tile * (T.warpgroups * ROWS), tile % T.splits


@gluon.jit
def _tile_count(token_count: gl.tensor, T: gl.constexpr) -> gl.tensor:
    return gl.cdiv(token_count, T.tokens) * (T.feature_tiles * T.splits)


@gluon.jit
def _copy(pipeline: Pipeline, sources: gl.tuple, T: gl.constexpr, L: gl.constexpr) -> None:
    x, words, scales, zeros, token_count = sources
    x_tiles, word_tiles, scale_rows, zero_rows = pipeline.tiles
    WORDS: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
    STEPS: gl.constexpr = L.steps // T.splits
    row, word = gl.arange(0, T.tokens, gl.SliceLayout(1, LINES)), gl.arange(0, STEP // 8, gl.SliceLayout(1, WORDS))
    pair = gl.arange(0, MAX_FEATURES, gl.BlockedLayout([2], [32], [4], [0]))
    eight = gl.arange(0, MAX_FEATURES // 8, gl.BlockedLayout([1], [32], [4], [0]))
    count = 0
    for tile in range(gl.program_id(0), _tile_count(token_count, T), gl.num_programs(0)):
        token, feature, split = _corner(tile, token_count, T)
        x_rows = x + token.to(gl.int64) * L.x_stride + row.to(gl.int64) * L.x_stride
        for step in range(split * STEPS, (split + 1) * STEPS):
            stage, group = producer_acquire(pipeline, count), gl.cast(step // L.steps_per_group, gl.int64)
            word_rows = words + gl.cast(step, gl.int64) * (STEP // 8 * L.word_stride) + word * L.word_stride
            for part in gl.static_range(T.warpgroups):
                first = gl.minimum(feature + part * ROWS, L.features - ROWS)
                copy_rows(word_tiles.index(T.warpgroups * stage + part), word_rows + gl.multiple_of(first, ROWS))
            for half in gl.static_range(2):
                target, rows = x_tiles.index(2 * stage + half), x_rows + step * STEP + half * HALF
                copy_rows(target, rows, row < token_count - token if T.tokens <= MASKED_TOKENS else None)
            copy_async(
                scale_rows.index(stage), scales + group * L.scale_stride + feature + pair, feature + pair < L.features
            )
            in_row = feature // 8 + eight
            copy_async(zero_rows.index(stage), zeros + group * L.zero_stride + in_row, in_row < L.features // 8)
            producer_commit_copies(pipeline, stage)
            count += 1
    finish_copies()


@gluon.jit
def _read_group(pipeline: Pipeline, stage: gl.tensor, PART: gl.constexpr, L: gl.constexpr) -> gl.tuple:
    """Zero points and scales, `[1, features, 1]`."""
    _, _, scale_rows, zero_rows = pipeline.tiles
    PER_FEATURE: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(2, _pairs_layout()))
    EIGHTS: gl.constexpr = gl.DistributedLinearLayout(
        [[0, 1]], [[0, 0], [0, 0], [0, 2], [0, 4], [1, 0]], [[2, 0], [4, 0]], [], [8, 8]
    )
    scale = scale_rows.index(stage).slice(PART * ROWS, ROWS).load(PER_FEATURE)
    packed = zero_rows.index(stage).slice(PART * 8, 8).load(gl.SliceLayout(1, EIGHTS))
    codes = (packed[:, None] >> 4 * gl.arange(0, 8, gl.SliceLayout(0, EIGHTS))[None, :]) & 15
    zero = gl.convert_layout(codes.reshape(ROWS), PER_FEATURE, assert_trivial=True) + L.zero_offset
    return zero[None, :][:, :, None], scale[None, :][:, :, None]


@gluon.jit
def _decode(
    pipeline: Pipeline,
    stage: gl.tensor,
    group: gl.tuple,
    INDEX: gl.constexpr,
    PART: gl.constexpr,
    T: gl.constexpr,
    L: gl.constexpr,
) -> gl.tensor:
    """One half of a stage, as the left operand."""
    PAIRS: gl.constexpr = _pairs_layout()
    words = pipeline.tiles[1].index(T.warpgroups * stage + PART).slice(8 * INDEX, 8).load(gl.SliceLayout(2, PAIRS))
    pair = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(0, PAIRS)))[None, :][None, :, :]
    zero, scale = group
    values = split_halves(
        dequantize_in_ptx(pair_of(words[:, :, None], pair, 4, L.shuffled), zero, scale, 4), scale.dtype
    )
    rows = values.reshape(8, 4, 8, 2, 8).permute(1, 3, 2, 0, 4).reshape(ROWS, HALF)
    return gl.convert_layout(rows, gl.DotOperandLayout(0, mma_layout(T.tokens), 2), assert_trivial=True)


@gluon.jit
def _begin_stage(
    pipeline: Pipeline, count: gl.tensor, PART: gl.constexpr, T: gl.constexpr, L: gl.constexpr
) -> gl.tuple:
    """The stage, its group and its first half."""
    stage = consumer_wait(pipeline, count)
    group = _read_group(pipeline, stage, PART, L)
    return stage, group, _decode(pipeline, stage, group, 0, PART, T, L)


@gluon.jit
def _start_products(
    total: gl.tensor, pipeline: Pipeline, begun: gl.tuple, PART: gl.constexpr, T: gl.constexpr, L: gl.constexpr
) -> gl.tensor:
    """The second half is decoded during the first's product."""
    stage, group, first = begun
    total = warpgroup_mma(first, pipeline.tiles[0].index(2 * stage).permute((1, 0)), total, is_async=True)
    second = _decode(pipeline, stage, group, 1, PART, T, L)
    return warpgroup_mma(second, pipeline.tiles[0].index(2 * stage + 1).permute((1, 0)), total, is_async=True)


@gluon.jit
def _sum_steps(pipeline: Pipeline, count: gl.tensor, PART: gl.constexpr, T: gl.constexpr, L: gl.constexpr) -> gl.tensor:
    """No product is in flight between steps: the assembler would then wait for every one of them.

    Where products take longer than decoding, a stage is begun during the last product of the one before.
    """
    STEPS: gl.constexpr = L.steps // T.splits
    total = gl.zeros((ROWS, T.tokens), gl.float32, mma_layout(T.tokens))
    if T.tokens >= 128:
        begun = _begin_stage(pipeline, count, PART, T, L)
        for step in range(1, STEPS):
            pending, stage = warpgroup_mma_wait(1, [_start_products(total, pipeline, begun, PART, T, L)]), begun[0]
            begun = _begin_stage(pipeline, count + step, PART, T, L)
            # It is full already. The branch in this wait keeps the assembler from moving the decoding past the next.
            consumer_wait(pipeline, count + step)
            total = warpgroup_mma_wait(0, [pending])
            consumer_release(pipeline, stage)
        total = warpgroup_mma_wait(0, [_start_products(total, pipeline, begun, PART, T, L)])
        consumer_release(pipeline, begun[0])
    else:
        for step in range(STEPS):
            begun = _begin_stage(pipeline, count + step, PART, T, L)
            total = warpgroup_mma_wait(0, [_start_products(total, pipeline, begun, PART, T, L)])
            consumer_release(pipeline, begun[0])
    return total


@gluon.jit
def _multiply(pipeline: Pipeline, targets: gl.tuple, PART: gl.constexpr, T: gl.constexpr, L: gl.constexpr) -> None:
    """One warpgroup's features of each tile. If K is split, `out` is the sums `[tokens, splits, features]`."""
    epilogue, out, token_count = targets
    RESULT: gl.constexpr = _result_layout(T.tokens)
    count = 0
    for tile in range(gl.program_id(0), _tile_count(token_count, T), gl.num_programs(0)):
        total = _sum_steps(pipeline, count, PART, T, L)
        count += L.steps // T.splits
        by_token = total.reshape(4, 2, 8, T.tokens).permute(3, 0, 2, 1).reshape(T.tokens, ROWS)
        result = gl.convert_layout(by_token, RESULT, assert_trivial=True)
        first_token, first_feature, split = _corner(tile, token_count, T)
        row, first_feature = gl.arange(0, T.tokens, gl.SliceLayout(1, RESULT)), first_feature + PART * ROWS
        feature = first_feature + gl.arange(0, ROWS, gl.SliceLayout(0, RESULT))
        if first_feature < L.features:
            is_token = row < token_count - first_token
            if T.splits == 1:
                result = finish(
                    result, epilogue, Window(0, first_token + row, is_token, 0), Window(0, feature, feature >= 0, 0)
                )
            lines = out + first_token.to(gl.int64) * L.out_stride + split * L.features + row * L.out_stride
            gl.store(lines[:, None] + feature[None, :], result, is_token[:, None])


@gluon.jit(do_not_specialize=["token_count"])
def many_tokens_kernel(
    x: gl.tensor,
    words: gl.tensor,
    scales: gl.tensor,
    zeros: gl.tensor,
    epilogue: Epilogue,
    out: gl.tensor,
    token_count: gl.int32,
    T: gl.constexpr,
    L: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """One program stays on its SM and computes tile after tile of tokens x features, over one split of K.

    Decoding limits it below 64 tokens, and the tensor cores do above.
    """
    x_tiles = make_tiles(x.dtype.element_ty, (2 * T.stages, T.tokens, HALF))
    word_tiles = gl.allocate_shared_memory(
        gl.int32, (T.warpgroups * T.stages, STEP // 8, ROWS), gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    )
    groups = (
        make_vectors(scales.dtype.element_ty, (T.stages, MAX_FEATURES)),
        make_vectors(gl.int32, (T.stages, MAX_FEATURES // 8)),
    )
    pipeline = make_pipeline((x_tiles, word_tiles, groups[0], groups[1]), T.stages, CONSUMERS=T.warpgroups)
    if PDL:
        STEPS: gl.constexpr = L.steps // T.splits
        _, feature, split = _corner(gl.program_id(0), token_count, T)
        line = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
        column = gl.minimum(feature + gl.minimum(line % 8, 2 * T.warpgroups - 1) * 32, L.features - 32)
        for step in gl.static_range(min(PREFETCHED_STEPS, STEPS)):
            prefetch(words + ((split * STEPS + step) * (STEP // 8) + line // 8).to(gl.int64) * L.word_stride + column)
    await_inputs(PDL)
    sources, targets = (x, words, scales, zeros, token_count), (epilogue, out, token_count)
    if T.warpgroups == 2:
        gl.warp_specialize(
            [
                (_multiply, (pipeline, targets, 0, T, L)),
                (_multiply, (pipeline, targets, 1, T, L)),
                (_copy, (pipeline, sources, T, L)),
            ],
            [4, 4],
            [T.registers, COPY_REGISTERS],
        )
    elif T.warpgroups == 3:
        gl.warp_specialize(
            [
                (_multiply, (pipeline, targets, 0, T, L)),
                (_multiply, (pipeline, targets, 1, T, L)),
                (_multiply, (pipeline, targets, 2, T, L)),
                (_copy, (pipeline, sources, T, L)),
            ],
            [4, 4, 4],
            [T.registers, T.registers, COPY_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (pipeline, targets, 0, T, L)),
                (_multiply, (pipeline, targets, 1, T, L)),
                (_multiply, (pipeline, targets, 2, T, L)),
                (_multiply, (pipeline, targets, 3, T, L)),
                (_copy, (pipeline, sources, T, L)),
            ],
            [4, 4, 4, 4],
            [T.registers, T.registers, T.registers, COPY_REGISTERS],
        )


def launch(
    x: Operand,
    weight: Operand,
    epilogue: Epilogue,
    out: Tensor,
    sums: Scratch | None,
    tiling: RingTiling,
    target: Target,
) -> Launch:
    out_stride = out.stride(0) if sums is None else tiling.splits * weight.rows
    arguments = gptq_tiling.arguments_of(x, weight, epilogue, sums or out, out_stride) | {"T": tiling}
    tiles = ceil_div(x.rows, tiling.tokens) * tiling.feature_tiles * tiling.splits
    return Launch(many_tokens_kernel, (fewest_programs(tiles, target),), arguments)
