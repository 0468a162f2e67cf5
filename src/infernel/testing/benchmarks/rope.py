"""Benchmarks of rope."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from infernel.testing import peers
from infernel.testing.agreement import close
from infernel.testing.benchmarks.cache import LAST_TOKENS
from infernel.testing.entry import Arguments, Benchmark
from infernel.testing.ops.cache import COLOSSAL_LAYOUT
from infernel.testing.ops.rope import (
    angles_to_gather,
    out_of_place,
    per_token_angles,
    phi_rotation,
    rotated_table_write,
    rotated_write,
    rotation,
    with_key_norm,
    with_offsets,
)


def _vllm(query: Tensor, key: Tensor, cos_sin: Tensor, positions: Tensor, interleaved: bool) -> Callable[[], Any]:
    return partial(peers.vllm()._C.rotary_embedding, positions, query, key, query.shape[2], cos_sin, not interleaved)


def _sglang(query: Tensor, key: Tensor, cos_sin: Tensor, positions: Tensor, interleaved: bool) -> Callable[[], Any]:
    return partial(peers.sglang().rotary_embedding, positions, query, key, query.shape[2], cos_sin, not interleaved)


def _flashinfer(query: Tensor, key: Tensor, cos_sin: Tensor, positions: Tensor, interleaved: bool) -> Callable[[], Any]:
    rotate = peers.flashinfer().rope.apply_rope_with_cos_sin_cache_inplace
    return partial(rotate, positions, query, key, query.shape[2], cos_sin.float(), not interleaved)


def _vllm_two_calls(
    value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, **rope: Any
) -> Callable[[], Any]:
    rotate, one = _vllm(**rope), torch.ones((), device=value.device)
    write = peers.vllm()._C_cache_ops.reshape_and_cache_flash
    return peers.chain(rotate, partial(write, rope["key"], value, key_cache, value_cache, slots, "auto", one, one))


# What a token moves: its 40 heads both ways, its row of the table, and its position.
ROPE_BYTES = 4 * 5120 + 256 + 8
FORMS: dict[str, Callable[..., Arguments]] = {
    "offsets": with_offsets,
    "Phi, switch given": partial(phi_rotation, long_offset=True),
    "Phi, switch computed": partial(phi_rotation, excess=1),
    "per-token cos and sin": per_token_angles,
    "layer norm on the key": with_key_norm,
    "out of place": out_of_place,
}


BENCHMARKS = {
    "apply_rope": [
        *(
            Benchmark(
                f"{style}, {tokens} tokens",
                partial(rotation, tokens=tokens, heads=(32, 8), size=128, interleaved=style == "GPT-J"),
                tokens * ROPE_BYTES,
                peers={"vLLM": _vllm, "SGLang": _sglang, "FlashInfer": _flashinfer},
                agreement=close("query", "key"),
            )
            for style in ("NeoX", "GPT-J")
            for tokens in (16, 8192)
        ),
        *(
            Benchmark(f"{name}, 8192 tokens", partial(make, tokens=8192, heads=(32, 8), size=128), 8192 * ROPE_BYTES)
            for name, make in FORMS.items()
        ),
    ],
    "rope_and_write_cache": [
        *(
            Benchmark(
                f"{tokens} tokens",
                partial(rotated_write, tokens=tokens, heads=32, shape=(512, 16, 8, 128), hostile=False),
                tokens * (ROPE_BYTES + 4096),
                stand_ins={"vLLM, two calls": _vllm_two_calls},
                agreement=close("query", "key_cache", "value_cache"),
            )
            for tokens in (16, 8192)
        ),
        *(
            Benchmark(
                f"last tokens of {count} sequences, {label}",
                partial(
                    rotated_table_write,
                    query_heads=32,
                    lengths=LAST_TOKENS[:count],
                    heads=8,
                    size=128,
                    hostile=False,
                    layouts=layouts,
                ),
                count * (ROPE_BYTES + 4096),
            )
            for count, label, layouts in (
                (16, "ColossalAI layout", COLOSSAL_LAYOUT),
                (8192, "ColossalAI layout", COLOSSAL_LAYOUT),
                (8192, "HND", ("HND", "HND")),
            )
        ),
    ],
    "gather_cos_sin": [
        Benchmark(
            "8 prompts of 1024 tokens",
            partial(angles_to_gather, lengths=[1024] * 8, prompts=True, rows=1024, width=64),
            9 * 1024 * 256,
        )
    ],
}
