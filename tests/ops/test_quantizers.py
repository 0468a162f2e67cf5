import pytest
import torch

from infernel import convert_fp8, gated_activation, rms_norm, use_backend
from infernel.compat._ops.extended import quantize
from infernel.quant.absmax import E4M3
from infernel.quant.awq import dequantize_awq
from infernel.quant.fused import gated_activation_and_quantize, rms_norm_and_quantize
from infernel.quant.nvfp4 import quantize_nvfp4
from infernel.quant.packing import pack_gptq, shuffle_gptq, unpack_nvfp4, unswizzle_scales
from infernel.quant.per_tensor import quantize_per_tensor
from infernel.testing.benchmarks.quantizers import sglang_quantizer, vllm_quantizer
from infernel.testing.inputs import Inputs
from infernel.testing.ops import quantizers


def hex_bytes(tensor):
    return bytes(tensor.view(torch.uint8).flatten().tolist()).hex(" ").upper()


def test_an_fp8_group(device):
    codes, scales = quantize(torch.tensor([[7, -1, 0.3, 0]], device=device), group_size=4)
    assert (hex_bytes(codes), scales.item()) == ("7E E8 5A 00", 1 / 64)


@pytest.mark.parametrize(("truncate", "expected"), [(True, [127, -63, 0, 1, 2]), (False, [127, -64, 1, 2, 2])])
def test_an_int8_group(truncate, expected, device):
    codes, scales = quantize(
        torch.tensor([127, -63.75, 0.75, 1.5, 2.5], device=device), torch.int8, 5, truncate=truncate
    )
    assert (codes.tolist(), scales.item()) == (expected, 1)


def test_exponent_bytes(device):
    x = torch.tensor([[448, 1, 3.5, 0, 448]], device=device)
    scales = torch.full((1, 2), -1, dtype=torch.int32, device=device)
    quantize(x, group_size=1, min_peak=1e-10, power_of_two=True, scales=scales)
    assert scales.tolist() == [[0x5E78777F, 0x7F]]


@pytest.mark.parametrize("group_size", [None, 4])
def test_zeros_and_the_ends_of_the_range_stay_finite(group_size, device):
    x = torch.tensor([0, 1e-37, 1e-30, 3e38], device=device)[:, None] * torch.tensor([1, 0, -0.5, 0], device=device)
    codes, scales = quantize(x, group_size=group_size)
    assert codes.float().isfinite().all()
    assert scales[0] == 0
    assert codes.float()[[0, 2, 3]].tolist() == [[0] * 4, [448, 0, -224, 0], [448, 0, -224, 0]]


def test_a_static_scale_saturates(device):
    codes, _ = quantize_per_tensor(torch.tensor([1000.0, -1000], device=device), torch.ones((), device=device))
    assert codes.float().tolist() == [448, -448]


def test_a_dynamic_scale_fits_the_peak(device):
    codes, scale = quantize_per_tensor(torch.tensor([1.0, -7], device=device))
    assert (codes.float().tolist(), scale.item()) == ([64, -448], 1 / 64)


def test_an_nvfp4_block_and_every_tie(device):
    block = [3, -1.25, 0.375, 0.125, -0.1, 2.5, 0.875, -3] + [0] * 8
    ties = [value / 2 for value in (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6)] + [0] * 8
    codes, scales = quantize_nvfp4(torch.tensor([block + ties + [1e4] * 16], device=device), 2.0)
    assert hex_bytes(codes[:, :8]) == "C7 02 68 F4 00 00 00 00"
    assert unpack_nvfp4(codes)[0, 16:].tolist() == [0, 2, 2, 4, 4, 6, 6, 7] + [0] * 8 + [7] * 16
    assert hex_bytes(scales) == "38 38 7E" + " 00" * 509


def test_an_awq_row(device):
    weight, zeros = torch.tensor([0x75316420, 0x33333333], dtype=torch.int32, device=device).view(2, 1, 1)
    row = dequantize_awq(weight, torch.full((1, 8), 0.5, device=device), zeros)
    assert row.tolist() == [[-1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2]]


@pytest.mark.parametrize("fusion", ["norm", "activation"])
def test_a_fusion_to_int8_is_within_half_a_step_of_the_plain_op(fusion, device):
    inputs = Inputs(device, torch.float32)
    x, weight = inputs.normal(5, 600), inputs.normal(600)
    if fusion == "norm":
        expected, (codes, scales) = rms_norm(x, weight), rms_norm_and_quantize(x, weight, dtype=torch.int8)
    else:
        expected, (codes, scales) = gated_activation(x), gated_activation_and_quantize(x, dtype=torch.int8)
    torch.testing.assert_close(scales, expected.abs().amax(1, keepdim=True) / 127)
    assert (codes - expected / scales).abs().max() < 0.501


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: quantize(x, group_size=5), "group_size must divide the width 24"),
        (lambda x: quantize(x, group_size=0), "group_size must divide"),
        (lambda x: quantize(x, torch.float8_e5m2), "dtype must be"),
        (lambda x: quantize(x, limits=(-500, 500)), "limits must"),
        (lambda x: quantize(x, truncate=True), "truncate must"),
        (lambda x: quantize(x, scales=x[:, :1].int()), "scales must have dtype torch.float32"),
        (lambda x: quantize_nvfp4(x, 1.0), "x must have a multiple of 16 columns"),
        (lambda x: dequantize_awq(x[:, :3].int(), x[:3], x[:3, :3].int()), "groups that divides K = 4"),
    ],
)
def test_bad_options_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.ones(4, 24))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_millions_of_quotients_in_more_than_65535_rows_round_correctly(dtype):
    x = quantizers.uneven_rows(Inputs("cuda", dtype), 70000, 256)
    x *= torch.logspace(-25, 25, len(x), device="cuda")[:, None]
    codes, scales = quantize(x, group_size=128)
    with use_backend("torch"):
        expected_codes, expected_scales = quantize(x, group_size=128)
    assert torch.equal(scales, expected_scales)
    assert torch.equal(codes.view(torch.uint8), expected_codes.view(torch.uint8))


def assert_nearly_the_same(ours, theirs):
    """The peers are built with approximate division."""
    assert (ours[1].view(torch.int32) - theirs[1].view(torch.int32)).abs().max() <= 2
    steps = (ours[0].view(torch.int8).int() - theirs[0].view(torch.int8).int()).abs()
    assert steps.max() <= 1
    assert steps.float().mean() < 0.005


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("library", "dtype", "options"),
    [
        *((library, E4M3, options) for library in ("sgl_kernel", "vllm") for options in ({}, {"group_size": 128})),
        ("sgl_kernel", torch.int8, {"group_size": 128, "truncate": True}),
        ("vllm", torch.int8, {}),
    ],
)
def test_codes_and_scales_agree_with_the_peers(library, dtype, options):
    x = Inputs("cuda", torch.bfloat16).normal(512, 4096)
    ours = quantize(x, dtype, **options)
    theirs = [torch.zeros_like(tensor) for tensor in ours]
    adapter = vllm_quantizer if library == "vllm" else sglang_quantizer
    try:
        adapter(x, *theirs, **options)()
    except ImportError:
        pytest.skip(f"needs {library}")
    assert_nearly_the_same(ours, theirs)


def test_nvfp4_zeros_with_the_usual_global_scale_stay_zeros(device):
    x = torch.zeros(2, 32, device=device)
    codes, scales = quantize_nvfp4(x, 448 * 6 / x.abs().max())
    assert not codes.any()
    assert not scales.view(torch.uint8).any()


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda x: quantize_nvfp4(x, 0.0), "global_scale must be positive"),
        (lambda x: convert_fp8(x, E4M3, 0.0), "scale must not be 0"),
        (lambda x: quantize(x, group_size=4.0), "group_size must be int"),
        (lambda x: pack_gptq(x.int().T, 4.0), "bits must be int"),
        (lambda x: shuffle_gptq(x.int(), 4, torch.arange(16) // 4), "permutation must hold each row once"),
        (lambda x: unswizzle_scales(x.to(E4M3), -1, 4), "rows must be 0 or more"),
    ],
)
def test_a_bad_option_is_named(work, message):
    with pytest.raises((TypeError, ValueError), match=message):
        work(torch.zeros(2, 32))
