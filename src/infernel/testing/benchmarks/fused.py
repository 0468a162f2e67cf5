"""Benchmarks of the fused GEMMs, on Llama 3.1 8B's projections. Each stand-in is cuBLAS, and then vLLM's ops."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from infernel.testing import peers
from infernel.testing.agreement import close
from infernel.testing.entry import Arguments, Benchmark, Peer
from infernel.testing.inputs import Inputs
from infernel.testing.ops import fused
from infernel.testing.timing import Work

TOKENS, WIDTH, MLP_WIDTH, HEADS = 16, 4096, 14336, (32, 8, 128)


def _vllm_activation(x: Tensor, weight: Tensor, out: Tensor, **_: Any) -> Work:
    activate = peers.vllm()._C.silu_and_mul
    return lambda: activate(out, x @ weight.T)


def _vllm_norm(x: Tensor, weight: Tensor, residual: Tensor, norm_weight: Tensor, out: Tensor, **_: Any) -> Work:
    norm = partial(peers.vllm()._C.fused_add_rms_norm, out, residual, norm_weight, 1e-6)
    return peers.chain(partial(torch.mm, x, weight.T, out=out), norm)


def _vllm_rope(x: Tensor, weight: Tensor, cos_sin: Tensor, positions: Tensor, slots: Tensor, **caches: Any) -> Work:
    (heads, kv_heads, size), ops, one = HEADS, peers.vllm(), x.new_ones((), dtype=torch.float32)
    target = caches["key_cache"], caches["value_cache"], slots

    def run() -> Tensor:
        query, key, value = (x @ weight.T).unflatten(1, (-1, size)).split([heads, kv_heads, kv_heads], 1)
        ops._C.rotary_embedding(positions, query, key, size, cos_sin, True)
        ops._C_cache_ops.reshape_and_cache_flash(key, value, *target, "auto", one, one)
        return query

    return run


def _qkv(inputs: Inputs, shape: tuple[int, int, int]) -> Arguments:
    return fused.rotated_projection(inputs, shape[0], shape[2], HEADS, hostile=False)


def _benchmarks(make: Any, n: int, k: int, stand_in: Peer, *outputs: str) -> list[Benchmark]:
    sizes, chain = (2 * n * k, 2 * TOKENS * n * k), {"cuBLAS and vLLM": stand_in}
    inputs = partial(make, shape=(TOKENS, n, k))
    return [Benchmark(f"{TOKENS} x {n} x {k}", inputs, *sizes, stand_ins=chain, agreement=close("out", *outputs))]


BENCHMARKS = {
    "matmul_and_activation": _benchmarks(fused.gated_projection, 2 * MLP_WIDTH, WIDTH, _vllm_activation),
    "matmul_and_rms_norm": _benchmarks(fused.normed_projection, WIDTH, MLP_WIDTH, _vllm_norm, "residual"),
    "matmul_and_rope": _benchmarks(_qkv, 6144, WIDTH, _vllm_rope, "key_cache", "value_cache"),
}
