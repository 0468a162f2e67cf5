"""Hopper's GEMM for pairs and 4-bit experts: every size of block, and every way in which one can be filled."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from catalogue_cases import H100, assert_entry_matches, launches_of
from operands import e2m1_values

from infernel import fused_moe, sort_by_expert, use_backend
from infernel.moe.pair_matmul import run_pair_matmul
from infernel.runtime.backend import DryRun, overriding
from infernel.testing.entry import Entry
from infernel.testing.inputs import Inputs
from infernel.testing.ops import gemm
from infernel.testing.ops.moe_gemms import expert_weights, gpt_oss_layer

pytest.importorskip("triton")

BF16, FP16 = torch.bfloat16, torch.float16
KERNEL, PACKED = "sm90_packed_pair_kernel", overriding("pair_matmul", "hopper_packed")
# On either side of each width of WGMMA, and enough for several waves.
COUNTS = 700, 0, 1, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 900


def pair_matmul(x, weight, weight_scales, order, out, activation="", weight_zeros=None, **options):
    epilogue = options.get("bias"), options.get("limit"), options.get("interleaved", False)
    run_pair_matmul(x, weight, None, weight_scales, weight_zeros, out, None, *order, activation, None, *epilogue)


def sorted_blocks(ids, experts, block_size):
    with use_backend(DryRun()) if ids.is_meta else nullcontext():
        order = sort_by_expert(ids, experts, block_size=block_size)
    return [order.pairs, order.block_experts, order.offsets[-1:].clone(), block_size]


def skewed_pairs(inputs, kind, block_size, n, k, activation="", has_bias=True, **options):
    """Some pairs are dropped, and one block names no expert."""
    listed = [expert for expert, count in enumerate(COUNTS) for _ in range(count)] + [-1] * 7
    ids = inputs.tensor([listed[place * 101 % len(listed)] for place in range(len(listed))]).view(-1, 3)
    order = sorted_blocks(ids, len(COUNTS), block_size)
    order[1][1] = -1
    rows = len(ids) if activation else ids.numel()
    return {
        "x": inputs.normal(rows, k + 8)[:, :k],
        **expert_weights(inputs, "weight", kind, len(COUNTS), n, k),
        "bias": inputs.normal(len(COUNTS), n) if has_bias else None,
        "order": order,
        "out": inputs.poisoned(*ids.shape, n // (2 if activation else 1)),
        "activation": activation,
        **options,
    }


OAI = {"activation": "swiglu_oai", "limit": 1.25, "interleaved": True}
PAIRS = Entry("moe", pair_matmul, gemm.TOLERANCES, [])
CASES = {
    f"{kind}, blocks of {size}, {n} x {k}": (
        dtype,
        partial(skewed_pairs, kind=kind, block_size=size, n=n, k=k, **options),
    )
    for kind, dtype, size, n, k, options in [
        ("MXFP4", BF16, 16, 592, 2880, OAI),
        ("MXFP4", BF16, 16, 200, 96, {}),
        ("MXFP4", BF16, 256, 592, 128, {"activation": "silu", "has_bias": False}),
        ("MXFP4", BF16, 256, 2064, 2880, OAI),
        ("MXFP4", BF16, 256, 1480, 32, {}),
        ("4 bits", BF16, 16, 592, 2048, {"activation": "silu", "has_bias": False}),
        ("4 bits", FP16, 16, 584, 768, {}),
    ]
}
every_case = pytest.mark.parametrize(("dtype", "make"), CASES.values(), ids=CASES)


@every_case
def test_plans_the_kernel(dtype, make):
    work = partial(pair_matmul, **make(Inputs("meta", dtype)))
    with use_backend(PACKED):
        assert launches_of(work, H100)[-1].kernel.__name__ == KERNEL


@pytest.mark.parametrize("tokens", [1, 64, 4096])
@pytest.mark.parametrize("width", [2880, 1440, 736, 384])
def test_gpt_oss_takes_it_on_any_number_of_ranks(width, tokens):
    """vLLM gives the codes three axes, and each rank whole blocks of I."""
    layer = gpt_oss_layer(Inputs("meta", BF16), "MXFP4", tokens, 4, (32, 2880, width))
    work = partial(fused_moe, **layer | {name: layer[name].flatten(2) for name in ("gate_up", "down")})
    assert [launch.kernel.__name__ for launch in launches_of(work, H100)].count(KERNEL) == 2


@pytest.mark.parametrize(("kind", "block_size"), [("MXFP4", 32), ("MXFP4", 64), ("4 bits", 32), ("4 bits", 64)])
def test_leaves_middling_blocks_to_the_portable_kernel(kind, block_size):
    work = partial(pair_matmul, **skewed_pairs(Inputs("meta", BF16), kind, block_size, 584, 768))
    assert launches_of(work, H100)[-1].kernel.__name__ == "grouped_gemm_kernel"


@pytest.mark.gpu
@every_case
def test_matches_the_float64_reference(dtype, make, hopper):
    assert_entry_matches(PAIRS, make, dtype, "cuda", PACKED)


@pytest.mark.gpu
@pytest.mark.parametrize("block_size", [16, 256])
def test_every_mxfp4_byte_is_exact_at_every_scale(block_size, hopper):
    """Up to 6 * 2^125, the most that bf16 holds. x lifts the subnormal values, so that no sum is one."""
    codes = ((torch.arange(256)[:, None] * 37 + torch.arange(288)) % 256).to(torch.uint8)
    exponents = (torch.arange(256)[:, None] + 29 * torch.arange(18)) % 253
    expected = e2m1_values(codes) * torch.exp2(exponents.double() - 127).repeat_interleave(32, 1)
    order = sorted_blocks(torch.zeros(576, 1, dtype=torch.int32, device="cuda"), 1, block_size)
    weight, out = (codes[None].cuda(), exponents[None].to("cuda", torch.uint8)), torch.empty(576, 1, 256, device="cuda")
    for gain, is_judged in (1, expected.abs() >= 2**-120), (2**16, expected.abs() < 2**-120):
        with use_backend(PACKED):
            pair_matmul(gain * torch.eye(576, dtype=BF16, device="cuda"), *weight, order, out)
        assert torch.equal(out[:, 0].T.cpu().double()[is_judged], gain * expected[is_judged])
