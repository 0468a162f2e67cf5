"""The Gluon kernels. The interpreter cannot run them, so without a Hopper GPU only their choice is tested."""

from functools import partial

import pytest
import torch
from catalogue_cases import H100, launches_of

from infernel.runtime.gpu import describe_gpu
from infernel.testing.catalogue import find_entry
from infernel.testing.compare import check_sample
from infernel.testing.entry import Sample
from infernel.testing.inputs import Inputs
from infernel.testing.ops import gemm
from infernel.testing.ops.attention import paged_batch
from infernel.testing.ops.mla import mla_batch
from infernel.testing.ops.moe_products import grouped_product

pytest.importorskip("triton")

BF16, FP16 = torch.bfloat16, torch.float16
KERNELS = {"paged_attention": "prefill_kernel", "mla_attention": "wide_mla_kernel"}
RAGGED = [3000, 9000, 77, 0, 5, 700], [900, 1, 77, 3, 0, 333]


def prefill(lengths, queries, heads=(32, 8), size=128):
    return partial(paged_batch, lengths=lengths, queries=queries, heads=heads, size=size)


def grouped(kind):
    return partial(grouped_product, kind=kind, counts=(0, 700, 1, 0, 128, 129, 300, 0), features=4096, depth=384)


def offsets_out_of_range(inputs):
    arguments = grouped("float")(inputs)
    arguments["offsets"][0], arguments["offsets"][-2:] = -9, 2**30
    return arguments


CASES = {
    "ragged prefill": ("paged_attention", BF16, prefill(*RAGGED)),
    "ragged prefill, head size 64": ("paged_attention", FP16, prefill(*RAGGED, heads=(28, 4), size=64)),
    "ragged prefill, head size 256": ("paged_attention", BF16, prefill(*RAGGED, heads=(16, 8), size=256)),
    "a split chunk": ("paged_attention", BF16, prefill([9000], [40])),
    "a split chunk, head size 256": ("paged_attention", FP16, prefill([9000], [90], heads=(2, 1), size=256)),
    "300 short prompts": ("paged_attention", BF16, prefill([50] * 300, [40] * 300)),
    "many sequences": ("mla_attention", BF16, partial(mla_batch, lengths=[500, 0, 33] * 50, heads=128)),
    "a split sequence": ("mla_attention", FP16, partial(mla_batch, lengths=[9000, 1, 64], heads=32)),
    "queries": ("mla_attention", BF16, partial(mla_batch, lengths=[400, 2, 150], queries=[4, 4, 90], page_size=5)),
    "fp8": ("scaled_matmul", BF16, partial(gemm.scaled_product, shape=(1101, 4096, 640), bias=True)),
    "int8": ("scaled_matmul", FP16, partial(gemm.scaled_product, shape=(1101, 4096, 640), dtype=torch.int8)),
    "one step": ("scaled_matmul", BF16, partial(gemm.scaled_product, shape=(65, 18944, 128), dtype=torch.int8)),
    "blocks": ("block_scaled_matmul", BF16, partial(gemm.block_scaled_product, shape=(1101, 4096, 640), bias=True)),
    "expanded GPTQ": ("gptq_matmul", FP16, partial(gemm.gptq_product, shape=(1101, 4096, 640))),
    "expanded QServe": ("qserve_matmul", FP16, partial(gemm.qserve_product, shape=(1101, 4096, 640))),
    "experts": ("grouped_matmul", BF16, grouped("float")),
    "experts, fp8 blocks": ("grouped_matmul", FP16, grouped("fp8 blocks")),
    "experts, offsets out of range": ("grouped_matmul", BF16, offsets_out_of_range),
}
every_case = pytest.mark.parametrize(("op", "dtype", "make"), CASES.values(), ids=CASES)


@every_case
def test_is_chosen_on_an_h100(op, dtype, make):
    launches = launches_of(partial(find_entry(op).function, **make(Inputs("meta", dtype))), H100)
    assert KERNELS.get(op, "large_matmul_kernel") in [launch.kernel.__name__ for launch in launches]


@pytest.mark.gpu
@every_case
def test_matches_the_float64_reference(op, dtype, make):
    if not describe_gpu(torch.device("cuda")).is_hopper:
        pytest.skip("needs a Hopper GPU")
    error, where = check_sample(find_entry(op), Sample("", make), dtype, "cuda", "triton")
    assert error <= 1, f"{where} is off by {error:.3g} times its tolerance"
