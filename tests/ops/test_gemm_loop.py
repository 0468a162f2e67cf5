"""The main loop under another kernel's addressing: gathered tokens, and one matrix out of a stack."""

import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from infernel.device.packed_operands import gptq_operand  # noqa: E402
from infernel.gemm.loop_device import multiply  # noqa: E402
from infernel.gemm.tiling import Tiling  # noqa: E402

from infernel import use_backend  # noqa: E402
from infernel.device.operands import Window, consecutive, dense_operand  # noqa: E402
from infernel.gemm.weight_only import gptq_matmul  # noqa: E402
from infernel.runtime.constants import as_constant  # noqa: E402
from infernel.runtime.target import INTERPRETER, describe_gpu  # noqa: E402
from infernel.testing.inputs import Inputs  # noqa: E402
from infernel.testing.ops.gemm import gptq_product  # noqa: E402


@triton.jit
def gathered_kernel(x, weight, rows, out, LOAD_X: tl.constexpr, LOAD_WEIGHT: tl.constexpr, TILING: tl.constexpr):
    expert = tl.program_id(0)
    place = expert * TILING.tokens + tl.arange(0, TILING.tokens)
    row = tl.load(rows + place)
    tokens, features = Window(0, row, row >= 0, 0), consecutive(expert, 0, TILING.features, TILING.features)
    total = multiply(x, tokens, weight, features, None, 0, x.layout.depth, LOAD_X, LOAD_WEIGHT, False, TILING)
    tl.store(out + place[:, None] * TILING.features + features.rows[None, :], total)


def test_each_expert_multiplies_its_own_tokens(kernel_device):
    gpu = describe_gpu(kernel_device) if kernel_device.type == "cuda" else INTERPRETER
    inputs = Inputs(kernel_device, torch.float16)
    experts = [gptq_product(inputs, (47, 64, 256)) for _ in range(3)]
    x, rows = experts[0]["x"], inputs.permutation(48, torch.int32).view(3, 16) - 1
    stacks = [torch.stack([expert[name] for expert in experts]) for name in ("weight", "scales", "zeros")]
    out = inputs.poisoned(3, 16, 64, dtype=torch.float32)
    left, right = dense_operand(x, gpu), gptq_operand(*stacks, None, 4, False, 1, gpu)
    arguments = {"x": left.arguments, "weight": right.arguments, "rows": rows, "out": out}
    constants = {"LOAD_X": left.load, "LOAD_WEIGHT": right.load, "TILING": Tiling(16, 64, 128, 4, 2, True)}
    constants["TILING"] = as_constant(constants["TILING"])
    gathered_kernel[3,](**arguments, **constants)
    with use_backend("float64"):
        for expert, row, result in zip(experts, rows, out, strict=True):
            expected = gptq_matmul(**expert | {"x": x})[row] * (row >= 0)[:, None]
            torch.testing.assert_close(result.half(), expected, atol=5e-5, rtol=2**-10)
