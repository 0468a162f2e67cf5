"""gfx942's fp8: a bias of 8, no negative zero, and 0x80 as the only NaN."""

import pytest
import torch

import infernel
from infernel.compat import paged_attention, sgl_kernel
from infernel.compat._ops.local_activation import activate_local_rows
from infernel.compat._ops.local_scatter import scatter_local_rows
from infernel.testing.inputs import Inputs
from infernel.testing.ops import gemm

FNUZ = torch.float8_e4m3fnuz


def codes_of(tensor):
    return tensor.view(torch.uint8).flatten().tolist()


def test_every_code_decodes_by_the_formats_definition(device):
    sizes = [(code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 11) for code in range(128)]
    values = infernel.convert_fp8(torch.arange(256, device=device).byte().view(FNUZ), torch.float32)
    assert values[:128].tolist() == sizes
    assert values[128].isnan()
    assert (-values[129:]).tolist() == sizes[1:]


def test_the_ends_of_the_range(device):
    x = torch.tensor([240, 448, -torch.inf, 1, -0.0, -(2**-11), -(2**-10), torch.nan], device=device)
    assert codes_of(infernel.convert_fp8(x, FNUZ)) == [0x7F, 0x7F, 0xFF, 0x40, 0, 0, 0x81, 0x80]


def test_the_quantizers_scale_the_peak_to_240(device):
    x = torch.tensor([[-480.0, 2, -1e-9, 0]], device=device)
    out, scale = torch.empty_like(x, dtype=FNUZ), x.new_zeros(1, 1)
    for work in (
        lambda: infernel.quantize(x, FNUZ, out=out, scales=scale),
        lambda: sgl_kernel.sgl_per_token_quant_fp8(x, out, scale),
        lambda: sgl_kernel.sgl_per_tensor_quant_fp8(x, out, scale, False),
        lambda: sgl_kernel.sgl_per_token_group_quant_fp8(x, out, scale, 4, 1e-10, -240.0, 240.0),
    ):
        out.view(torch.uint8).fill_(0x80)
        scale.zero_()
        work()
        assert (codes_of(out), scale.item()) == ([0xFF, 0x40, 0, 0], 2)


def test_the_experts_rows_saturate_at_240(device):
    x, ids = torch.tensor([[300.0, -1]], device=device), torch.zeros(1, 1, dtype=torch.int32, device=device)
    out = torch.empty_like(x, dtype=FNUZ)
    scatter_local_rows(x, ids, ids, None, out, 0, 1, False)
    assert codes_of(out) == [0x7F, 0xC0]
    activate_local_rows(x, ids[0], None, out[:, :1], 0, 1)
    assert codes_of(out) == [0xFF, 0xC0]


@pytest.mark.parametrize(("dtype", "code"), [(FNUZ, 0x40), (torch.uint8, 0x38)])
def test_vllms_string_follows_the_caches_dtype(dtype, code):
    out = torch.empty(1, dtype=dtype)
    paged_attention.convert_fp8(out, torch.ones(1), 1.0, "fp8")
    assert codes_of(out) == [code]


@pytest.mark.parametrize(
    ("op", "make", "name"),
    [
        (infernel.scaled_matmul, gemm.scaled_gemm, "weight"),
        (infernel.block_scaled_matmul, gemm.block_scaled_gemm, "weight"),
        (infernel.nvfp4_matmul, gemm.nvfp4_gemm, "weight_scales"),
    ],
)
def test_it_is_not_mixed_with_the_other_formats(op, make, name):
    arguments = make(Inputs("cpu", torch.float16), (4, 64, 256))
    with pytest.raises(TypeError, match=f"^{name} must have dtype .*, got torch.float8_e4m3fnuz"):
        op(**arguments | {name: arguments[name].view(FNUZ)})


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "make"),
    [(infernel.scaled_matmul, gemm.scaled_gemm), (infernel.block_scaled_matmul, gemm.block_scaled_gemm)],
)
def test_a_large_gemm_equals_that_of_the_same_values_in_e4m3fn(op, make):
    arguments = make(Inputs("cuda", torch.float16), (2048, 4096, 512))
    expected = op(**arguments).clone()
    arguments["out"].fill_(torch.nan)
    operands = {name: arguments[name].float().to(FNUZ) for name in ("x", "weight")}
    torch.testing.assert_close(op(**arguments | operands), expected, atol=1e-4, rtol=2**-9)
