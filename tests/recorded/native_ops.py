"""FlashAttention 3, SGLang and vLLM, beside the native ops that do the same."""

from functools import partial

import torch

import infernel
from infernel.testing import peers
from infernel.testing.benchmarks import attention_peers
from infernel.testing.entry import ONE_ROUNDING, Tolerance
from infernel.testing.ops.attention import TOLERANCES, paged_batch
from recorded import Recording

# These peers round an intermediate result, or use the hardware's approximate tanh.
TWO_ROUNDINGS = {torch.bfloat16: Tolerance(2e-3, 2**-6)}


def mixed_batch(inputs, **options):
    batch = paged_batch(inputs, [60, 17, 33], [20, 17, 1], heads=(2, 1), size=64, hostile=False, **options)
    if "sinks" in batch:
        batch["sinks"] = batch["sinks"].bfloat16()
    return batch | {"lse": inputs.poisoned(38, 2, dtype=torch.float32)}


def flash_attention_3(lse, window=None, softcap=0.0, sinks=None, **batch):
    options = {"window_size": [window - 1, 0] if window else None, "softcap": softcap, "s_aux": sinks}
    _, log_sums = attention_peers.flash_attention_3(**batch, **options, return_softmax_lse=True)()
    lse.copy_(log_sums.T)


def norm(inputs, offset):
    x = inputs.normal(3, 512)
    return {
        "x": x,
        "weight": inputs.normal(512),
        "eps": 1e-5,
        "residual": inputs.normal(3, 512),
        "weight_offset": offset,
        "out": x,
    }


def sglang_norm(x, weight, eps, residual, weight_offset, out):
    ops = peers.sglang_ops()
    (ops.gemma_fused_add_rmsnorm if weight_offset else ops.fused_add_rmsnorm)(x, residual, weight, eps, False)


def activation(inputs, name):
    return {"x": inputs.normal(3, 512), "activation": name, "out": inputs.poisoned(3, 256)}


def sglang_activation(x, activation, out):
    getattr(peers.sglang_ops(), f"{activation}_and_mul")(out, x)


def rope(inputs, interleaved):
    """Small whole numbers, for which vLLM's 16-bit arithmetic is exact."""
    query, key, cos_sin = (inputs.normal(*shape, std=3).round() for shape in ((5, 4, 64), (5, 2, 64), (9, 32)))
    return {
        "query": query,
        "key": key,
        "cos_sin": cos_sin,
        "positions": inputs.permutation(9)[:5],
        "interleaved": interleaved,
    }


def vllm_rope(query, key, cos_sin, positions, interleaved):
    peers.vllm()._C.rotary_embedding(positions, query, key, 64, cos_sin, not interleaved)


RECORDINGS = [
    *(
        Recording(
            f"attention, {label}",
            partial(mixed_batch, **options),
            flash_attention_3,
            infernel.paged_attention,
            outputs,
            TOLERANCES,
        )
        for label, options, outputs in (
            ("plain", {}, ("out", "lse")),
            ("window and softcap", {"window": 11, "softcap": 2.0}, ("out",)),
            ("sinks", {"per_head": ["sinks"]}, ("out", "lse")),
        )
    ),
    *(
        Recording(
            f"norm, offset {offset}",
            partial(norm, offset=offset),
            sglang_norm,
            infernel.rms_norm,
            ("x", "residual"),
            ONE_ROUNDING,
        )
        for offset in (0.0, 1.0)
    ),
    *(
        Recording(
            name, partial(activation, name=name), sglang_activation, infernel.gated_activation, ("out",), TWO_ROUNDINGS
        )
        for name in ("silu", "gelu", "gelu_tanh")
    ),
    *(
        Recording(
            f"rope, {style}",
            partial(rope, interleaved=style == "GPT-J"),
            vllm_rope,
            infernel.apply_rope,
            ("query", "key"),
            ONE_ROUNDING,
        )
        for style in ("NeoX", "GPT-J")
    ),
]
