"""In batch-invariant mode a request gets the same bits in any batch, however its prefill is cut."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch
from batches import batches, map_tensors, tensors_by_name
from catalogue_cases import H100, assert_identical, assert_within, launches_of
from tiny_models import tiny_model

import infernel
from infernel.attention.tuning import ListConfig
from infernel.models.checkpoint import decoder_from
from infernel.models.decode_loop import DecodeLoop, Sampling, prefill
from infernel.runtime.backend import TritonBackend, kernel_target, override
from infernel.runtime.target import Feature
from infernel.testing.catalogue import find_entry
from infernel.testing.inputs import Inputs
from infernel.testing.ops.attention import paged_batch
from infernel.testing.ops.cache import E4M3, VLLM_LAYOUT
from infernel.testing.ops.mla import mla_batch

pytest.importorskip("triton")

COUNTS = 1, 2, 17, 33, 65, 133, 256, 1025
# They only decode, count or list, so no choice of theirs can change a result.
EXACT_KERNELS = "expand_kernel", "count_kernel", "place_kernel", "list_work_kernel"


@pytest.fixture(autouse=True)
def invariant_mode():
    with infernel.set_mode(batch_invariant=True):
        yield


@pytest.fixture
def h100_plans(kernel_device):
    """The interpreter lacks the H100's instructions, but can take its tiles and splits."""
    with infernel.use_backend(
        TritonBackend(None if kernel_device.type == "cuda" else replace(H100, features=Feature.NONE))
    ):
        yield kernel_device


def choices(work):
    """What is compiled into each kernel that does arithmetic. By convention those arguments are in capitals."""
    every = [
        (launch.kernel, launch.num_warps, {name: value for name, value in launch.arguments.items() if name.isupper()})
        for launch in launches_of(work, H100)
        if launch.kernel.__name__ not in EXACT_KERNELS
    ]
    # Attention launches its kernels again for each run of sequences.
    return [choice for index, choice in enumerate(every) if choice not in every[:index]]


@batches(lambda batch: batch.function not in (infernel.dequantize_awq, infernel.sort_by_expert))
def test_no_launch_choice_follows_the_batch(batch):
    first, *others = (choices(partial(batch.function, **batch.arguments("meta", count))) for count in COUNTS)
    assert first
    assert others == [first] * len(others)


@pytest.mark.parametrize(
    ("op", "make"),
    [
        (infernel.paged_attention, partial(paged_batch, heads=(32, 8), size=128)),
        (infernel.paged_attention, partial(paged_batch, layouts=VLLM_LAYOUT, fp8=E4M3)),
        (infernel.mla_attention, mla_batch),
    ],
)
def test_no_launch_choice_of_attention_follows_the_lengths(op, make):
    shapes = [([1], None), ([32768] * 3, None), ([9], [9]), ([4096], [4096]), ([900] * 40, [2] * 40)]
    first, *others = (choices(partial(op, **make(Inputs("meta", torch.bfloat16), *s, hostile=False))) for s in shapes)
    assert first
    assert others == [first] * len(others)


@batches(lambda batch: batch.by_row)
def test_a_row_alone_equals_that_row_of_a_batch(batch, h100_plans):
    # Counts that equal no other size.
    count = 157 if h100_plans.type == "cuda" else 7

    def run(arguments, rows=slice(None)):
        arguments = map_tensors(lambda x: x[rows] if x.shape[:1] == (count,) else x, arguments)
        return tensors_by_name(arguments, batch.function(**arguments))

    make = partial(batch.arguments, h100_plans, count)
    together = run(make())
    for row in 1, count - 1:
        cut = {name: x[row : row + 1] for name, x in together.items() if x.shape[:1] == (count,)}
        assert_identical(run(make(), slice(row, row + 1)), cut)
    with infernel.use_backend("float64"):
        expected = run(make())
    assert_within(together, expected, batch.entry.tolerances)


@pytest.mark.parametrize(
    ("op", "make"),
    [
        (infernel.paged_attention, partial(paged_batch, heads=(3, 1))),
        (infernel.paged_attention, partial(paged_batch, heads=(3, 1), window=70, softcap=9.0, per_head=["sinks"])),
        (infernel.paged_attention, partial(paged_batch, heads=(3, 1), layouts=VLLM_LAYOUT, fp8=E4M3)),
        (infernel.mla_attention, partial(mla_batch, heads=3, sizes=(64, 32))),
    ],
    ids=["plain", "window", "fp8", "MLA"],
)
def test_a_prefill_equals_its_chunks_and_its_decode_steps(op, make, h100_plans):
    cached, end = 480, 560
    whole, expected = (make(Inputs(h100_plans, torch.float16), [end], [end - cached]) for _ in range(2))
    op(**whole)
    for start, stop in pairwise([cached, 481, 503, 513, 514, 559, end]):
        rows = slice(start - cached, stop - cached)
        piece = {name: whole[name][rows].clone() for name in whole.keys() & {"query", "rope_query", "out", "lse"}}
        starts = None if stop == start + 1 else whole["query_starts"].clamp(max=stop - start)
        results = {name: piece[name].fill_(torch.nan) for name in ("out", "lse")}
        op(**whole | piece | {"seq_lens": whole["seq_lens"].clamp(max=stop), "query_starts": starts})
        assert_identical(results, {name: whole[name][rows] for name in results})
    with infernel.use_backend("float64"):
        op(**expected)
    assert_within(whole, {"out": expected["out"]}, find_entry(op.__name__).tolerances)


@pytest.mark.parametrize("variant", ["hopper", "portable"])
@pytest.mark.parametrize("options", [{}, {"window": 700, "per_head": ["sinks"]}], ids=["plain", "window"])
def test_segments_give_the_same_bits_side_by_side_as_in_turn(variant, options, kernel_device):
    if variant == "hopper" and not kernel_target(kernel_device).has(Feature.WGMMA):
        pytest.skip("needs a Hopper GPU")
    # The prompt crosses into a new segment, so some of a tile's rows see nothing of it.
    make = partial(paged_batch, Inputs(kernel_device, torch.float16), [1030], [30], heads=(3, 1), size=32, **options)
    arguments, results = make(), []
    for schedule in ListConfig(narrow_rows=0, min_split=1e9), ListConfig(narrow_rows=0, merge_cost=-1e9):
        with override("paged_attention", variant, segment=256, schedule=schedule):
            for first, last in (0, 30), (3, 4), (20, 30):
                piece = {"query": arguments["query"][first:last], "seq_lens": arguments["seq_lens"] - 30 + last}
                piece["query_starts"] = arguments["query_starts"].clamp(max=last - first)
                found = {name: torch.full_like(arguments[name][first:last], torch.nan) for name in ("out", "lse")}
                infernel.paged_attention(**arguments | piece | found)
                results.append(found)
                assert_identical(found, {name: whole[first:last] for name, whole in results[0].items()})
    with infernel.use_backend("float64"):
        infernel.paged_attention(**arguments)
    assert_within(results[0], {"out": arguments["out"]}, find_entry("paged_attention").tolerances)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_a_models_logits_and_draws_ignore_the_other_requests(model_type, kernel_device):
    decoder = decoder_from(tiny_model(model_type).bfloat16(), kernel_device)
    prompt = list(range(3, 24))
    others = [[7] * 300, *[[5, 6]] * 40] if kernel_device.type == "cuda" else [[5, 6]]

    def decode_the_last(prompts, chunk):
        lengths = [*map(len, prompts)]
        cache = decoder.allocate_cache([length + 2 for length in lengths])
        loop = DecodeLoop(decoder, cache, lengths, prefill(decoder, cache, prompts, chunk), Sampling(top_p=0.9, seed=5))
        loop.step()
        loop.step()
        return {"logits": loop.logits[-1], "token": loop.tokens[-1]}

    assert_identical(decode_the_last([*others, prompt], 17), decode_the_last([prompt], 4096))
