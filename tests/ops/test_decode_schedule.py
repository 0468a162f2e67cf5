"""A decode's tile scheduler: it covers a batch once, and gives each program an even share of uneven lengths."""

import random
from collections import Counter, defaultdict
from functools import partial
from itertools import pairwise

import pytest
import torch
from catalogue_cases import assert_op_matches

from infernel import BlockSparsity
from infernel.attention.tuning import StreamConfig
from infernel.runtime.backend import overriding
from infernel.testing.ops.attention import paged_batch
from infernel.testing.ops.cache import E4M3
from infernel.testing.ops.mla import mla_batch

pytest.importorskip("triton")
import triton
import triton.language as tl

from infernel.attention.scheduler_device import (
    Schedule,
    guess_start,
    keys_of_piece,
    lay_out,
    own_span,
    piece_at,
    scratch_row,
)
from infernel.attention.tile_device import Spec
from infernel.device.strided import load_at, vector_of
from infernel.runtime.constants import as_constant

SLOTS, STREAMS, STEP, MAX_SPLITS, MOST_PIECES = 33, 32, 128, 16, 256
SIZES = {"key_columns": 128, "value_columns": 128, "value_size": 128, "table_stride": 1, "lookahead": 0}
SPEC = Spec(groups=1, group_size=4, block_m=16, block_n=STEP, **SIZES)
SCHEDULE = Schedule(256, SLOTS, STREAMS, SLOTS, STEP, MAX_SPLITS, (SLOTS + STREAMS) * 16, StreamConfig())


@triton.jit
def record_pieces(seq_lens, count, records, MOST: tl.constexpr, SPEC: tl.constexpr, SCHEDULE: tl.constexpr):
    line = lay_out(seq_lens, None, 0, count, SPEC, SCHEDULE)
    place, stop, pieces = own_span(line, SPEC, True)
    for index in range(pieces):
        piece = piece_at(line, 0, place, stop)
        if piece.width > 0:
            start, end, splits = keys_of_piece(0, load_at(seq_lens, piece.sequence, count > 0), piece, SPEC, True)
            row = tl.where(splits > 1, scratch_row(index, SPEC, SCHEDULE), -1)
            fields = piece.sequence, start, end, row
            for field in tl.static_range(4):
                tl.store(records + (tl.program_id(0) * MOST + index) * 4 + field, fields[field])
        place += piece.high - piece.low


@triton.jit
def record_guess(seq_lens, count, records, SPEC: tl.constexpr, SCHEDULE: tl.constexpr):
    sequence, step = guess_start(seq_lens, 0, count, SPEC, SCHEDULE)
    tl.store(records + 2 * tl.program_id(0), sequence)
    tl.store(records + 2 * tl.program_id(0) + 1, step)


def guesses_for(lengths, device):
    """Each program's sequence and step."""
    tensor = partial(torch.tensor, dtype=torch.int32, device=device)
    records = tensor(0).repeat(SLOTS, 2)
    record_guess[(SLOTS,)](vector_of(tensor(lengths)), len(lengths), records, *map(as_constant, (SPEC, SCHEDULE)))
    return records.tolist()


def pieces_of(lengths, device):
    """Each is a program, a sequence, its first key, its end, and its row of scratch or -1."""
    programs, tensor = max(len(lengths), SLOTS), partial(torch.tensor, dtype=torch.int32, device=device)
    records, constants = tensor(-1).repeat(programs, MOST_PIECES, 4), map(as_constant, (SPEC, SCHEDULE))
    record_pieces[(programs,)](vector_of(tensor(lengths)), len(lengths), records, MOST_PIECES, *constants)
    return [(program, *piece) for program, own in enumerate(records.tolist()) for piece in own if piece[0] >= 0]


def uneven(count):
    draw = random.Random(count)
    return [round(3000 * draw.lognormvariate(0, 0.8)) for _ in range(count)]


@pytest.mark.parametrize(
    "lengths",
    [uneven(9), uneven(22), uneven(70), [4096] * 16, [0, 90000, 3, 0, 128], [60000] + [100] * 40, [2**24, 2**25, 7]],
    ids=range(7),
)
def test_every_key_is_attended_once_and_every_part_has_its_own_scratch(lengths, kernel_device):
    pieces, ranges = pieces_of(lengths, kernel_device), defaultdict(list)
    for _, sequence, start, end, row in pieces:
        ranges[sequence].append((start, end, row))
    for sequence, length in enumerate(lengths):
        own = ranges[sequence]
        assert (own[0][0], own[-1][1]) == (0, length)
        assert all(before[1] == after[0] for before, after in pairwise(own))
        assert len(own) <= MAX_SPLITS
        assert {row >= 0 for *_, row in own} == {len(own) > 1}
    rows = [row for *_, row in pieces if row >= 0]
    assert len(set(rows)) == len(rows)
    assert max(rows) + SPEC.block_m <= SCHEDULE.scratch_rows


@pytest.mark.parametrize("lengths", [uneven(22), uneven(41), uneven(70), [3000] * 48], ids=len)
def test_no_program_has_much_more_than_an_even_share(lengths, kernel_device):
    keys = Counter()
    for program, _, start, end, _ in pieces_of(lengths, kernel_device):
        keys[program] += end - start
    assert len(keys) <= STREAMS
    assert max(keys.values()) < 1.12 * sum(lengths) / STREAMS


def test_a_long_sequence_is_split_among_many_of_one_step(kernel_device):
    pieces = pieces_of([100] * 200 + [32768], kernel_device)
    assert max(end - start for _, _, start, end, _ in pieces) <= 32768 / 10


@pytest.mark.parametrize(("count", "splits"), [(4, 8), (16, 2), (32, 1), (64, 1)])
def test_even_lengths_give_each_program_one_piece(count, splits, kernel_device):
    pieces = pieces_of([4096] * count, kernel_device)
    assert [program for program, *_ in pieces] == [*range(count * splits)]


@pytest.mark.parametrize("lengths", [uneven(9), uneven(70), [4096] * 16], ids=len)
def test_a_program_prefetches_the_step_that_it_starts_with(lengths, kernel_device):
    firsts = {}
    for program, sequence, start, *_ in pieces_of(lengths, kernel_device):
        firsts.setdefault(program, [sequence, start // STEP])
    assert {
        program: guess for program, guess in enumerate(guesses_for(lengths, kernel_device)) if guess[1] >= 0
    } == firsts


def test_stale_lengths_give_a_guess_within_the_batch(kernel_device):
    lengths = [2**31 - 1, -(2**31), 2**30, -1, 5, 2**31 - 200]
    for sequence, step in guesses_for(lengths, kernel_device):
        assert 0 <= sequence < len(lengths)
        assert -1 <= step < 2**31 // STEP


# With these steps and programs, the interpreter's 6 SMs and an H100's 132 both stream LENGTHS.
SMALL_STEPS = {"block_n": 16, "min_split": 16, "programs_per_sm": 1, "stream": StreamConfig()}
LENGTHS = [700, 3, 0, 45, 310, 16, 17, 130]


def lengths_for(device):
    return LENGTHS * (24 if device.type == "cuda" else 1)


@pytest.mark.parametrize(
    "options",
    [
        {"heads": (4, 2), "per_head": ("sinks",)},
        {"heads": (40, 1)},
        {"heads": (3, 1), "window": 290, "per_head": ("alibi_slopes",)},
        {"heads": (4, 1), "fp8": E4M3},
        {"heads": (2, 1), "sparsity": BlockSparsity(32, 2, 3, 1)},
    ],
    ids=["sinks", "several tiles", "window", "fp8", "sparse"],
)
def test_streamed_paged_attention(options, kernel_device):
    make = partial(paged_batch, lengths=lengths_for(kernel_device), size=32, **options)
    backend = overriding("paged_attention", "portable", block_m=16, **SMALL_STEPS)
    assert_op_matches("paged_attention", make, torch.float16, kernel_device, backend)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[32768] + [512] * 63, [*uneven(41), 0, 1]], ids=["one long", "uneven"])
def test_a_large_uneven_decode_with_its_tuned_config(lengths):
    make = partial(paged_batch, lengths=lengths, heads=(32, 8), size=128)
    assert_op_matches("paged_attention", make, torch.bfloat16, "cuda")


@pytest.mark.parametrize("queries", [None, [5, 1, 0, 0, 2, 9, 1, 1]], ids=["decode", "mixed"])
def test_streamed_mla(queries, kernel_device):
    lengths = lengths_for(kernel_device)
    queries = queries and queries * (len(lengths) // len(queries))
    make = partial(mla_batch, lengths=lengths, queries=queries, heads=4, sizes=(64, 32))
    backend = overriding("mla_attention", "portable", **SMALL_STEPS)
    assert_op_matches("mla_attention", make, torch.float16, kernel_device, backend)
