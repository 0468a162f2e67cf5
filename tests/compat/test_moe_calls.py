import sys
from functools import partial

import moe_layers
import pytest
import torch
import torch.nn.functional as F
from moe_layers import E4M3, LAYERS, dirty
from plain_moe import plain_moe, row_errors
from processes import run_python

from infernel import packing, quantize_nvfp4
from infernel.compat import ixformer, sgl_kernel
from infernel.testing.inputs import Inputs

IDS = [[2, 0], [3, 2], [2, 3]]
# Twice the error that the format's roundings cause. A row from the wrong token or expert is off by about 1.
ERRORS = {"block-aligned": 0.002, "block-aligned, int8": 0.04, "fp8": 0.14, "NVFP4": 0.45, "expert-parallel": 0.08}


@pytest.mark.parametrize("name", LAYERS)
def test_an_engines_chain_computes_the_layer(name, device):
    """Expert 1 has no tokens, and two pairs and a whole token have no expert."""
    inputs = Inputs(device, torch.float16)
    arguments = *moe_layers.operands(inputs)[:4], inputs.tensor([[3, 0], [-1, 2], [0, 2], [-1, -1], [2, 3], [3, -1]])
    assert row_errors(LAYERS[name](*arguments), plain_moe(*arguments)).max() < ERRORS[name]


@pytest.mark.cross_compile
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "gfx942"])
def test_the_chains_compile(arch):
    run_python(moe_layers.__file__, arch)


@pytest.mark.parametrize("route", [sgl_kernel.ops.topk_softmax, ixformer.vllm_moe_topk_softmax])
def test_softmax_routing(route, device):
    logits = torch.tensor([[[1.0, 4, 4, 1]], [[5, 1, 1, 3]], [[1, 2, 3, 4]]], device=device).log()
    weights, ids, places = (dirty(logits, 3, 2, dtype=dtype) for dtype in (torch.float32, torch.int32, torch.int32))
    route(weights, ids, places, logits)
    assert (ids.tolist(), places.tolist()) == ([[1, 2], [0, 3], [3, 2]], [[0, 3], [1, 4], [2, 5]])
    torch.testing.assert_close(weights.cpu(), torch.tensor([[0.4, 0.4], [0.5, 0.3], [0.4, 0.3]]))


@pytest.mark.parametrize(("factor", "shared_weight"), [(2.5, 0.4), (0, 1)])
def test_the_fused_gates_worked_example(factor, shared_weight, device):
    logits, bias = torch.tensor([[2.0, -2, 1, 1, 0, 0, -1, 0]], device=device), torch.eye(8, device=device)[7] / 2
    weights, ids = sgl_kernel.ops.moe_fused_gate(logits, bias, 4, 2, 3, 1, factor)
    assert ids.tolist() == [[7, 2, 8]]
    assert weights[0].tolist() == pytest.approx([0.4062, 0.5938, shared_weight], abs=1e-4)


@pytest.mark.parametrize(("logit", "dtype"), [(-120, torch.float32), (-20, torch.float16), (-120, torch.bfloat16)])
def test_the_fused_gate_shares_out_scores_that_underflow(logit, dtype, device):
    logits = torch.full((1, 32), logit, dtype=dtype, device=device)
    weights, _ = sgl_kernel.moe_fused_gate(logits, logits.new_zeros(32), 4, 2, 4)
    assert weights[0].tolist() == pytest.approx([0.25] * 4)


@pytest.mark.parametrize(("pads", "spare"), [(False, -1), (True, 6)])
def test_alignment_writes_only_what_it_promises(pads, spare, device):
    ids = torch.tensor(IDS, dtype=torch.int16, device=device)
    pairs, experts, total, buffer = (dirty(ids, size, dtype=torch.int32) for size in (11, 5, 1, 20))
    sgl_kernel.ops.moe_align_block_size(ids, 4, 2, pairs[:10], experts.fill_(77), total, buffer, buffer, pads)
    assert pairs.tolist() == [1, spare, 0, 3, 4, spare, 2, 5, spare, spare, -1]
    assert (experts.tolist(), total.item()) == ([0, 2, 2, 3, 77], 8)


def test_the_dense_plans_worked_example(device):
    ids = torch.tensor([*IDS, [-1, 4]], dtype=torch.int32, device=device)
    outputs = [ids.new_full(shape, 77) for shape in ((5,), (5,), (4, 3), (4, 3), (8,), (8,))]
    sgl_kernel.ops.prepare_moe_input(ids, *outputs, 4, 10, 30)
    assert [tensor.tolist() for tensor in outputs] == [
        [0, 1, 1, 4, 6],
        [0, 128, 128, 256, 384],
        [[count, 20, 30] for count in (1, 0, 3, 2)],
        [[count, 30, 10] for count in (1, 0, 3, 2)],
        [0, 0, 1, 2, 1, 2, -1, -1],
        [1, 0, 4, 2, 3, 5, -1, -1],
    ]


def test_the_expert_gemm_follows_its_blocks(device):
    """Blocks of 150 are taller than a tile. The second has no expert, and the third is not in use."""
    inputs = Inputs(device, torch.float32)
    a, b = (inputs.normal(*shape, std=30).to(torch.int8) for shape in ((3, 40), (2, 5, 40)))
    weights, a_scale, w_scale, c = (
        inputs.normal(3, 2),
        inputs.normal(3, 1),
        inputs.normal(2, 1, 5),
        dirty(a, 3, 2, 5, dtype=torch.float32),
    )
    pairs = inputs.tensor([6] * 450)
    pairs[[0, 149, 7, 150, 300, 301]] = inputs.tensor([4, 1, -3, 2, 0, 2**30])
    blocks = pairs, inputs.tensor([1, -1, 2**30]), inputs.tensor([300])
    ixformer.vllm_invoke_fused_moe_kernel(a, b, c, weights, None, *blocks, True, 2, 150, False, w_scale, a_scale)
    expected = torch.full_like(c, torch.nan)
    expected[1, 0] = 0
    for token, choice in (2, 0), (0, 1):
        expected[token, choice] = (
            b[1].float() @ a[token].float() * w_scale[1, 0] * a_scale[token] * weights[token, choice]
        )
    torch.testing.assert_close(c, expected, equal_nan=True)


def test_the_reference_gemm_goes_by_the_ids_alone():
    inputs = Inputs("cpu", torch.float32)
    a, b, c, weights = inputs.normal(4, 8), inputs.normal(3, 5, 8), inputs.poisoned(2, 2, 5), inputs.normal(2, 2)
    ids = inputs.tensor([[2, -1], [0, 2]])
    assert ixformer.ref_vllm_invoke_fused_moe_kernel(a, b, c, weights, ids, None, None, None, True, None, None) is c
    expected = torch.einsum("tjnk,tjk->tjn", b[ids], a.view(2, 2, 8)) * (weights * (ids >= 0))[..., None]
    torch.testing.assert_close(c, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3])
def test_the_expert_parallel_ops_round_as_the_originals_and_skip_other_rows(dtype, device):
    inputs = Inputs(device, torch.bfloat16)
    x, ids, slots = inputs.normal(3, 38, std=3), inputs.tensor(IDS), inputs.tensor([1, 0, 4, 2, 3, 5])
    scales = inputs.tensor([0.3, 0.007, 1.7], torch.float32)
    rows, hidden = inputs.poisoned(6, 38, dtype=dtype), inputs.poisoned(3, 19, dtype=dtype)

    def assert_holds(actual, local, values):
        expected = torch.full(actual.shape, torch.nan, device=device)
        expected[local] = (values.clamp(-448, 448) if dtype == E4M3 else values).to(dtype).float()
        torch.testing.assert_close(actual.float(), expected, atol=0, rtol=0, equal_nan=True)

    sgl_kernel.ops.ep_moe_pre_reorder(x, rows, slots, ids, scales, 1, 2, 2, True)
    assert_holds(rows, slice(1, 4), x.float() * scales.reciprocal()[:, None])
    sgl_kernel.ops.ep_moe_silu_and_mul(x, hidden, inputs.tensor([4, 5, 6]), scales[:2], 5, 6)
    activated = F.silu(x[1:, :19].float()).bfloat16() * x[1:, 19:]
    assert_holds(hidden, slice(1, 3), activated * scales[:2, None].reciprocal().bfloat16())


@pytest.mark.parametrize(("up", "scale", "expected"), [(2**10, 2**8, 2**12), (2**-20, 2**-20, 2**10)])
def test_the_expert_parallel_activations_steps_may_lie_outside_fp16(up, scale, expected, device):
    x = torch.tensor([[2**10, up]], dtype=torch.float16, device=device)
    out, ids = x.new_zeros(1, 1), x.new_zeros(1, dtype=torch.int32)
    sgl_kernel.ep_moe_silu_and_mul(x, out, ids, x.new_full((1,), scale, dtype=torch.float32), 0, 0)
    assert out.item() == expected


def test_rows_of_zeros_stay_zeros_under_their_scale_of_zero(device):
    x, ids = torch.zeros(1, 8, dtype=torch.bfloat16, device=device), torch.zeros(1, 1, dtype=torch.int32, device=device)
    rows, hidden, scales = torch.ones_like(x), x.new_ones(1, 4), torch.zeros(1, device=device)
    sgl_kernel.ep_moe_pre_reorder(x, rows, ids, ids, scales, 0, 0, 1, True)
    sgl_kernel.ep_moe_silu_and_mul(x, hidden, ids[0], scales, 0, 0)
    assert (rows.tolist(), hidden.tolist()) == ([[0] * 8], [[0] * 4])


@pytest.mark.parametrize("last", [2**31 - 1, 2**31, sys.maxsize])
def test_the_local_experts_may_have_no_end(last, device):
    x, ids = torch.ones(6, 4, device=device), torch.tensor([[0, 1, -1], [2, 1, 9]], dtype=torch.int32, device=device)
    out, slots = x.new_zeros(2, 4), torch.arange(6, device=device)
    sgl_kernel.ep_moe_post_reorder(x, out, slots, ids, x[:2, :3], 0, last, 3)
    assert out[:, 0].tolist() == [2, 3]


def test_the_fp4_experts_are_quantized_as_each_would_be_alone(device):
    inputs = Inputs(device, torch.bfloat16)
    x, gains = inputs.normal(134, 64), inputs.tensor([100, 1, 300], torch.float32)
    codes, words = inputs.poisoned(134, 32, dtype=torch.uint8), inputs.poisoned(384, 1, dtype=torch.int32)
    offsets = inputs.tensor([0, 3, 3, 133]), inputs.tensor([0, 128, 128, 384])
    sgl_kernel.ops.scaled_fp4_experts_quant(codes, words, x, gains, *offsets)
    for rows, scale_rows, gain in (slice(3), slice(128), 100.0), (slice(3, 133), slice(128, 384), 300.0):
        alone = quantize_nvfp4(x[rows], gain)
        scales = [packing.unswizzle_scales(item, len(x[rows]), 4) for item in (words.view(E4M3)[scale_rows], alone[1])]
        assert torch.equal(codes[rows], alone[0])
        assert torch.equal(*(item.float() for item in scales))
    assert (codes[133] == 255).all()


def test_segments_may_lie_in_any_order_and_scales_outside_their_buffer_are_not_read(device):
    """Every code is 1, so a result is K x its expert's scale of x x alpha."""
    inputs = Inputs(device, torch.float32)
    a, b = (torch.full(shape, 0x22, dtype=torch.uint8, device=device) for shape in ((7, 8), (3, 2, 8)))
    a_scales = inputs.tensor([2] * 512 + [3] * 512, torch.float32).to(E4M3).view(256, 4)
    b_scales, alphas = torch.ones(3, 128, 4, device=device).to(E4M3), inputs.tensor([1, 10, 100], torch.float32)
    sizes, out = inputs.tensor([[2, 2, 16], [3, 2, 16], [1, 2, 16]]), inputs.poisoned(7, 2)
    offsets = inputs.tensor([5, 0, 4]), inputs.tensor([0, 128, 256])
    sgl_kernel.ops.cutlass_fp4_group_mm(out, a, b, a_scales, b_scales, alphas, sizes, sizes, sizes, *offsets)
    assert out[:, 1].nan_to_num(-1).tolist() == [480, 480, 480, -1, 0, 32, 32]


def test_the_raw_ops_trace():
    def work(logits, bias, x):
        weights, ids = sgl_kernel.ops.moe_fused_gate(logits, bias, 2, 1, 2, 0, 1.0)
        rows, out = x.new_empty(6, 5), x.new_empty(3, 5)
        sgl_kernel.ops.shuffle_rows(x, ids.flatten(), rows)
        sgl_kernel.ops.apply_shuffle_mul_sum(rows, out, torch.arange(6), weights)
        return out

    arguments = [Inputs("cpu", torch.float32).normal(*shape) for shape in ((3, 8), (8,), (8, 5))]
    assert torch.equal(torch.compile(work, fullgraph=True, backend="aot_eager")(*arguments), work(*arguments))


X, CHOICES, ROOM = torch.zeros(3, 8), torch.tensor(IDS), torch.zeros(16, dtype=torch.int32)
SIZES = ROOM[:12].view(4, 3)
ALIGN = partial(sgl_kernel.moe_align_block_size, CHOICES)
PRODUCT = partial(ixformer.vllm_invoke_fused_moe_kernel, mul_routed_weight=False, top_k=2, block_size_m=2)
BLOCKS = torch.zeros(3, 2, 5), None, CHOICES, ROOM, ROOM, ROOM[:1]


@pytest.mark.parametrize(
    ("name", "function", "arguments"),
    [
        ("topk_weights", sgl_kernel.topk_softmax, (torch.zeros(3, 9), CHOICES, CHOICES, X)),
        ("topk_ids", sgl_kernel.topk_softmax, (X[:, :2], CHOICES[:2], CHOICES, X)),
        ("num_expert_group", sgl_kernel.moe_fused_gate, (X, X[0], 3, 1, 2)),
        ("topk", sgl_kernel.moe_fused_gate, (X, X[0], 4, 1, 3)),
        ("topk", sgl_kernel.moe_fused_gate, (X, X[0], 4, 1, 2, 2)),
        ("sorted_token_ids", ALIGN, (4, 2, ROOM[:9], ROOM, ROOM[:1], ROOM, ROOM)),
        ("num_experts", ALIGN, (0, 2, ROOM, ROOM, ROOM[:1], ROOM, ROOM)),
        ("cumsum_buffer", ALIGN, (5, 2, ROOM, ROOM, ROOM[:1], ROOM, True)),
        ("n", sgl_kernel.prepare_moe_input, (CHOICES, ROOM[:5], SIZES, SIZES, ROOM, ROOM[:6], 4, 2**31, 8)),
        ("permutation", sgl_kernel.apply_shuffle_mul_sum, (X, X.clone(), ROOM[:7], None)),
        ("dst2src_map", sgl_kernel.shuffle_rows, (X, ROOM, (17, 8))),
        ("output_tensor_shape", sgl_kernel.shuffle_rows, (X, ROOM, (16, 7))),
        ("end_expert_id", sgl_kernel.ep_moe_silu_and_mul, (X, X[:, :4], ROOM[:3], None, 2, 1)),
        ("a1_scales", sgl_kernel.ep_moe_pre_reorder, (X, X.clone(), CHOICES, CHOICES, X[0, :2], 0, 1, 2, True)),
        ("A", PRODUCT, (torch.zeros(4, 8), torch.zeros(4, 5, 8), *BLOCKS)),
        ("w_scale", PRODUCT, (X.to(torch.int8), torch.zeros(4, 5, 8, dtype=torch.int8), *BLOCKS)),
    ],
)
def test_an_error_uses_the_originals_name(name, function, arguments):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        function(*arguments)
