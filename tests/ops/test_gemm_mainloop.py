"""The mainloop under another kernel's addressing: gathered tokens, and one matrix out of a stack."""

from dataclasses import is_dataclass

import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from infernel import use_backend  # noqa: E402
from infernel.device.gptq_operands import gptq_operand  # noqa: E402
from infernel.device.operands import Window, consecutive, dense_operand  # noqa: E402
from infernel.gemm.mainloop_device import mainloop  # noqa: E402
from infernel.gemm.tuning import GemmConfig  # noqa: E402
from infernel.gemm.weight_only import gptq_matmul  # noqa: E402
from infernel.runtime.constants import as_constant  # noqa: E402
from infernel.runtime.target import INTERPRETER, describe_gpu  # noqa: E402
from infernel.runtime.template import map_leaves  # noqa: E402
from infernel.testing.inputs import Inputs  # noqa: E402
from infernel.testing.ops.gemm import gptq_gemm  # noqa: E402


@triton.jit
def gathered_kernel(x, weight, rows, out, LOAD_X: tl.constexpr, LOAD_WEIGHT: tl.constexpr, CONFIG: tl.constexpr):
    expert = tl.program_id(0)
    place = expert * CONFIG.block_m + tl.arange(0, CONFIG.block_m)
    row = tl.load(rows + place)
    m_window, n_window = Window(0, row, row >= 0, 0), consecutive(expert, 0, CONFIG.block_n, CONFIG.block_n)
    acc = mainloop(x, m_window, weight, n_window, None, 0, x.layout.k, LOAD_X, LOAD_WEIGHT, False, CONFIG)
    tl.store(out + place[:, None] * CONFIG.block_n + n_window.rows[None, :], acc)


def test_each_expert_multiplies_its_own_tokens(kernel_device):
    target = describe_gpu(kernel_device) if kernel_device.type == "cuda" else INTERPRETER
    inputs = Inputs(kernel_device, torch.float16)
    experts = [gptq_gemm(inputs, (47, 64, 256)) for _ in range(3)]
    x, rows = experts[0]["x"], inputs.permutation(48, torch.int32).view(3, 16) - 1
    stacks = [torch.stack([expert[name] for expert in experts]) for name in ("weight", "scales", "zeros")]
    out = inputs.poisoned(3, 16, 64, dtype=torch.float32)
    left, right = dense_operand(x, target), gptq_operand(*stacks, None, 4, False, 1, target)
    arguments = {"x": left.arguments, "weight": right.arguments, "rows": rows, "out": out}
    config = GemmConfig(block_m=16, block_n=64, block_k=128, num_warps=4, num_stages=2, swap_ab=True)
    constants = {"LOAD_X": left.load, "LOAD_WEIGHT": right.load, "CONFIG": as_constant(config)}
    typed = map_leaves(lambda item: as_constant(item) if is_dataclass(item) else item, tuple(arguments.values()))
    gathered_kernel[3,](*typed, **constants)
    with use_backend("float64"):
        for expert, row, result in zip(experts, rows, out, strict=True):
            expected = gptq_matmul(**expert | {"x": x})[row] * (row >= 0)[:, None]
            torch.testing.assert_close(result.half(), expected, atol=5e-5, rtol=2**-10)
