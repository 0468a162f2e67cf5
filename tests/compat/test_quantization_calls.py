"""SGLang's and ixformer's quantization calls, against their formulas in plain PyTorch."""

import pytest
import torch

from infernel.compat.ixformer import quantization as ixformer
from infernel.compat.sgl_kernel import gemm as sgl
from infernel.compat.sgl_kernel._ops import RAW
from infernel.quant import packing
from infernel.quant.absmax import E4M3
from infernel.testing.inputs import Inputs
from infernel.testing.ops import gemm
from infernel.testing.ops.quantizers import awq_weight, random_bits


@pytest.fixture
def inputs():
    return Inputs("cpu", torch.float16)


@pytest.fixture(params=["wrapper", "raw op"])
def calls(request):
    return sgl if request.param == "wrapper" else RAW.ops


def assert_rounded_from(actual, expected):
    torch.testing.assert_close(actual, expected.half(), atol=5e-5, rtol=2**-10)


@pytest.mark.parametrize("dtype", [E4M3, torch.int8])
def test_group_quantizers_flatten_into_column_major_scales(dtype, calls, inputs):
    x, codes, scales = inputs.normal(2, 3, 64), inputs.poisoned(2, 3, 64, dtype=dtype), torch.full((4, 8), -1.0)
    if dtype == E4M3:
        calls.sgl_per_token_group_quant_fp8(x, codes, scales.T[:6], 16, 1e-10, -448, 448)
    else:
        calls.sgl_per_token_group_quant_int8(x, codes, scales.T[:6], 16, 1e-10, -128, 127)
    groups = x.float().view(6, 4, 16)
    expected = groups.abs().amax(2) / (448 if dtype == E4M3 else 127)
    assert torch.equal(scales.T, torch.cat([expected, torch.full((2, 4), -1)]))
    assert torch.equal(codes.float().view_as(groups), (groups / expected[..., None]).to(dtype).float())


@pytest.mark.parametrize("shape", [(17,), (17, 1)])
def test_the_per_token_quantizer_leaves_spare_rows(shape, calls, inputs):
    x, codes, scales = inputs.normal(3, 40), inputs.poisoned(17, 40, dtype=E4M3), torch.full(shape, -1.0)
    calls.sgl_per_token_quant_fp8(x, codes, scales)
    expected = x.float().abs().amax(1) / 448
    assert scales.flatten().tolist() == expected.tolist() + [-1] * 14
    assert torch.equal(codes[:3].float(), (x * (1 / expected[:, None])).to(E4M3).float())
    assert codes[3:].float().isnan().all()
    with pytest.raises(ValueError, match="output_q must have shape"):
        calls.sgl_per_token_quant_fp8(x, codes[:2], scales)


@pytest.mark.parametrize(("is_static", "before", "after"), [(True, 0.5, 0.5), (False, 0.5, 2), (False, 4.0, 4)])
def test_the_per_tensor_scale_only_rises(is_static, before, after, calls):
    x, codes, scale = torch.tensor([[896.0, -8]]), torch.zeros(17, 2, dtype=E4M3), torch.tensor(before)
    calls.sgl_per_tensor_quant_fp8(x, codes, scale, is_static=is_static)
    assert scale == after
    assert codes.float().tolist() == [[min(896 / after, 448), -8 / after]] + [[0, 0]] * 16


def test_nvfp4_from_quantizer_to_gemm(inputs):
    # With a 6 in each block, a power of two times an E2M1 value survives quantization exactly.
    values = torch.tensor([0, 0.5, -1, 1.5, 2, -3, 4, -6])[random_bits(inputs, 150, 3, 16) & 7]
    values[..., 5] = 6
    x = (values * 2.0 ** (random_bits(inputs, 150, 3, 1) & 3) / 16).flatten(1).half()
    gain, alpha = torch.tensor(4.0), torch.tensor(1 / 16)
    (a, a_scales), (b, b_scales) = sgl.scaled_fp4_quant(x[:6].view(2, 3, 48), gain), sgl.scaled_fp4_quant(x, gain)
    expected = x[:6].float() @ x.float().T
    assert torch.equal(sgl.cutlass_scaled_fp4_mm(a, b, a_scales, b_scales, alpha, torch.float32), expected)
    codes, words, out = torch.empty_like(b), torch.empty(256, 1, dtype=torch.int32), torch.empty(6, 150)
    RAW.ops.scaled_fp4_quant(codes, x, words, gain)
    RAW.ops.cutlass_scaled_fp4_mm(out, a, codes, a_scales, words.view(E4M3), alpha)
    assert torch.equal(out, expected)


def test_awq_dequantize(calls, inputs):
    weight, scales, zeros = awq_weight(inputs, 64, 24, 32).values()
    centred = packing.unpack_awq(weight).half() - packing.unpack_awq(zeros).repeat_interleave(32, 0)
    assert torch.equal(calls.awq_dequantize(weight, scales, zeros), centred * scales.repeat_interleave(32, 0))


@pytest.mark.parametrize(("name", "dtype"), [("int8_scaled_mm", torch.int8), ("fp8_scaled_mm", E4M3)])
def test_scaled_gemms_flatten_their_scales(name, dtype, calls, inputs):
    x, weight, x_scale, weight_scale, bias, _ = gemm.scaled_gemm(inputs, (24, 24, 40), dtype, bias=True).values()
    actual = getattr(calls, name)(x, weight.T, x_scale, weight_scale[:, None], torch.float16, bias)
    assert_rounded_from(actual, x.double() @ weight.double().T * x_scale[:, None] * weight_scale + bias)


def test_the_blockwise_gemm(calls, inputs):
    x, weight, x_scales, weight_scales, _ = gemm.block_scaled_gemm(inputs, (3, 256, 256)).values()
    blocks = x.double().view(3, 2, 128), weight.double().view(2, 128, 2, 128)
    expected = torch.einsum("mck,bnck,mc,bc->mbn", *blocks, x_scales.double(), weight_scales.double()).flatten(1)
    assert_rounded_from(calls.fp8_blockwise_scaled_mm(x, weight.T, x_scales, weight_scales.T, torch.float16), expected)


def test_bmm_fp8(inputs):
    a, b = inputs.normal(3, 5, 16, dtype=E4M3), inputs.normal(3, 7, 16, dtype=torch.float8_e5m2).mT
    scales, out = (torch.tensor(0.5), torch.tensor([-3.0])), inputs.poisoned(3, 5, 7)
    assert_rounded_from(sgl.bmm_fp8(a, b, *scales, torch.float16), a.double() @ b.double() * -1.5)
    RAW.ops.bmm_fp8(a, b, out, *scales, torch.empty(0), 0, 0)
    assert_rounded_from(out, a.double() @ b.double() * -1.5)
    assert sgl.bmm_fp8(a, b, *scales, torch.bfloat16, out) is out


def test_qserve_per_channel(inputs):
    x, weight, x_scale, weight_scale, x_sum, offset, out = gemm.qserve_gemm(inputs, (3, 64, 96)).values()
    total = x.double() @ packing.unpack_qserve(weight).double().T
    expected = total * weight_scale * x_scale[:, None] - offset.double() * x_sum[:, None]
    assert_rounded_from(sgl.qserve_w4a8_per_chn_gemm(x, weight, weight_scale, x_scale, offset, x_sum), expected)
    RAW.ops.qserve_w4a8_per_chn_gemm(x, weight, weight_scale, x_scale[:, None], offset, x_sum[:, None], out[None])
    assert_rounded_from(out, expected)


def test_qserve_per_group(inputs):
    x, weight, x_scale, weight_scale, scales, zeros, out = gemm.qserve_gemm(inputs, (3, 64, 256), 128).values()
    step, start = (packing.unpack_qserve_groups(values).T.repeat_interleave(128, 1).int() for values in (scales, zeros))
    wrapped = (packing.unpack_qserve(weight) * step + start + 128) % 256 - 128
    expected = x.double() @ wrapped.double().T * weight_scale * x_scale[:, None]
    assert_rounded_from(sgl.qserve_w4a8_per_group_gemm(x, weight, zeros, scales, weight_scale, x_scale), expected)
    RAW.ops.qserve_w4a8_per_group_gemm(x, weight, zeros, scales, weight_scale, x_scale, out)
    assert_rounded_from(out, expected)


def test_raw_ops_with_results_have_true_fakes(inputs):
    x, weight, x_scale, weight_scale, _ = gemm.scaled_gemm(inputs, (3, 24, 40), torch.int8).values()
    tests = "test_schema", "test_faketensor"
    arguments = x, weight.T, x_scale, weight_scale, torch.float16, None
    torch.library.opcheck(RAW.ops.int8_scaled_mm.default, arguments, test_utils=tests)
    torch.library.opcheck(RAW.ops.awq_dequantize.default, (*awq_weight(inputs, 8, 24, 4).values(),), test_utils=tests)


@pytest.mark.parametrize("bits", packing.GPTQ_BITS)
@pytest.mark.parametrize("act_order", [False, True])
def test_gptq_gives_one_product_before_and_after_the_shuffle(bits, act_order, inputs):
    x, weight, scales, zeros, *_ = gemm.gptq_gemm(inputs, (3, 32, 96), bits, 32).values()
    g_idx = (inputs.permutation(96, torch.int32) if act_order else torch.arange(96, dtype=torch.int32)) // 32
    centred = packing.unpack_gptq(weight, bits).half() - packing.unpack_gptq(zeros.T, bits).T[g_idx] - 1
    expected = x.double() @ (centred * scales[g_idx]).double()
    assert_rounded_from(ixformer.gptq_gemm(x, weight, zeros, scales, g_idx, False, bits), expected)
    order = g_idx.argsort().int() if act_order else torch.empty(96 * (bits % 4), device="meta" if bits % 4 else "cpu")
    ixformer.vllm_gptq_shuffle(weight, order, bits)
    assert_rounded_from(ixformer.gptq_gemm(x, weight, zeros, scales, order, True, bits), expected)
