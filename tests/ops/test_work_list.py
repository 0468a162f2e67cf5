"""The work list, with an H100's tiles: it covers a batch once, in an order that keeps the GPU busy."""

import heapq
import weakref
from collections import defaultdict
from functools import partial
from itertools import accumulate, pairwise
from types import SimpleNamespace

import pytest
import torch
from catalogue_cases import H100, assert_identical, launches_of

import infernel
from infernel.attention.tuning import ListConfig
from infernel.testing.inputs import Inputs
from infernel.testing.ops.attention import paged_batch
from infernel.testing.ops.mla import mla_batch

pytest.importorskip("triton")
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, globaltimer

from infernel.attention import work_list_device as layout
from infernel.attention.tile_device import Spec
from infernel.attention.work_list_kernel import list_work
from infernel.runtime.constants import as_constant
from infernel.runtime.target import Feature, describe_gpu

CONFIG, PROGRAMS, STEP = ListConfig(narrow_rows=64), 132, 128
MIXED = [(512, 16384), *((1, 4000 + 500 * index) for index in range(20))]
BATCHES = {
    "mixed": (MIXED, {}),
    "a long prompt": ([(4000, 4000)], {}),
    "one long decode among short ones": ([(1, 200), (2, 90000), (0, 7), (3, 0), (1, 900)], {}),
    "a little more than a wave": ([(32, 8000)] * 17, {}),
    "a window": ([(70, 30000), (1, 9000)], {"window": 8000}),
    "segments": ([(1, 32768), (40, 5000)], {"segment": 2048}),
    "more segments than there is room for": ([(1, 400000)] * 2, {"segment": 2048}),
}


def listing(batch, device, **options):
    """The call, the list's buffer, its run, and a function that launches the kernel."""
    queries, lengths = zip(*batch, strict=True)
    tensor = partial(torch.tensor, dtype=torch.int32, device=device)
    buffer = tensor([-1]).repeat(2**17)
    call = SimpleNamespace(
        query=torch.empty(sum(queries)),
        seq_lens=tensor(lengths),
        query_starts=tensor([0, *accumulate(queries)]),
        capacity=2**20,
        work_list=buffer,
        is_listed=False,
    )
    sizes = {"key_columns": 128, "value_columns": 128, "value_size": 128, "table_stride": 1, "lookahead": 0}
    spec = Spec(groups=8, group_size=4, block_m=128, block_n=STEP, **sizes, **options)
    (run,) = list_work(call, spec, CONFIG, PROGRAMS)
    (launch,) = run.listing
    arguments = {name: launch.arguments[name] for name in launch.kernel.arg_names if name != "PDL"}
    arguments |= {name: as_constant(value) for name, value in arguments.items() if name.isupper()}
    return call, buffer, run, partial(launch.kernel[launch.grid], **arguments)


def listed(batch, device, **options):
    _, buffer, run, launch = listing(batch, device, **options)
    launch(PDL=False)
    count, fields, size = int(buffer[layout.TILE_COUNT.value]), layout.FIELDS.value, run.shared["SIZE"]
    records = buffer[fields + size.max_parts :].view(-1, fields)[: count + PROGRAMS, : len(layout.WorkTile._fields)]
    tiles = [*map(layout.WorkTile._make, records.tolist())]
    assert count <= run.most_work_tiles
    assert [tile.last_pair for tile in tiles[count:]] == [0] * PROGRAMS
    parts = buffer[fields : fields + buffer[layout.PART_COUNT.value]].tolist()
    assert sorted(parts) == [number for number, tile in enumerate(tiles[:count]) if tile.splits > 1]
    return tiles[:count], size


def cost(tile):
    narrow = tile.last_pair - tile.first_pair <= CONFIG.narrow_rows
    return CONFIG.tile_cost + (tile.end - tile.start) / STEP * (CONFIG.narrow_step if narrow else 1)


@pytest.mark.parametrize("name", BATCHES)
def test_every_key_that_a_tile_sees_is_listed_once_and_the_programs_end_together(name, kernel_device):
    batch, options = BATCHES[name]
    tiles, size = listed(batch, kernel_device, **options)
    ranges, expected = defaultdict(list), {}
    for tile in tiles:
        keys = ranges[tile.sequence, tile.group, tile.first_pair, tile.last_pair]
        keys += [(tile.start, tile.end)] * (tile.end > tile.start)
    for sequence, (queries, length) in enumerate(batch):
        for first in range(0, queries, 32):
            last = min(first + 32, queries)
            start = max(0, length - queries + first + 1 - options.get("window", length))
            end = length - queries + last
            expected |= {(sequence, group, 4 * first, 4 * last): [start, end] * (end > start) for group in range(8)}
    assert ranges.keys() == expected.keys()
    for key, pieces in ranges.items():
        edges = [edge for piece in sorted(pieces) for edge in piece]
        assert edges[:1] + edges[-1:] == expected[key]
        assert edges[1:-1:2] == edges[2:-1:2]
    rows = sorted((tile.part, tile.part + tile.last_pair - tile.first_pair) for tile in tiles if tile.splits > 1)
    assert all(one[1] <= other[0] for one, other in pairwise([(0, 0), *rows, (size.scratch_rows, 0)]))
    if "segment" not in options:
        ends = [0.0] * PROGRAMS
        for tile in tiles:
            heapq.heapreplace(ends, ends[0] + cost(tile))
        # With whole tiles, most of these batches would take twice the mean or more.
        assert max(ends) < 1.35 * sum(ends) / PROGRAMS


def test_decodes_are_spread_among_a_chunks_tiles(kernel_device):
    tiles, _ = listed(MIXED, kernel_device)
    for first in range(0, len(tiles) - 2 * PROGRAMS, PROGRAMS):
        assert 0.15 < sum(tile.sequence > 0 for tile in tiles[first : first + PROGRAMS]) / PROGRAMS < 0.85


def test_a_chunk_beside_a_much_longer_decode_is_split_but_not_as_finely(kernel_device):
    """At the decode's length it would take 8 splits, and all the scratch."""
    tiles, _ = listed([(210, 10000), (1, 40000), (1, 9000)], kernel_device)
    splits = {tile.sequence: tile.splits for tile in tiles}
    assert 1 < splits[0] <= 4
    assert splits[1] >= 16


def test_a_batch_that_fills_the_gpu_evenly_is_not_split(kernel_device):
    for batch in [(64, 8192)] * 16, [(2048, 2048)]:
        assert {tile.splits for tile in listed(batch, kernel_device)[0]} == {1}


def test_layers_that_share_a_schedule_get_the_results_that_they_get_alone(kernel_device):
    inputs = Inputs(kernel_device, torch.float16)
    batch = paged_batch(inputs, [400, 40], [45, 1], heads=(2, 1), size=16, hostile=False)
    shorter = batch["seq_lens"] - 20
    layers = [{}, {"window": 64}, {"query": inputs.normal(46, 2, 16)}, {"window": 64}, {"seq_lens": shorter}, {}]
    schedule = infernel.AttentionSchedule()
    with infernel.use_backend("triton"):
        for layer in layers:
            attend = partial(infernel.paged_attention, **batch | layer | {"out": None})
            assert_identical({"out": attend(schedule=schedule)}, {"out": attend()})


def test_a_schedule_does_not_take_new_lengths_for_dropped_ones_at_the_same_address(kernel_device):
    batch = paged_batch(Inputs(kernel_device, torch.float16), [400, 40], [45, 1], heads=(2, 1), size=16, hostile=False)
    attend = partial(infernel.paged_attention, **batch | {"out": None})
    schedule, memory = infernel.AttentionSchedule(), batch["seq_lens"] - 20
    first = memory[:]
    owner = weakref.ref(first)
    with infernel.use_backend("triton"):
        attend(seq_lens=first, schedule=schedule)
        del first
        # As a caching allocator would, if nothing holds the memory.
        second = batch["seq_lens"] if owner() is not None else memory.copy_(batch["seq_lens"])
        assert_identical({"out": attend(seq_lens=second, schedule=schedule)}, {"out": attend()})


@triton.jit
def release_and_then_copy(source, target, count):
    gdc_launch_dependents()
    end = globaltimer() + 1_000_000
    while globaltimer() < end:
        pass
    index = tl.arange(0, 256)
    tl.store(target + index, tl.load(source + index, index < count), index < count)


@pytest.mark.gpu
@pytest.mark.parametrize("copies", [1, 7])
@pytest.mark.parametrize("late", [None, "seq_lens", "query_starts"])
def test_the_list_follows_what_the_kernel_before_it_wrote_last(late, copies):
    if not describe_gpu(torch.device("cuda")).has(Feature.PDL):
        pytest.skip("needs PDL")
    call, buffer, _, launch = listing(MIXED * copies, "cuda")
    launch(PDL=False)
    expected, target = buffer.clone(), getattr(call, late or "seq_lens")
    source = target.clone()
    # The first round compiles, so its launches are too far apart to overlap.
    for _ in range(2):
        buffer.fill_(-1)
        if late:
            target.random_(-(2**31), 2**31 - 1)
        release_and_then_copy[(1,)](source, target, len(source))
        launch(PDL=True, launch_pdl=True)
        assert torch.equal(buffer, expected)


def test_only_the_first_layer_of_a_kind_lists_the_work():
    batch = paged_batch(Inputs("meta", torch.bfloat16), [900, 40], [200, 1], hostile=False)
    schedule = infernel.AttentionSchedule()

    def step():
        for window in None, 64, None, 64:
            infernel.paged_attention(**batch, window=window, schedule=schedule)

    names = [launch.kernel.__name__ for launch in launches_of(step, H100)]
    assert (names.count("list_work_kernel"), names.count("hopper_attention_kernel")) == (2, 4)
    with pytest.raises(TypeError, match="schedule must"):
        infernel.paged_attention(**batch, schedule=True)


def test_only_the_first_mla_layer_lists_the_work():
    batch = mla_batch(Inputs("meta", torch.bfloat16), [900, 40], heads=128, schedule=infernel.AttentionSchedule())
    launches = launches_of(lambda: [infernel.mla_attention(**batch) for _ in range(2)], H100)
    names = [launch.kernel.__name__ for launch in launches]
    assert (names.count("list_work_kernel"), names.count("hopper_mla_kernel")) == (1, 2)


@pytest.mark.gpu
def test_mla_layers_that_share_a_schedule_get_the_results_that_they_get_alone():
    inputs, schedule = Inputs("cuda", torch.bfloat16), infernel.AttentionSchedule()
    batch = mla_batch(inputs, [9000, 0, 500] * 50, heads=128, out=None)
    for _ in range(3):
        batch["query"].copy_(inputs.normal(*batch["query"].shape))
        attend = partial(infernel.mla_attention, **batch)
        assert_identical({"out": attend(schedule=schedule)}, {"out": attend()})
