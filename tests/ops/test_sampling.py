"""The filters against their definitions, and the samplers against the distributions they should follow."""

import math
import sys
from functools import partial

import pytest
import torch
from catalogue_cases import BEST_DEVICE, H100
from chi_squared import WHERE_DRAWS_ARE_FAST, follows
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend

from infernel import use_backend
from infernel.runtime.backend import override
from infernel.sampling.bitmask import apply_token_bitmask
from infernel.sampling.draw import philox_uniforms
from infernel.sampling.renormalize import renormalize_probs
from infernel.sampling.sample import sample, sample_probs
from infernel.sampling.tiling import choose_config, choose_tiling, scratch_layout
from infernel.testing.inputs import Inputs

DRAWS = 20000
SLACK = 1e-6


def likelier(probs):
    """For each token, the number and the mass of those that are strictly likelier."""
    rising = probs.double().sort().values
    count = probs.shape[1] - torch.searchsorted(rising, probs.double(), right=True)
    return count, torch.nn.functional.pad(rising.flip(1).cumsum(1), (1, 0)).gather(1, count)


def kept_by_definition(probs, top_k=-1, top_p=1.0, min_p=0.0, joint=False, slack=0.0):
    count, mass = likelier(probs)
    kept = probs > 0
    if 0 <= top_k < probs.shape[1]:
        kept &= count < max(top_k, 1)
        mass = mass if joint else mass / (probs.double() * kept).sum(1, keepdim=True)
    if top_p < 1:
        kept &= (mass < top_p + slack) | (count == 0)
    return kept & (probs >= min_p * probs.amax(1, keepdim=True))


def assert_renormalizes(probs, **filters):
    result = renormalize_probs(probs, **filters)
    kept = result > 0
    assert not (kept & ~kept_by_definition(probs, **filters, slack=SLACK)).any()
    assert not (~kept & kept_by_definition(probs, **filters, slack=-SLACK)).any()
    expected = probs.double() * kept
    torch.testing.assert_close(result.double(), expected / expected.sum(1, keepdim=True), rtol=2e-6, atol=1e-30)


SHAPES_OF_ROW = {
    "peaked": lambda x: 3 * x,
    "flat": lambda x: 0.1 * x,
    "ties": lambda x: (2 * x).round(),
    "neighbouring floats": lambda x: 1e-6 * x,
    "sorted": lambda x: x.sort().values,
    "mostly zero": lambda x: x.where(x > 2.5, -torch.inf),
    "wide range": lambda x: 30 * x,
}


@settings(max_examples=100)
@given(st.sampled_from(list(SHAPES_OF_ROW)), st.integers(-1, 520), st.integers(0, 64), st.integers(0, 99))
def test_pytorch_keeps_the_defined_set(shape, top_k, sixty_fourths, seed):
    probs = SHAPES_OF_ROW[shape](Inputs("cpu", torch.float32, seed).normal(2, 500))
    probs[:, 0] = 1
    assert_renormalizes(probs.softmax(1), top_k=top_k, top_p=sixty_fourths / 64)


@pytest.mark.parametrize(
    ("shape", "top_k", "top_p"),
    [
        ("peaked", 1, 1.0),
        ("flat", 2499, 0.5),
        ("ties", -1, 0.9),
        ("neighbouring floats", -1, 0.3),
        ("sorted", 700, 1.0),
        ("mostly zero", 40, 0.999),
        ("wide range", 300, 1.0),
    ],
)
def test_the_kernels_keep_the_defined_set(shape, top_k, top_p, kernel_device):
    probs = SHAPES_OF_ROW[shape](Inputs(kernel_device, torch.float32).normal(1, 2500)).softmax(1)
    assert_renormalizes(probs, top_k=top_k, top_p=top_p)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 64])
@pytest.mark.parametrize("shape", SHAPES_OF_ROW)
def test_a_whole_vocabulary(shape, rows):
    probs = SHAPES_OF_ROW[shape](Inputs("cuda", torch.float32).normal(rows, 128256)).softmax(1)
    for filters in {"top_k": 50}, {"top_k": 90000}, {"top_p": 0.9}, {"top_p": 0.2}, {"top_k": 1000, "top_p": 0.7}:
        assert_renormalizes(probs, **filters)
        tokens = sample_probs(probs, **filters, seed=1)
        assert torch.equal(tokens, sample_probs(probs, **filters, seed=1))
        # The token's share of the kept mass holds the row's random number.
        kept = renormalize_probs(probs, **filters).double()
        chance, end = kept.gather(1, tokens[:, None])[:, 0], kept.cumsum(1).gather(1, tokens[:, None])[:, 0]
        index = torch.arange(rows, device="cuda")
        uniforms = philox_uniforms(torch.ones_like(index), torch.zeros_like(index), index)
        assert ((chance > 0) & (end - chance - 3e-6 <= uniforms) & (uniforms <= end + 3e-6)).all()


def test_values_of_1e_minus_9_survive_when_top_p_is_off(device):
    probs = torch.tensor([[1.0] + 20 * [1e-9]], device=device)
    assert torch.equal(renormalize_probs(probs, top_p=1.0), probs)


def test_philox_gives_its_published_answer():
    """Random123's test vector for a counter and key of zeros starts with this word."""
    zero = torch.zeros(1, dtype=torch.int64)
    assert philox_uniforms(zero, zero, zero).item() == (0x6627E8D5 >> 8) / 2**24


@WHERE_DRAWS_ARE_FAST
@pytest.mark.parametrize(
    ("filters", "wrong"),
    [
        ({"top_p": 0.8}, {"top_p": 0.78}),
        ({"top_k": 20}, {"top_k": 21}),
        ({"min_p": 0.1}, {"min_p": 0.08}),
        ({"top_k": 30, "top_p": 0.7}, {"top_k": 30, "top_p": 0.7, "joint": True}),
        ({"top_k": 30, "top_p": 0.7, "joint": True}, {"top_k": 30, "top_p": 0.7}),
    ],
    ids=str,
)
def test_frequencies_follow_the_kept_probabilities(filters, wrong, place):
    probs = Inputs(place, torch.float32, portable=True).normal(1, 128, std=1.5).softmax(1)
    tokens = sample_probs(probs.expand(DRAWS, -1), **filters, seed=7)
    assert follows(tokens, probs * kept_by_definition(probs, **filters))
    assert not follows(tokens, probs * kept_by_definition(probs, **wrong))


@WHERE_DRAWS_ARE_FAST
def test_frequencies_follow_the_logits_from_one_offset_to_the_next(place):
    logits = Inputs(place, torch.float32, portable=True).normal(1, 128)
    seeds, offset = torch.full((DRAWS,), 11, device=place), torch.arange(DRAWS, device=place)
    tokens = sample(logits.expand(DRAWS, -1), temperature=0.7, top_k=60, top_p=0.9, seed=seeds, offset=offset)
    probs = (logits / 0.7).softmax(1)
    kept = kept_by_definition(probs, top_k=60, top_p=0.9)
    assert follows(tokens, probs * kept)
    assert not follows(tokens, (logits / 0.8).softmax(1) * kept)


@pytest.mark.gpu
def test_frequencies_follow_a_row_of_many_chunks():
    probs = Inputs("cuda", torch.float32, portable=True).normal(1, 30000, std=3).softmax(1)
    tokens = sample_probs(probs, top_p=0.6, rows=torch.zeros(DRAWS, dtype=torch.int32, device="cuda"), seed=3)
    assert follows(tokens, probs * kept_by_definition(probs, top_p=0.6))


def test_greedy_rows_take_the_first_largest_allowed_logit(device):
    logits = Inputs(device, torch.float32).normal(3, 2500)
    logits[0, [2100, 77, 2400]] = 9
    logits[1, [3, 2300]] = torch.tensor([torch.inf, 8], device=device)
    logits[2] = -logits[2].abs()
    logits[2, 2222] = -0.0
    bitmask = torch.full((3, 79), -1, dtype=torch.int32, device=device)
    bitmask[1, 0] = ~(1 << 3)
    logprobs = logits.new_empty(3)
    tokens = sample(logits, temperature=0.0, bitmask=bitmask, logprobs=logprobs)
    assert tokens.tolist() == [77, 2300, 2222]
    logits[1, 3] = -torch.inf
    torch.testing.assert_close(logprobs, logits.log_softmax(1).amax(1))


def test_a_row_with_its_own_seed_does_not_depend_on_its_place(device):
    logits = Inputs(device, torch.float32).normal(4, 300)
    seeds = torch.tensor([5, 6, 7, 8], device=device)
    tokens = sample(logits, seed=seeds)
    assert torch.equal(sample(logits.flip(0), seed=seeds.flip(0)).flip(0), tokens)
    assert not torch.equal(sample(logits, seed=seeds + 4), tokens)


def test_all_mass_on_one_token(device):
    probs = torch.zeros(1, 32000, device=device)
    probs[0, 1] = 1
    assert sample_probs(probs, top_k=2**30, top_p=1.0).item() == 1


@pytest.mark.parametrize(
    "unlimited",
    [
        {"top_k": sys.maxsize, "top_p": math.inf, "min_p": -math.inf},
        {"top_k": 2**31, "top_p": sys.float_info.max},
        {"top_k": 2**32 + 1, "top_p": 2.0},
    ],
    ids=str,
)
def test_a_limit_that_is_out_of_reach_is_off(unlimited, device):
    logits = Inputs(device, torch.float32).normal(2, 100)
    tensors = {name: torch.tensor([value] * 2, device=device) for name, value in unlimited.items()}
    for limits in unlimited, tensors, unlimited | {"top_k": math.inf}:
        assert torch.equal(sample(logits, **limits, seed=1), sample(logits, seed=1))


def test_an_infinite_temperature_evens_out_the_tokens_that_are_kept(device):
    logits = torch.tensor([[60000, -torch.inf, -60000, 3, -65000]], dtype=torch.float16, device=device).expand(4, 5)
    even = torch.tensor([[1.0, 0, 1, 1, 0]], device=device).expand(4, 5)
    assert torch.equal(sample(logits, temperature=math.inf, top_k=3, seed=2), sample_probs(even, seed=2))


@pytest.mark.parametrize(("words", "vocab_size"), [(2, 64), (2, 50), (2, 95), (5, 33), (2, sys.maxsize)])
def test_padding_is_forbidden_once_the_true_vocabulary_is_stated(words, vocab_size, device):
    logits = torch.arange(150.0, device=device).repeat(2, 1)
    bitmask = torch.full((2, words), ~2, dtype=torch.int32, device=device)
    last = min(vocab_size, 150) - 1
    assert sample(logits, temperature=0.0, bitmask=bitmask, vocab_size=vocab_size).tolist() == [last] * 2
    apply_token_bitmask(logits, bitmask, torch.tensor([1], device=device), vocab_size=vocab_size)
    allowed = [token <= last and (token % 32 != 1 or token >= 32 * words) for token in range(150)]
    assert logits.isfinite().tolist() == [[True] * 150, allowed]


def test_settings_that_change_do_not_compile_again():
    logits, counter = Inputs(BEST_DEVICE, torch.float32).normal(16, 300), CompileCounterWithBackend("aot_eager")

    def work(top_k, top_p, min_p, temperature, seed):
        probs = renormalize_probs(logits.softmax(1), top_k=top_k, top_p=0.9)
        tokens = sample(logits, top_k=top_k, top_p=top_p, min_p=min_p, temperature=temperature, seed=seed)
        return tokens, sample_probs(probs, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed)

    torch.compiler.reset()
    compiled = torch.compile(work, fullgraph=True, backend=counter)
    for step in range(12):
        limits = (-1, 1.0) if step == 1 else (40 + 20 * step, 0.5 + step / 30)
        arguments = *limits, step / 100, step / 7, step
        torch.testing.assert_close(compiled(*arguments), work(*arguments))
    assert counter.frame_count == 3
    with pytest.raises(ValueError, match=r"^temperature must"):
        compiled(5, 0.5, 0.1, -1.0, 0)


def test_a_generator_breaks_a_trace_by_name():
    logits, generator = torch.zeros(64, 300), torch.Generator()

    def work():
        return sample(logits, seed=generator)

    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="seed must be None, an integer or a tensor"):
        torch.compile(work, fullgraph=True, backend="eager")()
    generator.manual_seed(4)
    tokens = torch.compile(work, backend="eager")()
    generator.manual_seed(4)
    assert torch.equal(tokens, work())


@pytest.mark.gpu
def test_a_generator_of_another_device_is_named():
    with pytest.raises(ValueError, match=r"^seed must"):
        sample(torch.zeros(2, 9, device="cuda"), seed=torch.Generator())


@pytest.mark.gpu
def test_a_generator_that_a_capture_does_not_know_is_named():
    """Unless this PyTorch registers it by itself."""
    logits, generator = torch.zeros(64, 300, device="cuda"), torch.Generator("cuda")
    sample(logits, seed=generator)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits.zero_()
        try:
            tokens = sample(logits, seed=generator)
        except RuntimeError as error:
            if str(error).startswith("seed must be registered"):
                return
            raise
    graph.replay()
    first = tokens.clone()
    graph.replay()
    assert not torch.equal(tokens, first)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [None, 3, "generator"])
def test_a_graph_replay_draws_new_numbers(seed):
    logits, step = torch.zeros(64, 300, device="cuda"), torch.zeros((), dtype=torch.int64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    if seed == "generator":
        graph.register_generator_state(seed := torch.Generator("cuda"))
    draw = partial(sample, logits, seed=seed, offset=step if seed == 3 else None)
    draw()
    with torch.cuda.graph(graph):
        tokens = draw()
        step += 1
    seen = set()
    for _ in range(3):
        graph.replay()
        seen.add(tuple(tokens.tolist()))
    assert len(seen) == 3


@pytest.mark.gpu
def test_rows_past_32_bit_offsets():
    storage = torch.empty(2**31 + 4096, dtype=torch.bfloat16, device="cuda")
    logits = storage.as_strided((2, 4096), (2**31, 1)).normal_()
    bitmask = torch.full((2, 128), 0x0F0F0F0F, dtype=torch.int32, device="cuda")
    expected = logits.masked_fill(torch.arange(4096, device="cuda") % 8 >= 4, -torch.inf)
    assert torch.equal(sample(logits, temperature=0.0, bitmask=bitmask), expected.argmax(1))
    apply_token_bitmask(logits, bitmask)
    assert torch.equal(logits, expected)


@pytest.mark.parametrize(
    "config",
    [{"chunk": 256, "scan_unroll": 1}, {"top_k_bins": 2, "probes": 2}, {"candidate_share": 0.0, "rescale_block": 512}],
)
def test_the_config_does_not_change_what_is_kept(config, kernel_device):
    probs = Inputs(kernel_device, torch.float32).normal(2, 1500).softmax(1)
    with override("renormalize_probs", **config):
        kept = renormalize_probs(probs, top_k=40) > 0
    assert torch.equal(kept, probs >= probs.topk(40).values[:, -1:])


@pytest.mark.parametrize("width", [111, 2049, 32000, 128256, 2**20])
@pytest.mark.parametrize("rows", [1, 4, 1000])
def test_scratch_is_smaller_than_the_input(rows, width):
    tiling = choose_tiling(choose_config(rows, width, H100), width, 1, has_top_k=True, has_top_p=True)
    assert scratch_layout(tiling).size * 4 < width * (2 if width >= 2048 else 4)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1.0),
        ("top_k", 2.5),
        ("top_p", math.nan),
        ("min_p", torch.zeros(3)),
        ("seed", 2**63),
        ("seed", 0.5),
        ("offset", torch.zeros(2, dtype=torch.int64)),
        ("bitmask", torch.zeros(3, 1, dtype=torch.int32)),
        ("vocab_size", 0),
        ("vocab_size", 4.0),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with use_backend("torch"), pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        sample(torch.zeros(2, 9), **{name: value})
