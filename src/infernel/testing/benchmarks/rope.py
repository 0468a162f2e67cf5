"""Benchmarks of rope."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from infernel.testing import peers
from infernel.testing.agreement import E4M3_STEP, ROUNDINGS, Agreement, close
from infernel.testing.benchmarks.cache import LAST_TOKENS
from infernel.testing.entry import Arguments, Benchmark
from infernel.testing.inputs import Inputs
from infernel.testing.ops.cache import COLOSSAL_LAYOUT, E4M3, HND
from infernel.testing.ops.rope import (
    angles_to_gather,
    out_of_place,
    per_token_angles,
    phi_rotation,
    qwen3_5_write,
    rotated_table_write,
    rotated_write,
    rotation,
    with_key_norm,
    with_offsets,
    with_qk_norm,
    with_sections,
)
from infernel.testing.timing import Work


def _vllm(query: Tensor, key: Tensor, cos_sin: Tensor, positions: Tensor, interleaved: bool) -> Work:
    return partial(peers.vllm()._C.rotary_embedding, positions, query, key, query.shape[2], cos_sin, not interleaved)


def _sglang(query: Tensor, key: Tensor, cos_sin: Tensor, positions: Tensor, interleaved: bool) -> Work:
    return partial(peers.sglang().rotary_embedding, positions, query, key, query.shape[2], cos_sin, not interleaved)


def _flashinfer(query: Tensor, key: Tensor, cos_sin: Tensor, positions: Tensor, interleaved: bool) -> Work:
    rotate = peers.flashinfer().rope.apply_rope_with_cos_sin_cache_inplace
    return partial(rotate, positions, query, key, query.shape[2], cos_sin.float(), not interleaved)


def _vllm_two_calls(value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, **rope: Any) -> Work:
    rotate, one = _vllm(**rope), torch.ones((), device=value.device)
    write = peers.vllm()._C_cache_ops.reshape_and_cache_flash
    return peers.chain(rotate, partial(write, rope["key"], value, key_cache, value_cache, slots, "auto", one, one))


def _vllm_mrope(
    query: Tensor,
    key: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    interleaved: bool,
    sections: Sequence[int],
    interleave_sections: bool,
) -> Work:
    """Its layer gathers the table's rows for the kernel."""
    rotate = import_module("vllm.model_executor.layers.rotary_embedding.mrope").triton_mrope
    settings = sections, query.shape[2], cos_sin.shape[1], interleave_sections, not interleaved

    def run() -> None:
        rotate(query.flatten(1), key.flatten(1), *cos_sin[positions].chunk(2, -1), *settings)

    return run


def _from_one_projection(inputs: Inputs, make: Callable[..., Arguments], **shape: Any) -> Arguments:
    """With the scales of an fp8 cache as tensors that fit normalised keys."""
    arguments, names = make(inputs, hostile=False, **shape), ("query", "key", "value")
    counts = [arguments[name].shape[1] for name in names]
    arguments |= zip(names, torch.cat([arguments[name] for name in names], 1).split(counts, 1), strict=True)
    scales = ("key_scale", "value_scale") if "key_scale" in arguments else ()
    return arguments | {name: inputs.tensor([0.02], torch.float32) for name in scales}


def _vllm_write(call: Arguments) -> Callable[[Tensor], None]:
    one, is_fp8 = torch.ones((), device=call["value"].device), "key_scale" in call
    caches = [call[name].view(torch.uint8) if is_fp8 else call[name] for name in ("key_cache", "value_cache")]
    rest = call["slots"], "fp8" if is_fp8 else "auto", call.get("key_scale", one), call.get("value_scale", one)
    write = peers.vllm()._C_cache_ops.reshape_and_cache_flash
    return lambda key: write(key, call["value"], *caches, *rest)


def _vllm_qk_norm(**call: Any) -> Work:
    (tokens, heads, size), kv_heads = call["query"].shape, call["key"].shape[1]
    qkv = call["query"].as_strided((tokens, (heads + 2 * kv_heads) * size), (call["query"].stride(0), 1))
    weights = [call[name] + call["weight_offset"] for name in ("query_weight", "key_weight")]
    settings = heads, kv_heads, kv_heads, size, 1e-6, *weights, call["cos_sin"], True, call["positions"]
    rotate = partial(peers.vllm()._C.fused_qk_norm_rope, qkv, *settings, -1)
    return peers.chain(rotate, partial(_vllm_write(call), call["key"]))


def _vllm_qwen3_5(**call: Any) -> Work:
    """Its kernel also copies each head's gate, which lies after the query."""
    rotate = import_module("vllm.model_executor.layers.fused_qk_norm_rope").fused_qk_rmsnorm_rope_gate
    query, key, table, write = call["query"], call["key"], call["cos_sin"], _vllm_write(call)
    tensors = torch.cat([query, query], 2).flatten(1), key.flatten(1), call["query_weight"], call["key_weight"]
    settings = table, call["positions"], 1e-6, query.shape[1], *key.shape[1:], table.shape[1], call["sections"], 1.0

    def run() -> Tensor:
        new_query, new_key, _ = rotate(*tensors, *settings)
        write(new_key.view(key.shape))
        return new_query.view(query.shape)

    return run


def _qk_norm_benchmark(
    label: str, tokens: int, heads: tuple[int, int, int], make: Callable[..., Arguments], fp8: torch.dtype | None = None
) -> Benchmark:
    query_heads, kv_heads, size = heads
    shape: Arguments = {"tokens": tokens, "heads": query_heads, "shape": (512, 16, kv_heads, size), "fp8": fp8}
    # A code of e4m3 may be one step off.
    cached = E4M3_STEP if fp8 else ROUNDINGS
    return Benchmark(
        f"new: QK norm, {query_heads}/{kv_heads} heads of {size}{label}, {tokens} tokens",
        partial(_from_one_projection, make=make, **shape),
        tokens * size * (4 * query_heads + (6 if fp8 else 8) * kv_heads),
        peers={"vLLM": _vllm_qwen3_5 if make is qwen3_5_write else _vllm_qk_norm},
        agreement=Agreement({"query": ROUNDINGS, "key_cache": cached, "value_cache": cached}),
    )


_QWEN3_WRITE = partial(with_qk_norm, make=rotated_write)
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
        *(
            Benchmark(
                f"new: M-RoPE, {style}, {tokens} tokens",
                partial(
                    with_sections,
                    sections=sections,
                    interleave=style == "interleaved",
                    tokens=tokens,
                    heads=(32, 8),
                    size=128,
                ),
                tokens * ROPE_BYTES,
                peers={"vLLM": _vllm_mrope},
                agreement=close("query", "key"),
            )
            for style, sections, tokens in (("sectioned", (16, 24, 24), 16), ("interleaved", (24, 20, 20), 8192))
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
                (8192, "HND", HND),
            )
        ),
        *(_qk_norm_benchmark("", tokens, (32, 4, 128), _QWEN3_WRITE) for tokens in (16, 8192)),
        *(_qk_norm_benchmark(", M-RoPE", tokens, (16, 2, 256), qwen3_5_write) for tokens in (16, 8192)),
        _qk_norm_benchmark(", e4m3", 8192, (32, 4, 128), _QWEN3_WRITE, E4M3),
    ],
    "gather_cos_sin": [
        Benchmark(
            "8 prompts of 1024 tokens",
            partial(angles_to_gather, lengths=[1024] * 8, prompts=True, rows=1024, width=64),
            9 * 1024 * 256,
        )
    ],
}
