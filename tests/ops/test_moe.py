"""Sorting by expert, the grouped GEMM and the whole layer, against oracles that share no code with them."""

import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from catalogue_cases import assert_entry_matches, launches_of, scratch_of
from operands import e2m1_values
from plain_moe import plain_moe, row_errors

import infernel
from infernel import fused_moe, grouped_matmul, packing, sort_by_expert
from infernel.runtime.backend import kernel_target, override, overriding
from infernel.runtime.target import INTERPRETER
from infernel.testing.entry import Entry
from infernel.testing.inputs import Inputs
from infernel.testing.ops.gemm import TOLERANCES
from infernel.testing.ops.moe_gemms import LAYER_TOLERANCES, expert_weights, gpt_oss_layer, grouped_gemm, layer
from infernel.testing.ops.moe_routing import random_ids


def tuned(device, op, **config):
    """Overrides the config where `device` runs the kernels."""
    return override(op, **config) if kernel_target(torch.device(device)) else nullcontext()


@pytest.mark.parametrize(("tokens", "experts", "block_size"), [(40, 257, 5), (700, 6, 64)])
def test_sorting_is_stable(tokens, experts, block_size, device):
    ids = random_ids(Inputs(device, torch.float32), tokens, 2, experts + 1) - 1
    flat, pairs, offsets = ids.flatten().tolist(), [], [0]
    for expert in range(experts):
        pairs += [pair for pair, chosen in enumerate(flat) if chosen == expert]
        pairs += [-1] * (-len(pairs) % block_size)
        offsets.append(len(pairs))
    # So few spans that a program places several tiles, as it does for many tokens.
    with tuned(device, "sort_by_expert", max_spans=2):
        order = sort_by_expert(ids, experts, block_size)
    spare = len(order.pairs) - len(pairs)
    assert order.pairs.tolist() == pairs + [-1] * spare
    assert order.offsets.tolist() == offsets
    assert order.slots.flatten().tolist() == [pairs.index(pair) if flat[pair] >= 0 else -1 for pair in range(len(flat))]
    assert order.block_experts.tolist() == [flat[pair] for pair in pairs[::block_size]] + [-1] * (spare // block_size)


def decoded(arguments, name):
    """An expert's matrices as plain `[experts, N, K]`."""
    values, scales, zeros = (arguments.get(name + suffix) for suffix in ("", "_scales", "_zeros"))
    if zeros is not None:
        codes = torch.stack([packing.unpack_gptq(words, shuffled=True).T for words in values]).float()
        points = torch.stack([packing.unpack_gptq(words.T) for words in zeros]).float()
        size = codes.shape[2] // scales.shape[1]
        return (codes - points.repeat_interleave(size, 2)) * scales.mT.repeat_interleave(size, 2)
    if scales is None or scales.ndim == 2:
        return values.float() * (1 if scales is None else scales[..., None])
    return values.float() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)


# Twice the error of rounding the activations, which is all that is lost against the decoded weights.
ERRORS = {"float": 0.001, "4 bits": 0.002, "int8": 0.04, "fp8": 0.1, "fp8 blocks": 0.1}


@pytest.mark.parametrize("kind", ERRORS)
def test_a_layer_matches_its_decoded_weights(kind, device):
    arguments = layer(Inputs(device, torch.float16), kind, 4, 2, (3, 256, 128))
    arguments["ids"][1] = -1
    matrices = decoded(arguments, "gate_up"), decoded(arguments, "down")
    expected = plain_moe(arguments["x"], *matrices, arguments["weights"], arguments["ids"])
    assert row_errors(fused_moe(**arguments), expected).max() < ERRORS[kind]


def test_an_mxfp4_layer_matches_transformers_gpt_oss(device):
    gpt_oss = pytest.importorskip("transformers.models.gpt_oss.modeling_gpt_oss")
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    make = partial(gpt_oss_layer, kind="MXFP4", tokens=6, top_k=2, sizes=(3, 160, 96), limit=7.0)
    arguments, on_cpu = (make(Inputs(place, torch.bfloat16, portable=True)) for place in (device, "cpu"))
    for given in arguments, on_cpu:
        given["x"] *= 6
    config = gpt_oss.GptOssConfig(num_local_experts=3, hidden_size=160, intermediate_size=96)
    experts = gpt_oss.GptOssExperts(config).requires_grad_(False)
    for name in "gate_up", "down":
        getattr(experts, f"{name}_proj").copy_(convert_moe_packed_tensors(on_cpu[name], on_cpu[f"{name}_scales"]))
        getattr(experts, f"{name}_proj_bias").copy_(on_cpu[f"{name}_bias"])
    expected = experts(on_cpu["x"].float(), on_cpu["ids"].long(), on_cpu["weights"])
    assert row_errors(fused_moe(**arguments), expected).max() < 2**-7


def test_every_mxfp4_byte_is_exact_at_every_scale(device):
    """Up to 6 * 2^125, the most that bf16 holds, and down to where the values would be subnormal."""
    exponents = torch.arange(2, 253, dtype=torch.uint8)
    codes = (torch.arange(251)[:, None] * 32 + torch.arange(32)).to(torch.uint8)
    x, offsets = torch.eye(64, dtype=torch.bfloat16, device=device), torch.tensor([0, 64], device=device)
    scales = exponents[None, :, None].repeat(1, 1, 2).to(device)
    out = grouped_matmul(x, codes[None].to(device), offsets, weight_scales=scales)
    assert torch.equal(out.T.cpu().double(), e2m1_values(codes) * torch.exp2(exponents.double() - 127)[:, None])


def test_a_clamp_does_not_hide_nan(device):
    arguments = gpt_oss_layer(Inputs(device, torch.bfloat16), "MXFP4", 3, 2, (2, 32, 32))
    arguments["x"][1, 5] = torch.nan
    assert fused_moe(**arguments).isnan().all(1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("results", "weights", "expected"),
    [
        ((81920, 256), (1 / 8, 7 / 8), 10464),
        ((2**20, 256), (0, 1), 256),
        ((2**20 + 2**10, -(2**20)), (1, 1), 1024),
        ((2**-26, 0), (2**20, 1), 2**-6),
    ],
    ids=["overflow", "no weight", "cancellation", "underflow"],
)
def test_an_experts_result_may_lie_outside_fp16(results, weights, expected, device):
    """silu(32) is 32, so an expert's activation is 1024 or, for a result below 1, 1 / 1024."""
    x = torch.eye(16, dtype=torch.float16, device=device)[:1]
    gate_up, down = x.new_zeros(2, 32, 16), x.new_zeros(2, 16, 16)
    activation = 1024 if results[0] > 1 else 1 / 1024
    gate_up[:, 0, 0], gate_up[:, 16, 0] = 32, activation / 32
    down[:, 0, 0] = x.new_tensor([result / activation for result in results])
    choices = torch.tensor([weights], dtype=torch.float32, device=device), torch.tensor([[0, 1]], device=device)
    assert fused_moe(x, gate_up, down, *choices).tolist() == [[expected] + [0] * 15]


@pytest.mark.parametrize("kind", ERRORS)
def test_activations_may_lie_outside_fp16(kind, device):
    """One token's are about 2^20, one's 2^-22, and one's 1. Its weights bring each token back."""
    arguments = layer(Inputs(device, torch.float16), kind, 3, 2, (2, 128, 128))
    gains = torch.tensor([[2.0**10], [2.0**-11], [1]], device=device)
    x, weights = arguments["x"].mul_(gains), arguments["weights"].div_(gains**2)
    expected = plain_moe(x, decoded(arguments, "gate_up"), decoded(arguments, "down"), weights, arguments["ids"])
    assert row_errors(fused_moe(**arguments), expected).max() < ERRORS[kind]


def test_an_fp16_layer_whose_rows_outgrow_a_tile_and_one_token_is_nan(device):
    x, gate_up, down, weights, ids, _ = layer(Inputs(device, torch.float16), "float", 3, 1, (2, 16, 75)).values()
    x[2, 5], gate_up[:, -1] = torch.nan, 100 * gate_up[:, -1]
    with tuned(device, "narrow_rows", max_columns=32):
        out = fused_moe(x, gate_up, down, weights, ids)
    assert row_errors(out, plain_moe(x, gate_up, down, weights, ids))[:2].max() < ERRORS["float"]
    assert out[2].isnan().all()


@pytest.mark.parametrize(
    ("function", "make", "tolerances"),
    [
        (
            grouped_matmul,
            partial(grouped_gemm, kind="fp8 blocks", counts=(130, 20), n=392, k=256),
            TOLERANCES,
        ),
        (fused_moe, partial(layer, kind="fp8 blocks", tokens=60, top_k=1, sizes=(1, 384, 256)), LAYER_TOLERANCES),
        (fused_moe, partial(layer, kind="float", tokens=60, top_k=1, sizes=(1, 72, 136)), LAYER_TOLERANCES),
        (
            fused_moe,
            partial(gpt_oss_layer, kind="fp8 blocks", tokens=60, top_k=1, sizes=(1, 128, 256)),
            LAYER_TOLERANCES,
        ),
    ],
)
def test_the_tiles_that_only_large_problems_get(function, make, tolerances, kernel_device):
    with override("grouped_matmul", "large_tiles"):
        backend = overriding("pair_matmul", "large_tiles")
    assert_entry_matches(Entry("moe", function, tolerances, []), make, torch.bfloat16, kernel_device, backend)
    with infernel.use_backend(backend):
        launches = launches_of(partial(function, **make(Inputs("meta", torch.bfloat16))), kernel_target(kernel_device))
    assert {item.arguments["CONFIG"].block_n for item in launches if "LOAD_WEIGHT" in item.arguments} == {256}


def test_the_ranks_layers_add_up_to_the_whole_even_with_all_tokens_on_one_expert(device):
    inputs = Inputs(device, torch.float32)
    x, gate_up, down, weights, ids, _ = layer(inputs, "float", 37, 2, (5, 24, 16)).values()
    ids[:, 0] = 3
    parts = [fused_moe(x, gate_up[a:b], down[a:b], weights, ids, first_expert=a) for a, b in ((0, 3), (3, 5))]
    assert row_errors(sum(parts), plain_moe(x, gate_up, down, weights, ids)).max() < 2e-6


def test_sorting_gathering_and_combining_make_a_layer(device):
    x, gate_up, down, weights, ids, _ = layer(Inputs(device, torch.float32), "float", 7, 3, (9, 24, 16)).values()
    ids[2, 1] = -1
    order = sort_by_expert(ids, 9)
    rows = infernel.gather_rows(x, order.pairs // 3)
    rows = grouped_matmul(infernel.gated_activation(grouped_matmul(rows, gate_up, order.offsets)), down, order.offsets)
    expected = plain_moe(x, gate_up, down, weights, ids)
    assert row_errors(infernel.combine_rows(rows, order.slots, weights), expected).max() < 2e-6


@pytest.mark.parametrize(
    ("kind", "dtype"), [("4 bits", torch.float16), ("int8", torch.bfloat16), ("MXFP4", torch.bfloat16)]
)
def test_the_results_default_dtype(kind, dtype):
    arguments = grouped_gemm(Inputs("cpu", dtype), kind, (1, 2), 8, 32, spare=0)
    result = grouped_matmul(**arguments | {"out": None})
    assert (result.shape, result.dtype) == ((3, 8), dtype)


@pytest.mark.parametrize("experts", [8, 512])
@pytest.mark.parametrize("tokens", [1, 100, 8192])
def test_scratch_is_a_row_of_each_gemm_for_each_pair(tokens, experts):
    call = partial(fused_moe, **layer(Inputs("meta", torch.bfloat16), "float", tokens, 8, (experts, 2048, 768)))
    size = sum(buffer.numel * buffer.dtype.itemsize for buffer in scratch_of(call, INTERPRETER))
    assert 1 <= size / (tokens * 8 * 2 * (2048 + 768)) < 1.02


CPU = Inputs("cpu", torch.float16)
LAYER = partial(fused_moe, **layer(CPU, "float", 3, 2, (4, 32, 32)))
GEMM = partial(grouped_matmul, **grouped_gemm(CPU, "int8", (1, 2), 8, 32))
MXFP4 = partial(fused_moe, **gpt_oss_layer(Inputs("cpu", torch.bfloat16), "MXFP4", 3, 2, (4, 64, 32)))
BYTES = partial(torch.zeros, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("name", "function", "changes"),
    [
        ("block_size", sort_by_expert, {"ids": CPU.tensor([[1]]), "expert_count": 2, "block_size": 0}),
        ("block_size", sort_by_expert, {"ids": CPU.tensor([[1]]), "expert_count": 2, "block_size": sys.maxsize}),
        ("expert_count", sort_by_expert, {"ids": CPU.tensor([[1]]), "expert_count": 8193}),
        ("offsets", GEMM, {"offsets": CPU.tensor([0, 1])}),
        ("x_scales", GEMM, {"x_scales": None}),
        ("weight_scales", GEMM, {"weight_scales": CPU.normal(2, 7)}),
        ("weight_zeros", GEMM, {"weight_zeros": CPU.tensor([0])}),
        ("x", LAYER, {"x": CPU.normal(3, 32, dtype=torch.bfloat16)}),
        ("down", LAYER, {"down": CPU.normal(4, 32, 16)}),
        ("down_scales", LAYER, {"down_scales": CPU.normal(4, 32)}),
        ("gate_up_zeros", LAYER, expert_weights(CPU, "gate_up", "4 bits", 4, 64, 32) | {"gate_up_zeros": None}),
        ("gate_up", LAYER, expert_weights(CPU, "gate_up", "fp8 blocks", 4, 64, 32)),
        ("activation", LAYER, {"activation": ""}),
        ("x", MXFP4, {"x": CPU.normal(3, 64)}),
        ("gate_up", MXFP4, {"gate_up": BYTES(4, 64, 24)}),
        ("gate_up", MXFP4, {"gate_up": BYTES(4, 64, 4, 8)}),
        ("gate_up_scales", MXFP4, {"gate_up_scales": BYTES(4, 64, 4)}),
        ("down_scales", MXFP4, {"down_scales": CPU.normal(4, 64, 1)}),
        ("gate_up_bias", MXFP4, {"gate_up_bias": CPU.normal(4, 32)}),
        ("down_bias", MXFP4, {"down_bias": CPU.normal(64)}),
        ("limit", MXFP4, {"limit": 0.0}),
        ("limit", MXFP4, {"limit": torch.nan}),
        ("first_expert", LAYER, {"first_expert": -1}),
    ],
)
def test_a_bad_argument_is_named(name, function, changes):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        function(**changes)


@pytest.mark.gpu
def test_a_production_sized_sort_is_pytorchs_stable_sort():
    ids = random_ids(Inputs("cuda", torch.float32), 70_000, 8, 256)
    assert torch.equal(sort_by_expert(ids, 256).pairs.long(), ids.flatten().argsort(stable=True))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ERRORS)
@pytest.mark.parametrize("tokens", [16, 70_000])
def test_a_layer_that_fills_the_gpu(kind, tokens):
    """Only many tokens take the widest tiles."""
    arguments = layer(Inputs("cuda", torch.float16), kind, tokens, 4, (16, 512, 256))
    rows = torch.linspace(0, tokens - 1, 16).long()
    x, weights, ids = (arguments[name][rows] for name in ("x", "weights", "ids"))
    expected = plain_moe(x, decoded(arguments, "gate_up"), decoded(arguments, "down"), weights, ids)
    assert row_errors(fused_moe(**arguments)[rows], expected).max() < ERRORS[kind]


@pytest.mark.gpu
def test_an_expert_past_2_to_the_31_elements():
    weight = torch.empty(130, 4096, 4096, dtype=torch.bfloat16, device="cuda")
    x, offsets = torch.randn(5, 4096, device="cuda").bfloat16(), torch.tensor([0] * 130 + [5], device="cuda")
    alone = weight[-1:].normal_().clone()
    assert torch.equal(grouped_matmul(x, weight, offsets), grouped_matmul(x, alone, offsets[-2:]))
