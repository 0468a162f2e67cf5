from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from catalogue_cases import H100, calls_of

from infernel import use_backend
from infernel.models.linear import SKYLAKE, cpu_bf16_linear, linear
from infernel.runtime.backend import planning_for
from infernel.runtime.target import target_for


def assert_exact(make, rows, outputs, has_bias, dtype):
    """Sums of these numbers are exact in fp32 in any order, and most do not fit bf16."""
    generator = torch.Generator().manual_seed(0)
    shapes = (rows, 64), (outputs, 64), (outputs,)
    x, weight, bias = (torch.randint(-20, 20, shape, generator=generator) for shape in shapes)
    out = make(weight.to(dtype), bias.to(dtype) if has_bias else None)(x.to(dtype))
    torch.testing.assert_close(out, F.linear(x, weight, bias if has_bias else None).to(dtype), atol=0, rtol=0)
    assert out.is_contiguous()


@pytest.mark.parametrize("emulated", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("rows", [0, 1, SKYLAKE.widen_from_m])
def test_a_cpus_bf16_gemm_rounds_once(rows, has_bias, emulated):
    make = partial(cpu_bf16_linear, tuning=replace(SKYLAKE, widened_elements=1000), is_emulated=emulated)
    assert_exact(make, rows, 50, has_bias, torch.bfloat16)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("outputs", [50, SKYLAKE.streams, 3 * SKYLAKE.streams])
@pytest.mark.parametrize("rows", [0, 1, 3, SKYLAKE.max_streamed_m + 1])
def test_a_cpus_fp32_gemm(rows, outputs, has_bias):
    assert_exact(linear, rows, outputs, has_bias, torch.float32)


@pytest.mark.parametrize(("arch", "rows", "is_ours"), [("sm_90", 32, True), ("sm_90", 33, False), ("sm_100", 1, False)])
def test_our_gemm_is_taken_only_where_it_beats_cublas(arch, rows, is_ours):
    pytest.importorskip("triton")
    x, weight = (torch.empty(size, 64, dtype=torch.bfloat16, device="meta") for size in (rows, 48))
    with use_backend(planning_for(target_for(arch, 132, H100.shared_memory))):
        project = linear(weight)
    assert [call.op for call in calls_of(partial(project, x))] == ["scaled_matmul"] * is_ours
