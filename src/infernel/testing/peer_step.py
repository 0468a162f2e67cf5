"""The decode step of `random_llama`, built from other libraries' kernels for `infernel bench` to compare with."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from infernel.models import random_llama as llama
from infernel.models.kv_cache import KvCache
from infernel.testing import peers
from infernel.testing.benchmarks import attention_peers
from infernel.testing.timing import Work

ATTENTIONS: dict[str, Callable[..., Work]] = {
    "SGLang, vLLM and FA3": attention_peers.flash_attention_3,
    "SGLang, vLLM and FlashInfer": attention_peers.flashinfer,
}


def peer_step(attention: Callable[..., Work], batch: int, context: int, device: torch.device) -> Work:
    """SGLang's norm and activation, vLLM's rope and cache write, and cuBLAS. Every run is at the same length."""
    sglang, vllm = peers.sglang_ops(), peers.vllm()

    def normal(*shape: int, std: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=llama.DTYPE, device=device).normal_(std=std)

    def project(rows: Tensor, out: Tensor) -> Work:
        return partial(torch.mm, rows, normal(out.shape[1], rows.shape[1], std=rows.shape[1] ** -0.5).T, out=out)

    def norm() -> Work:
        return partial(sglang.fused_add_rmsnorm.default, x, residual, normal(llama.WIDTH), 1e-5, True)

    x, residual, mixed = normal(3, batch, llama.WIDTH)
    widths = llama.QKV_WIDTH, 2 * llama.MLP_WIDTH, llama.MLP_WIDTH, llama.VOCABULARY
    qkv, gate_and_up, activated, logits = (normal(batch, width) for width in widths)
    query, key, value = qkv.view(batch, -1, llama.HEAD_SIZE).split([llama.HEADS, llama.KV_HEADS, llama.KV_HEADS], 1)
    cos_sin, one = normal(context + 1, llama.HEAD_SIZE, std=0.5**0.5), torch.ones((), device=device)
    cache = KvCache([context + 1] * batch, llama.LAYERS, llama.KV_HEADS, llama.HEAD_SIZE, llama.DTYPE, cos_sin)
    new = cache.batch([[0]] * batch, [context] * batch)
    write = partial(vllm._C_cache_ops.reshape_and_cache_flash, key, value)
    calls: list[Work] = [partial(torch.index_select, normal(llama.VOCABULARY, llama.WIDTH), 0, new.tokens, out=x)]
    calls.append(residual.zero_)
    for layer in cache.layers:
        key_cache, value_cache = (part.normal_() for part in layer)
        calls += [
            norm(),
            project(x, qkv),
            partial(vllm._C.rotary_embedding, new.positions, query, key, llama.HEAD_SIZE, cos_sin, True),
            partial(write, key_cache, value_cache, new.slots, "auto", one, one),
            attention(query, key_cache, value_cache, new.block_table, new.seq_lens, mixed.view(query.shape)),
            project(mixed, x),
            norm(),
            project(x, gate_and_up),
            partial(sglang.silu_and_mul, activated, gate_and_up),
            project(activated, x),
        ]
    calls += [norm(), project(x, logits), partial(torch.argmax, logits, -1, out=new.tokens)]
    return lambda: [call() for call in calls]
