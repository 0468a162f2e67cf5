import pytest
import torch
import torch.nn.functional as F

from infernel.models import linear as projections


def assert_exact(rows, outputs, has_bias, dtype):
    """Sums of these numbers are exact in fp32 in any order, and most do not fit bf16."""
    generator = torch.Generator().manual_seed(0)
    shapes = (rows, 64), (outputs, 64), (outputs,)
    x, weight, bias = (torch.randint(-20, 20, shape, generator=generator) for shape in shapes)
    out = projections.linear(weight.to(dtype), bias.to(dtype) if has_bias else None)(x.to(dtype))
    torch.testing.assert_close(out, F.linear(x, weight, bias if has_bias else None).to(dtype), atol=0, rtol=0)
    assert out.is_contiguous()


@pytest.mark.parametrize("emulated", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("rows", [0, 1, projections.WIDEN_FROM_ROWS])
def test_a_cpus_bf16_product_rounds_once(rows, has_bias, emulated, monkeypatch):
    monkeypatch.setattr(projections, "_emulates_bf16", lambda: emulated)
    monkeypatch.setattr(projections, "WIDENED_ELEMENTS", 1000)
    assert_exact(rows, 50, has_bias, torch.bfloat16)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("outputs", [50, projections.STREAMS, 3 * projections.STREAMS])
@pytest.mark.parametrize("rows", [0, 1, 3, projections.STREAMED_ROWS.stop])
def test_a_cpus_fp32_product(rows, outputs, has_bias):
    assert_exact(rows, outputs, has_bias, torch.float32)
