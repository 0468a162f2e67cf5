"""The layers for few tokens: without a sort, and as GEMVs."""

from functools import partial

import pytest
import torch

from infernel import fused_moe, use_backend
from infernel.runtime.backend import override
from infernel.testing.inputs import Inputs
from infernel.testing.ops.moe_gemms import LAYER_TOLERANCES, layer

BF16, FP16 = torch.bfloat16, torch.float16


def skewed_layer(device, dtype, kind, sizes, tokens=12):
    """One expert fills more than a block, a token names it twice, and some choices are not local."""
    arguments = layer(Inputs(device, dtype), kind, tokens, 3, sizes, first_expert=1)
    ids = arguments["ids"]
    ids[:, 0], ids[2:, 1], ids[1], ids[0, 2] = 2, 2, -1, sizes[0] + 1
    ids[-1, 2] = sizes[0]
    return arguments


def assert_near_reference(result, arguments):
    with use_backend("torch"):
        wanted = fused_moe(**arguments | {"out": None})
    tolerance = LAYER_TOLERANCES[result.dtype]
    torch.testing.assert_close(result, wanted, rtol=tolerance.relative, atol=tolerance.absolute)


@pytest.mark.parametrize(("kind", "dtype"), [("float", BF16), ("4 bits", FP16), ("fp8 blocks", BF16), ("int8", FP16)])
def test_no_sort_gives_the_same_bits(kernel_device, kind, dtype):
    make = partial(skewed_layer, kernel_device, dtype, kind, (3, 128, 256))
    with override("fused_moe", "steps", block_size=16), override("pair_matmul", "portable"):
        wanted = fused_moe(**make())
    with override("fused_moe", "unsorted"):
        assert torch.equal(fused_moe(**make()), wanted)


def test_gemvs_in_place_with_ragged_tiles(kernel_device):
    arguments = skewed_layer(kernel_device, BF16, "float", (3, 42, 21), tokens=3)
    x = arguments["x"].clone()
    with override("fused_moe", "gemv", gate_up_block_k=32, down_block_k=16):
        result = fused_moe(**arguments | {"x": x, "out": x})
    assert_near_reference(result, arguments)
