"""The fused GEMMs against the public calls that they stand for, on sums that are not exact."""

from functools import partial

import pytest
import torch
from batches import map_tensors

import infernel
from infernel.runtime.backend import planning_for, use_backend
from infernel.testing.inputs import Inputs
from infernel.testing.ops import fused
from infernel.testing.ops.cache import E4M3

ON_GPU = torch.cuda.is_available()
# Llama's own shapes reach every path of a real step, but would take the interpreter an hour.
GATED, NORMED = ((28672, 4096), (4096, 14336)) if ON_GPU else ((328, 200), (136, 1152))
QKV = (4096, (32, 8, 128)) if ON_GPU else (200, (3, 2, 128))
COUNTS = (1, 7, 17, 32, 33, 300) if ON_GPU else (7,)
KINDS = "float", "fp8", "int8", "fp8 blocks", "4 bits"


def inexact(arguments):
    for name in {"x", "weight", "x_scale", "weight_scale"} & arguments.keys():
        if (tensor := arguments[name]).itemsize > 1 and tensor.is_floating_point():
            tensor *= 1 + torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0)).to(tensor) / 4
    return arguments


def gemm(x, weight, x_scale=None, weight_scale=None, weight_zeros=None, group_size=None, bias=None, **_):
    if weight_zeros is not None:
        return infernel.gptq_matmul(x, weight, weight_scale, weight_zeros, bias, shuffled=True, zero_offset=0)
    return (infernel.block_scaled_matmul if group_size else infernel.scaled_matmul)(
        x, weight, x_scale, weight_scale, bias
    )


def both(make, device):
    if ON_GPU and device.type == "cpu":
        pytest.skip("too large for a CPU")
    arguments = inexact(make(Inputs(device, torch.bfloat16)))
    return arguments, map_tensors(torch.clone, arguments)


def assert_within_a_rounding(got, expected):
    """Only the order of fp32 operations may differ, and that moves few results."""
    torch.testing.assert_close(got.float(), expected.float(), atol=1e-5, rtol=2**-7 if got.itemsize > 1 else 2**-3)
    assert (got.float() != expected.float()).float().mean() < 0.01


def kinds_for(k):
    return pytest.mark.parametrize("kind", KINDS if k % 128 == 0 else KINDS[:3])


@pytest.mark.parametrize("tokens", COUNTS)
@kinds_for(GATED[1])
def test_the_activation_is_that_of_two_calls(kind, tokens, device):
    ours, theirs = both(partial(fused.gated_projection, shape=(tokens, *GATED), kind=kind, bias=True), device)
    assert_within_a_rounding(infernel.matmul_and_activation(**ours), infernel.gated_activation(gemm(**theirs)))


@pytest.mark.parametrize("tokens", COUNTS)
@pytest.mark.parametrize("groups", [0, 1])
@kinds_for(NORMED[1])
def test_the_norm_is_that_of_two_calls(kind, groups, tokens, device):
    ours, theirs = both(partial(fused.normed_projection, shape=(tokens, *NORMED), groups=groups, kind=kind), device)
    out, operands = infernel.matmul_and_rms_norm(**ours), (gemm(**theirs), theirs["norm_weight"])
    if groups:
        expected, scales = infernel.rms_norm_and_quantize(*operands, residual=theirs["residual"])
        torch.testing.assert_close(ours["out_scale"], scales, atol=0, rtol=1e-5)
    else:
        expected = infernel.rms_norm(*operands, residual=theirs["residual"])
    assert torch.equal(ours["residual"], theirs["residual"])
    assert_within_a_rounding(out, expected)


@pytest.mark.parametrize("tokens", COUNTS[1:] or COUNTS)
@pytest.mark.parametrize("options", [{}, {"interleaved": True, "fp8": E4M3}], ids=["NeoX", "GPT-J and fp8"])
@kinds_for(QKV[0])
def test_rope_is_that_of_two_calls(kind, options, tokens, device):
    k, (heads, kv_heads, size) = QKV
    ours, theirs = both(
        partial(fused.rotated_projection, tokens=tokens, k=k, heads=QKV[1], kind=kind, **options), device
    )
    query, key, value = gemm(**theirs).unflatten(1, (-1, size)).split([heads, kv_heads, kv_heads], 1)
    names = "cos_sin", "positions", "key_cache", "value_cache", "slots", "interleaved", "key_scale", "value_scale"
    infernel.rope_and_write_cache(query, key, value, **{name: theirs[name] for name in names if name in theirs})
    assert_within_a_rounding(infernel.matmul_and_rope(**ours), query)
    for name in "key_cache", "value_cache":
        assert_within_a_rounding(ours[name], theirs[name])


@pytest.mark.parametrize(
    ("function", "make"),
    [
        (infernel.matmul_and_activation, partial(fused.gated_projection, shape=(70, 128, 256))),
        (infernel.matmul_and_rms_norm, partial(fused.normed_projection, shape=(70, 64, 1024))),
        (infernel.matmul_and_rope, partial(fused.rotated_projection, tokens=70, k=256, heads=(1, 1, 64))),
    ],
)
def test_a_row_has_the_same_bits_in_any_batch(function, make, kernel_device):
    """The generic test has exact sums, whose order cannot show. An fp32 result shows it best."""
    whole = inexact(make(Inputs(kernel_device, torch.float32)))
    whole |= {name: whole[name].bfloat16() for name in ("x", "weight")}
    alone = map_tensors(lambda x: (x[66:67] if len(x) == 70 else x).clone(), whole)
    with infernel.set_mode(batch_invariant=True):
        assert torch.equal(function(**whole)[66:67], function(**alone))


@pytest.mark.parametrize("kind", ["float", "fp8"])
@pytest.mark.parametrize(("tokens", "is_fused"), [(1, True), (32, True), (4096, False)])
def test_a_decode_step_of_llama_is_fused_on_an_h100(kind, tokens, is_fused):
    pytest.importorskip("triton")
    from infernel.testing.cross_compile import TARGETS

    inputs = Inputs("meta", torch.bfloat16)
    calls = {
        infernel.matmul_and_activation: fused.gated_projection(inputs, (tokens, 28672, 4096), kind=kind),
        infernel.matmul_and_rms_norm: fused.normed_projection(inputs, (tokens, 4096, 14336), kind=kind),
        infernel.matmul_and_rope: fused.rotated_projection(
            inputs, tokens, 4096, (32, 8, 128), kind=kind, hostile=False
        ),
    }
    with use_backend(planning_for(TARGETS["sm_90"])):
        variants = [infernel.explain(function, **arguments).variant for function, arguments in calls.items()]
    assert variants == (["in_epilogue", "in_reduction", "in_epilogue"] if is_fused else ["steps"] * 3)


def test_the_residual_may_be_its_own_output(device):
    make = partial(fused.normed_projection, Inputs(device, torch.bfloat16), (3, 40, 72))
    theirs = map_tensors(torch.clone, ours := make())
    infernel.matmul_and_rms_norm(**ours, residual_out=ours["residual"])
    assert torch.equal(ours["residual"], theirs["residual"] + gemm(**theirs))


GATE = infernel.matmul_and_activation, partial(fused.gated_projection, shape=(3, 256, 128))
NORM = infernel.matmul_and_rms_norm, partial(fused.normed_projection, shape=(3, 128, 128))
ROPE = infernel.matmul_and_rope, partial(fused.rotated_projection, tokens=3, k=128, hostile=False)


@pytest.mark.parametrize(
    ("op", "form", "name", "change"),
    [
        (GATE, {}, "weight", lambda x: x[:-1]),
        (GATE, {}, "x", lambda x: x[0]),
        (GATE, {}, "activation", lambda _: "relu"),
        (GATE, {}, "group_size", lambda _: 64),
        (GATE, {"kind": "4 bits"}, "weight_zeros", lambda _: None),
        (GATE, {"kind": "4 bits"}, "weight_scale", lambda x: x[:, :8]),
        (GATE, {"kind": "fp8 blocks"}, "x_scale", lambda x: x[:1]),
        (GATE, {"kind": "fp8 blocks"}, "weight_scale", lambda _: None),
        (NORM, {}, "residual", lambda x: x[:2]),
        (NORM, {}, "norm_weight", lambda x: x[:-1]),
        (NORM, {}, "eps", lambda _: -1.0),
        (NORM, {"groups": 1}, "out_scale", lambda _: None),
        (NORM, {"groups": 1}, "out_scale", lambda x: x.repeat(1, 3)),
        (ROPE, {}, "weight", lambda x: x[:-2]),
        (ROPE, {}, "value_cache", lambda x: x[..., :32]),
        (ROPE, {}, "positions", lambda x: x[:2]),
        (ROPE, {}, "slots", lambda x: x.float()),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(op, form, name, change, device):
    function, make = op
    arguments = make(Inputs(device, torch.bfloat16), **form)
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        function(**arguments | {name: change(arguments.get(name))})
    assert arguments["out"].float().isnan().all()
