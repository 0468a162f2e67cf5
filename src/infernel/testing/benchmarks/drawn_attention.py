"""Batches drawn as a server's scheduler makes them, over real models' heads. No tuning has seen those of SEED."""

import random
from typing import Any, NamedTuple

from infernel.testing.benchmarks.serving import Batch, paged_case
from infernel.testing.entry import DRAWN, Benchmark
from infernel.testing.ops.cache import E4M3

SEED, COUNT = 20270106, 30
CACHE_BYTES = 2**31
"""Of one layer, which bounds the sequences that run at once."""


class Model(NamedTuple):
    heads: int
    kv_heads: int
    size: int
    options: dict[str, Any]
    windows: tuple[int | None, ...] = (None,)
    """Of its kinds of layer."""


MODELS = {
    "Llama 3.2 1B": Model(32, 8, 64, {}),
    "Llama 3.1 8B": Model(32, 8, 128, {}),
    "Llama 3.3 70B": Model(64, 8, 128, {}),
    "Mistral 7B": Model(32, 8, 128, {}, (4096,)),
    "Qwen2.5 7B": Model(28, 4, 128, {}),
    "Qwen3 14B": Model(40, 8, 128, {}),
    "Qwen3 30B-A3B": Model(32, 4, 128, {}),
    "Qwen3.5": Model(16, 2, 256, {}),
    "GLM-4.5": Model(96, 8, 128, {}),
    "Gemma 2 9B": Model(16, 8, 256, {"softcap": 50.0}, (None, 4096)),
    "Gemma 3 27B": Model(32, 16, 128, {}, (None, 1024)),
    "gpt-oss": Model(64, 8, 64, {"has_sinks": True}, (None, 128)),
    "Phi-3 mini": Model(32, 32, 96, {}),
    "OLMo 2 7B": Model(32, 32, 128, {}),
}


def draw_batch(rng: random.Random, room: int) -> Batch:
    """Running requests first, and then chunks of waiting prompts while the step's budget of tokens lasts."""
    typical, budget = rng.choice([300, 1000, 3000, 10000]), rng.choice([512, 2048, 8192])

    def context() -> int:
        return max(16, min(round(rng.lognormvariate(0, 0.8) * typical), 65536))

    batch: Batch = []
    tokens_each = rng.choice([1, 1, 1, 1, 3, 5])  # More than one verifies a draft.
    for _ in range(round(2 ** rng.uniform(0, 8))):
        if (length := context()) < room and tokens_each <= budget:
            batch.append((tokens_each, length))
            room, budget = room - length, budget - tokens_each
    for waiting in range(rng.choice([0, 1, 1, 2, 4, 16])):
        prompt = context()
        # The first may be part way through, and any may have a prefix in the cache.
        done = rng.randrange(prompt) if rng.random() < (0.3 if waiting else 0.6) else 0
        if chunk := min(prompt - done, budget):
            batch.append((chunk, done + chunk))
            budget -= chunk
    return batch


def draw(seed: int, count: int) -> list[Benchmark]:
    rng, cases = random.Random(seed), []
    for number in range(1, count + 1):
        name, model = rng.choice([*MODELS.items()])
        ranks, window, is_fp8 = rng.choice([1, 1, 2, 4]), rng.choice(model.windows), rng.random() < 0.2
        heads = model.heads // ranks, max(1, model.kv_heads // ranks)
        options: dict[str, Any] = model.options | {"window": window} | ({"fp8": E4M3} if is_fp8 else {})
        batch = draw_batch(rng, CACHE_BYTES // (4 * heads[1] * model.size))
        notes = [f"{ranks} ranks"] * (ranks > 1) + [f"window {window}"] * bool(window) + ["fp8"] * is_fp8
        shape = f"{sum(new for new, _ in batch)} tokens of {len(batch)} sequences"
        case = f"{DRAWN} {number}, {', '.join([name, *notes])}: {shape}"
        cases.append(paged_case(case, batch, heads=heads, size=model.size, **options))
    return cases


BENCHMARKS = {"paged_attention": draw(SEED, COUNT)}
