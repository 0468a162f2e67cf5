"""The last group along K may be short, so the number of groups does not always fix their size."""

from functools import partial

import pytest
import torch
from catalogue_cases import H100, launches_of

import infernel
from infernel import packing
from infernel.compat import ixformer, sgl_kernel
from infernel.testing.inputs import Inputs
from infernel.testing.ops import gemm

FEATURES = 32


class Layer:
    """One weight in every format. Its numbers are small and whole, so every product is exact."""

    def __init__(self, depth, size, device="cpu", features=FEATURES, tokens=3):
        draw = partial(torch.randint, generator=torch.Generator().manual_seed(depth))
        group = torch.arange(depth) // size
        shape = int(group[-1]) + 1, features
        parts = draw(16, (depth, features)), draw(16, shape), draw(1, 4, shape), draw(-1, 2, (tokens, depth))
        self.weight = ((parts[0] - parts[1][group]) * parts[2][group]).half().to(device)
        self.codes, self.zeros, self.scales, self.x = (part.to(device) for part in parts)
        self.product = (self.x.double() @ self.weight.double()).half()

    def as_gptq(self):
        zeros = packing.pack_gptq(self.zeros.T).T.contiguous()
        return packing.pack_gptq(self.codes, shuffled=True), self.scales.half(), zeros

    def as_awq(self):
        return packing.pack_awq(self.codes), self.scales.half(), packing.pack_awq(self.zeros)

    def gptq(self, **size):
        return infernel.gptq_matmul(self.x.half(), *self.as_gptq(), shuffled=True, zero_offset=0, **size)

    def awq(self, **size):
        return infernel.awq_matmul(self.x.half(), *self.as_awq(), **size)

    def dequantized(self, **size):
        return (self.x.double() @ infernel.dequantize_awq(*self.as_awq(), **size).double()).half()

    def qserve(self, **size):
        scales, zeros = (packing.pack_qserve_groups(item.char()) for item in (self.scales, -self.zeros * self.scales))
        one, weight = self.weight.new_ones(1), packing.pack_qserve(self.codes.T).contiguous()
        groups = {"group_scales": scales, "group_zeros": zeros}
        return infernel.qserve_matmul(self.x.char(), weight, one, one, **groups, dtype=torch.float16, **size)

    def experts(self, **size):
        weight, scales, zeros = (item[None] for item in self.as_gptq())
        offsets = self.x.new_tensor([0, len(self.x)])
        return infernel.grouped_matmul(self.x.half(), weight, offsets, weight_scales=scales, weight_zeros=zeros, **size)


every_format = pytest.mark.parametrize("op", [Layer.gptq, Layer.awq, Layer.dequantized, Layer.qserve, Layer.experts])


@every_format
@pytest.mark.parametrize(("depth", "size"), [(960, 128), (160, 64)])
def test_a_short_last_group(op, depth, size, device):
    layer = Layer(depth, size, device)
    assert torch.equal(op(layer, group_size=size), layer.product)


@every_format
@pytest.mark.parametrize(
    ("depth", "size", "stated"), [(192, 96, 96), (480, 96, None), (96, 96, None), (96, 96, -1), (96, 96, 2**63 - 1)]
)
def test_even_groups(op, depth, size, stated):
    layer = Layer(depth, size)
    assert torch.equal(op(layer, group_size=stated), layer.product)


@every_format
@pytest.mark.parametrize(
    ("depth", "size", "stated", "message"),
    [
        (960, 128, None, "group_size, got 8 groups for K = 960: of 120 each, or of 128 with a short last one"),
        (192, 128, None, "of 96 each, or of 128"),
        (160, 64, None, "divides K = 160, unless .* group_size"),
        (256, 64, 128, "scales must have 2 groups, for K = 256 and a group_size of 128, got 4"),
        (256, 64, 0, "group_size must be positive"),
    ],
)
def test_a_doubtful_or_wrong_size_is_refused(op, depth, size, stated, message):
    with pytest.raises(ValueError, match=message):
        op(Layer(depth, size), group_size=stated)


def test_calls_that_cannot_state_the_size_refuse_to_guess():
    layer = Layer(960, 128)
    weight, scales, zeros = layer.as_gptq()
    with pytest.raises(ValueError, match="scales must leave no doubt"):
        ixformer.gptq_gemm(layer.x.half(), weight, zeros, scales, None, True, 4)
    with pytest.raises(ValueError, match="scales must leave no doubt"):
        sgl_kernel.awq_dequantize(*layer.as_awq())


def test_a_layer_of_experts_with_short_last_groups(device):
    gate_up, down = Layer(192, 128, device, features=2 * 160), Layer(160, 128, device, features=192)
    matrices = {}
    for name, layer in ("gate_up", gate_up), ("down", down):
        matrices |= {
            name + end: item[None] for end, item in zip(("", "_scales", "_zeros"), layer.as_gptq(), strict=True)
        }
    x = gate_up.x.half() / 256
    routing = {"weights": x.new_ones(3, 1), "ids": gate_up.x.new_zeros(3, 1)}
    expected = infernel.fused_moe(x, gate_up.weight.T[None], down.weight.T[None], **routing)
    actual = infernel.fused_moe(x, **matrices, **routing, group_size=128)
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=2**-9)
    with pytest.raises(ValueError, match="gate_up_scales must leave no doubt"):
        infernel.fused_moe(x, **matrices, **routing)


@pytest.mark.parametrize("tokens", [3, 100])
def test_hoppers_kernels_are_planned_with_the_stated_size(tokens):
    pytest.importorskip("triton")
    arguments = gemm.gptq_gemm(Inputs("meta", torch.float16), (tokens, 256, 1152), group_size=512)
    assert launches_of(partial(infernel.gptq_matmul, **arguments), H100)[0].arguments["LAYOUT"].spans_per_group == 4


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3, 100])
def test_a_short_last_group_of_whole_steps(tokens):
    layer = Layer(1152, 512, "cuda", 256, tokens)
    assert torch.equal(layer.gptq(group_size=512), layer.product)
