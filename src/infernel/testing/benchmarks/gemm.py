"""Benchmarks of the GEMMs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import permutations

import torch

from infernel.testing.agreement import ROUNDINGS, close
from infernel.testing.benchmarks import gemm_peers
from infernel.testing.entry import Arguments, Benchmark, Peer
from infernel.testing.inputs import Inputs
from infernel.testing.ops import gemm

N, K = 14336, 4096
TOKENS = (16, 128, 4096)
# Qwen2.5 7B's MLP.
UNTUNED = [(m, n, k) for n, k in permutations((18944, 3584)) for m in (3, 100, 777)]
# Hopper's tensor cores keep about 14 bits of an fp8 sum, and each kernel moves it to fp32 at its own intervals.
SHORT_SUMS = 2 * ROUNDINGS


@dataclass(frozen=True)
class Format:
    label: str
    make: Callable[..., Arguments]
    bits: tuple[float, float]
    """Of an activation and of a weight."""
    peers: Mapping[str, Peer]
    dtype: torch.dtype = torch.bfloat16
    bound: float = ROUNDINGS
    stand_ins: Mapping[str, Peer] = field(default_factory=dict)

    def benchmark(self, shape: gemm.Shape, prefix: str = "") -> Benchmark:
        m, n, k = shape
        return Benchmark(
            f"{prefix}{self.label}, {m} x {n} x {k}",
            partial(self.make, shape=shape),
            int(k * (m * self.bits[0] + n * self.bits[1]) / 8) + 2 * m * n,
            int(2 * m * n * k * min(self.bits[0] / 16, 1)),
            self.peers,
            self.dtype,
            stand_ins=self.stand_ins,
            agreement=close("out", bound=self.bound),
        )

    def benchmarks(self, *token_counts: int) -> list[Benchmark]:
        """A format that has several cases gets the untuned ones too."""
        untuned = [self.benchmark(shape, "untuned, ") for shape in UNTUNED if len(token_counts) > 1]
        return [self.benchmark((tokens, N, K)) for tokens in token_counts] + untuned


def _dense(inputs: Inputs, shape: gemm.Shape) -> Arguments:
    m, n, k = shape
    return {"x": inputs.normal(m, k), "weight": inputs.normal(n, k, std=k**-0.5), "out": inputs.poisoned(m, n)}


def _block_scaled(inputs: Inputs, shape: gemm.Shape) -> Arguments:
    arguments = gemm.block_scaled_gemm(inputs, shape, whole=False)
    for name in "x_scales", "weight_scales":
        arguments[name].abs_()
    return arguments


def _symmetric_gptq(inputs: Inputs, shape: gemm.Shape) -> Arguments:
    """Every zero point is 8, stored as 7: the GPTQ checkpoints that vLLM gives to Marlin and Machete."""
    arguments = gemm.shuffled_gemm(inputs, shape)
    arguments["zeros"].fill_(0x77777777)
    return arguments


def _grouped_qserve(inputs: Inputs, shape: gemm.Shape) -> Arguments:
    """A checkpoint's group scales are at most 16."""
    arguments = gemm.qserve_gemm(inputs, shape, group_size=128)
    arguments["group_scales"].bitwise_and_(15).add_(1)
    return arguments


# A group of 128 also has a scale.
W4A16 = 16, 4 + 16 / 128
CUTLASS: dict[str, Peer] = {"SGLang": gemm_peers.sglang_scaled, "vLLM": gemm_peers.vllm_scaled}
FP8_PEERS: dict[str, Peer] = {**CUTLASS, "torch._scaled_mm": gemm_peers.torch_scaled}
BLOCK_PEERS: dict[str, Peer] = {"SGLang": gemm_peers.sglang_block_scaled, "DeepGEMM": gemm_peers.deep_gemm}
W4A16_PEERS: dict[str, Peer] = {"Machete": gemm_peers.machete, "Marlin": gemm_peers.marlin}
QSERVE_PEERS: dict[str, Peer] = {"QServe": gemm_peers.sglang_qserve}

BF16 = Format("bf16", _dense, (16, 16), {"cuBLAS": gemm_peers.cublas})
FP8 = Format("fp8", partial(gemm.scaled_gemm, whole=False), (8, 8), FP8_PEERS, bound=SHORT_SUMS)
INT8 = Format("int8", gemm.int8_gemm, (8, 8), CUTLASS)
FP8_BLOCKS = Format("fp8", _block_scaled, (8, 8), BLOCK_PEERS)
NVFP4 = Format("NVFP4", gemm.nvfp4_gemm, (4.5, 4.5), {}, stand_ins={"cuBLAS, bf16": gemm_peers.cublas_for_nvfp4})
GPTQ = Format("4 bits", _symmetric_gptq, W4A16, {"vLLM": gemm_peers.vllm_gptq, **W4A16_PEERS}, torch.float16)
AWQ = Format("4 bits", gemm.awq_gemm, W4A16, W4A16_PEERS, torch.float16)
QSERVE = Format("per channel", gemm.qserve_gemm, (8, 4), QSERVE_PEERS, torch.float16)
QSERVE_GROUPS = Format("per 128", _grouped_qserve, (8, W4A16[1]), QSERVE_PEERS, torch.float16)

BENCHMARKS = {
    "scaled_matmul": [*FP8.benchmarks(*TOKENS), *INT8.benchmarks(*TOKENS)],
    "block_scaled_matmul": FP8_BLOCKS.benchmarks(*TOKENS),
    "nvfp4_matmul": NVFP4.benchmarks(16),
    "gptq_matmul": GPTQ.benchmarks(1, *TOKENS),
    "awq_matmul": AWQ.benchmarks(16),
    "qserve_matmul": [*QSERVE.benchmarks(1, *TOKENS), *QSERVE_GROUPS.benchmarks(16)],
}
