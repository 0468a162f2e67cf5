"""The ops of a gated-delta layer against Transformers' own PyTorch code, and what their pools promise."""

import inspect
from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from catalogue_cases import H100, assert_identical, assert_op_matches, launches_of
from operands import head_major
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import infernel
from infernel import causal_conv1d, gated_delta_rule
from infernel.runtime.backend import override
from infernel.runtime.target import target_for
from infernel.testing.inputs import Inputs
from infernel.testing.ops.recurrent import conv_batch, delta_batch

# Unwrapped, so that an installed `fla` or `causal_conv1d` cannot stand in.
CHUNKED, RECURRENT, CONV = map(
    inspect.unwrap,
    (qwen.torch_chunk_gated_delta_rule, qwen.torch_recurrent_gated_delta_rule, qwen.causal_conv1d_update),
)
# Of the largest value in a token's output, or in a head's state.
ERRORS = {torch.float32: 2e-5, torch.float16: 2**-8, torch.bfloat16: 2**-6}
BY_TOKEN = "query", "key", "value", "a", "b", "x", "out"

both_ops = pytest.mark.parametrize(
    ("op", "make"),
    [(gated_delta_rule, partial(delta_batch, heads=(1, 1))), (causal_conv1d, conv_batch)],
    ids=["delta", "conv"],
)


def assert_near(actual, expected, error):
    actual, expected = (x.flatten(1).double() for x in (actual, expected))
    assert ((actual - expected).abs().amax(1) / expected.abs().amax(1)).max() <= error


def rows(arguments, start, stop):
    return arguments | {name: arguments[name][start:stop] for name in BY_TOKEN if name in arguments}


def oracle(arguments, state, rule=CHUNKED):
    """The outputs and last state of one sequence. Transformers' states are the transposes of ours."""
    query, key, value, a, b = (arguments[name].float()[None] for name in BY_TOKEN[:5])
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], 2) for x in (query, key))
    log_decay = -arguments["a_log"].exp() * F.softplus(a + arguments["dt_bias"])
    options = {"initial_state": state.mT[None].float(), "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    out, state = rule(query, key, value, log_decay, b.sigmoid(), **options)
    return out[0], state[0].mT


def assert_delta_rule_matches(arguments, rule=CHUNKED):
    before, error = arguments["states"].clone(), ERRORS[arguments["out"].dtype]
    gated_delta_rule(**arguments)
    for slot, span in zip(arguments["slots"], pairwise(arguments["query_starts"].tolist()), strict=True):
        out, state = oracle(sequence := rows(arguments, *span), before[slot], rule)
        assert_near(sequence["out"], out, error)
        assert_near(arguments["states"][slot], state, error if len(out) > 1 else ERRORS[torch.float32])


@pytest.mark.parametrize("dtype", ERRORS, ids=str)
def test_the_delta_rule_is_transformers(dtype, device):
    assert_delta_rule_matches(
        delta_batch(Inputs(device, dtype), [1, 66 if dtype == torch.bfloat16 else 18, 2], (2, 4), (32, 24))
    )


@pytest.mark.parametrize("config", [{"lead": 0, "rows": 128, "num_warps": 8}, {"lead": 74}], ids=["many", "few"])
def test_qwens_heads_in_each_plan(config, kernel_device):
    arguments = delta_batch(Inputs(kernel_device, torch.bfloat16), [200], heads=(1, 1), sizes=(128, 128))
    with override("gated_delta_rule", "chunked", **config):
        assert_delta_rule_matches(arguments)


def with_a_repeated_key(arguments):
    """The worst case for a chunk's inverse: the terms of its Neumann series reach 1e17."""
    arguments["key"][:] = arguments["query"][:] = arguments["key"][0] + arguments["key"] / 16
    arguments["b"] += 5
    arguments["a_log"].fill_(-20)
    return arguments


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_repeated_key_with_no_decay(dtype, device):
    assert_delta_rule_matches(with_a_repeated_key(delta_batch(Inputs(device, dtype), [70], heads=(1, 1))), RECURRENT)


def with_strong_decay(arguments):
    """Heads that forget all within a few tokens, at once, at one token in nine, and hardly ever."""
    arguments["a_log"].copy_(torch.tensor([2.5, 10, 0, 3]))
    arguments["a"][:, 2] = -6
    arguments["a"][::9, 2] = 3e4
    arguments["a"][:, 3] -= 15
    arguments["query"] += arguments["key"]
    return arguments


def assert_strong_decay_stays_accurate(length, size, device):
    """Each head is judged alone, over 64 tokens at a time: a single token's output may all but cancel."""
    arguments = with_strong_decay(delta_batch(Inputs(device, torch.bfloat16), [length], (1, 4), (size, size)))
    state = arguments["states"][int(arguments["slots"])]
    out, last_state = oracle(arguments, state.clone(), RECURRENT)
    runs = (x.transpose(0, 1).reshape(-1, 64 * size) for x in (gated_delta_rule(**arguments), out))
    assert_near(*runs, ERRORS[torch.bfloat16])
    assert_near(state, last_state, ERRORS[torch.bfloat16])


@pytest.mark.parametrize(
    ("length", "size"),
    [(192, 16), pytest.param(32768, 16, marks=pytest.mark.slow), pytest.param(32768, 128, marks=pytest.mark.gpu)],
)
def test_strong_decay_stays_accurate(length, size, device):
    assert_strong_decay_stays_accurate(length, size, device)


HOPPER_PLANS = {"whole states": (3, 1024), "half states": (2, 1024), "solved apart": (1, 4096)}
"""The sequences, and their length, for which an H100 takes each at Qwen3.5's heads."""


def qwens_batch(inputs, lengths, heads=(2, 4), **options):
    return delta_batch(inputs, lengths, heads, (128, 128), **options)


def h100_launches(sequences, length):
    arguments = qwens_batch(Inputs("meta", torch.bfloat16), [length] * sequences, (16, 32))
    return launches_of(partial(gated_delta_rule, **arguments), H100)


@pytest.mark.parametrize("arch", ["sm_100", "sm_103", "sm_110"])
def test_a_gpu_with_tensor_memory_gets_tiles_that_fit_it(arch):
    """With chunks of 64 and strips of 128 rows, the scan takes 544 of its 512 columns."""
    arguments = qwens_batch(Inputs("meta", torch.bfloat16), [256] * 16, (16, 32))
    scan = launches_of(partial(gated_delta_rule, **arguments), target_for(arch, 148, 227 * 1024))[1]
    assert (scan.arguments["CHUNK"], scan.arguments["ROWS"]) == (32, 64)


@pytest.fixture(params=HOPPER_PLANS)
def hopper_plan(request, hopper):
    """Forces it on any batch."""
    config = h100_launches(*HOPPER_PLANS[request.param])[-2].arguments["CONFIG"]
    with override("gated_delta_rule", "hopper", **vars(config)):
        yield


def test_few_sequences_spread_over_an_h100():
    pytest.importorskip("triton")
    grids = [
        [launch.grid for launch in h100_launches(*batch) if "sm90" in launch.kernel.fn.__name__]
        for batch in HOPPER_PLANS.values()
    ]
    assert grids == [[(96, 1)], [(64, 2)], [(32, 2), (32, 2)]]


def head_major_batch(inputs):
    arguments = qwens_batch(inputs, [200, 67], (2, 6))
    heads = {name: head_major(arguments[name]) for name in (*BY_TOKEN[:5], "out")}
    return arguments | heads | {"states": arguments["states"].mT.contiguous().mT, "a": heads["a"].float()}


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper_plan")
class TestHopper:
    @pytest.mark.parametrize(
        "make",
        [
            partial(qwens_batch, lengths=[70, 90, 131, 1, 0, 64, 700, 2, 1, 5], hostile=True),
            partial(qwens_batch, lengths=[4, 2, 300, 2, 65, 1, 1], accepted=[2, 1, 0, 4, 0, 0, 1], hostile=True),
            head_major_batch,
        ],
        ids=["mixed", "drafts and prompts", "head-major"],
    )
    def test_a_batch_matches_the_float64_reference(self, make):
        assert_op_matches("gated_delta_rule", make, torch.bfloat16, torch.device("cuda", 0))

    def test_a_repeated_key_with_no_decay_and_a_bf16_state(self):
        arguments = qwens_batch(Inputs("cuda", torch.bfloat16), [70], (1, 1), state_dtype=None)
        assert_delta_rule_matches(with_a_repeated_key(arguments), RECURRENT)

    def test_strong_decay_stays_accurate(self):
        assert_strong_decay_stays_accurate(8192, 128, "cuda")

    def test_nan_stays_in_its_own_sequence(self):
        clean, spoilt = (qwens_batch(Inputs("cuda", torch.bfloat16), [70, 100]) for _ in range(2))
        for name in BY_TOKEN[:5]:
            spoilt[name][70:] = torch.nan
        assert torch.equal(gated_delta_rule(**spoilt)[:70], gated_delta_rule(**clean)[:70])
        assert torch.equal(*(arguments["states"][clean["slots"][0]] for arguments in (spoilt, clean)))

    def test_calls_in_a_row_each_see_the_last_ones_states(self):
        """In a graph, where each kernel starts before the last has ended."""
        queued, apart = (qwens_batch(Inputs("cuda", torch.bfloat16), [1, 1500, 1], (16, 32)) for _ in range(2))
        for arguments in queued, apart:
            gated_delta_rule(**arguments)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(6):
                gated_delta_rule(**queued | {"value": queued["out"], "out": queued["value"]})
                gated_delta_rule(**queued)
        graph.replay()
        for arguments in [apart | {"value": apart["out"], "out": apart["value"]}, apart] * 6:
            gated_delta_rule(**arguments)
            torch.cuda.synchronize()
        assert_identical(queued, {name: apart[name] for name in ("out", "states")})


def in_pieces(op, arguments, cuts):
    for start, stop in pairwise(cuts):
        starts = None if stop == start + 1 else arguments["query_starts"].clamp(max=stop - start)
        op(**rows(arguments, start, stop) | {"query_starts": starts})


@both_ops
def test_a_prompt_in_pieces_gives_the_result_of_the_whole(op, make, device):
    whole, cut = (make(Inputs(device, torch.float32), [25]) for _ in range(2))
    op(**whole)
    in_pieces(op, cut, [0, 2, 3, 20, 21, 25])
    for name in "out", "states":
        assert_near(cut[name], whole[name], ERRORS[torch.float32])


@both_ops
def test_a_prompt_in_pieces_gives_the_bits_of_the_whole_in_batch_invariant_mode(op, make, kernel_device):
    whole, cut = (make(Inputs(kernel_device, torch.bfloat16), [9]) for _ in range(2))
    with infernel.set_mode(batch_invariant=True):
        op(**whole)
        in_pieces(op, cut, [0, 2, 3, 9])
    assert_identical(cut, {name: whole[name] for name in ("out", "states")})


@pytest.mark.parametrize("width", [2, 4])
def test_the_convolution_is_transformers(width, device):
    inputs = Inputs(device, torch.float32)
    arguments = conv_batch(inputs, [1, 33, 2], width=width, bias=inputs.normal(72))
    states = arguments["states"].clone()
    causal_conv1d(**arguments)
    for slot, (start, stop) in zip(arguments["slots"], pairwise(arguments["query_starts"].tolist()), strict=True):
        x = arguments["x"][start:stop].T[None]
        expected = CONV(x, states[slot : slot + 1], arguments["weight"], arguments["bias"], "silu")
        assert_near(arguments["out"][start:stop], expected[0].T, 1e-3 if x.is_cuda else 1e-6)  # cuDNN may use TF32.
    assert torch.equal(arguments["states"], states)


@both_ops
def test_a_draft_resumes_from_its_last_accepted_token(op, make, device):
    """Drafts of 4, 3, 4 and 1 tokens, of which 2, 3, 1 and 1 are accepted, against those tokens alone."""
    drafts, plain = (make(Inputs(device, torch.float32), [12], accepted=[1]) for _ in range(2))
    for (start, stop), accepted in zip(pairwise([0, 4, 7, 11, 12]), [1, 2, 3, 1], strict=True):
        step = {
            "query_starts": drafts["query_starts"].clamp(max=stop - start),
            "accepted": drafts["accepted"] * accepted,
        }
        op(**rows(drafts, start, stop) | step)
    kept = [0, 1, 4, 5, 6, 7, 11]
    plain |= {name: plain[name][kept] for name in BY_TOKEN if name in plain}
    step = {"query_starts": plain["query_starts"].clamp(max=7), "slots": plain["slots"].flatten()[:1], "accepted": None}
    assert_near(drafts["out"][kept], op(**plain | step), ERRORS[torch.float32])


@both_ops
def test_padding_touches_no_state_and_a_first_chunk_reads_none(op, make, device):
    arguments, zeroed = (make(Inputs(device, torch.float32), [3, 2, 5, 0, 1], hostile=True) for _ in range(2))
    before = arguments["states"].clone()
    zeroed["states"].nan_to_num_(0)
    out = op(**arguments)
    assert torch.equal(out[:11], op(**zeroed | {"has_state": None})[:11])
    assert out.flatten(1).eq(0).all(1).nonzero().flatten().tolist() == [3, 4, 10]
    assert out[11:].isnan().all()
    changed = (arguments["states"] != before).flatten(1).any(1).nonzero().flatten()
    assert changed.tolist() == sorted(arguments["slots"][[0, 2]].tolist())


def test_the_gated_norm_is_transformers(device):
    inputs, norm = Inputs(device, torch.float32), qwen.Qwen3_5RMSNormGated(128, 0.01).to(device)
    x, gate, norm.weight.data = inputs.normal(9, 4, 128, std=0.2), inputs.normal(9, 4, 128, std=4), inputs.normal(128)
    assert_near(infernel.rms_norm(x, norm.weight.data, 0.01, gate=gate), norm(x, gate), 1e-6)


@pytest.mark.parametrize(
    ("op", "make", "name", "spoil"),
    [
        (gated_delta_rule, delta_batch, "value", lambda x: x[:, :3]),
        (gated_delta_rule, delta_batch, "states", lambda x: x.mT),
        (gated_delta_rule, delta_batch, "slots", lambda x: x[:, 0]),
        (gated_delta_rule, delta_batch, "dt_bias", lambda x: x[1:]),
        (causal_conv1d, conv_batch, "states", lambda x: x[..., :2]),
        (causal_conv1d, conv_batch, "weight", lambda x: x[:, :1]),
        (causal_conv1d, conv_batch, "query_starts", lambda x: x[1:]),
        (causal_conv1d, conv_batch, "slots", lambda x: x + 4),
        (gated_delta_rule, delta_batch, "accepted", lambda x: x + 3),
        (gated_delta_rule, delta_batch, "query_starts", lambda x: x.where(x != 4, 2)),
    ],
)
def test_a_bad_shape_slot_or_draft_is_named(op, make, name, spoil):
    arguments = make(Inputs("cpu", torch.float32), [4, 3], accepted=[2, 1])
    with infernel.set_mode(check=True), pytest.raises(ValueError, match=rf"\b{name}\S* must"):
        op(**arguments | {name: spoil(arguments[name])})
