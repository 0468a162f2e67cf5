"""GEMMs drawn from real models' projections, whole and split over ranks, in every format. No tuning saw SEED."""

import random
from dataclasses import replace
from typing import NamedTuple

import torch

from infernel.gemm.scaled import BLOCK
from infernel.testing.benchmarks import gemm
from infernel.testing.entry import DRAWN, Benchmark

SEED, COUNT = 20270103, 40


class Model(NamedTuple):
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int = 128

    def projections(self, ranks: int) -> dict[str, tuple[int, int]]:
        """N and K on one rank."""
        queries, keys = (self.head_size * max(count // ranks, 1) for count in (self.heads, self.kv_heads))
        inner = self.mlp_width // ranks
        return {
            "QKV": (queries + 2 * keys, self.width),
            "output": (self.width, queries),
            "gate and up": (2 * inner, self.width),
            "down": (self.width, inner),
        }


MODELS = {
    "Llama 3.2 1B": Model(2048, 8192, 32, 8, 64),
    "Llama 3.2 3B": Model(3072, 8192, 24, 8),
    "Llama 2 7B": Model(4096, 11008, 32, 32),
    "Llama 3.1 8B": Model(4096, 14336, 32, 8),
    "Llama 3.3 70B": Model(8192, 28672, 64, 8),
    "Mistral Small": Model(5120, 32768, 32, 8),
    "Qwen2.5 7B": Model(3584, 18944, 28, 4),
    "Qwen3 4B": Model(2560, 9728, 32, 8),
    "Qwen3 14B": Model(5120, 17408, 40, 8),
    "Qwen3 32B": Model(5120, 25600, 64, 8),
    "Gemma 2 9B": Model(3584, 14336, 16, 8, 256),
    "Gemma 3 27B": Model(5376, 21504, 32, 16),
    "Phi-3 mini": Model(3072, 8192, 32, 32, 96),
}
FORMATS = [
    ("scaled_matmul", gemm.BF16),
    ("scaled_matmul", replace(gemm.BF16, label="fp16", dtype=torch.float16)),
    ("scaled_matmul", gemm.FP8),
    ("scaled_matmul", gemm.INT8),
    ("block_scaled_matmul", gemm.FP8_BLOCKS),
    ("gptq_matmul", gemm.GPTQ),
    ("awq_matmul", gemm.AWQ),
]


def draw(seed: int, count: int) -> dict[str, list[Benchmark]]:
    """The formats take turns. A rank gets whole heads, and whole blocks or groups of a format that has them."""
    rng, number = random.Random(seed), 0
    cases: dict[str, list[Benchmark]] = {op: [] for op, _ in FORMATS}
    while number < count:
        (op, kind), (name, model) = FORMATS[number % len(FORMATS)], rng.choice([*MODELS.items()])
        ranks, m = rng.choice([1, 2, 4, 8]), round(2 ** rng.uniform(0, 12))
        projection, (n, k) = rng.choice([*model.projections(ranks).items()])
        if model.heads % ranks == 0 and (op == "scaled_matmul" or n % BLOCK == k % BLOCK == 0):
            number += 1
            prefix = f"{DRAWN} {number}, {name}, {projection}{f', {ranks} ranks' * (ranks > 1)}: "
            cases[op].append(kind.benchmark((m, n, k), prefix))
    return cases


BENCHMARKS = draw(SEED, COUNT)
