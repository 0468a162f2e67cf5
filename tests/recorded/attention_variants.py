"""FlashMLA, FlashAttention 3, SGLang and vLLM, beside MLA, sparse attention and the calls built on them."""

import importlib
from functools import partial

import torch

from infernel.attention.mla.cache import gather_mla_cache, write_mla_cache
from infernel.attention.mla.op import mla_attention
from infernel.compat.sgl_kernel import attention, flash_attn, sparse_flash_attn
from infernel.testing import peers
from infernel.testing.benchmarks.mla import flash_mla, vllm_gather, vllm_write
from infernel.testing.entry import EXACT, ONE_ROUNDING, Tolerance
from infernel.testing.ops.attention import TOLERANCES
from infernel.testing.ops.mla import mla_batch, new_rows, rows_to_gather
from infernel.testing.ops.sparse_attention import lines
from recorded import Recording

# These peers take the log-sum-exp with the hardware's approximate exponential and logarithm.
WITH_LOGS = TOLERANCES | {torch.float32: Tolerance(2e-3, 1e-4)}


def coarse(inputs, *shape):
    """Few distinct values, which compress well."""
    return inputs.normal(*shape).round().add(0.0)


def mla(inputs):
    batch = mla_batch(inputs, [70, 9], [2, 2], heads=4, hostile=False, scale=0.1)
    cache = coarse(inputs, *batch["cache"].shape)
    cache[batch["block_table"][0, 1], 6:] = cache[batch["block_table"][1, 0], 9:] = 0
    return batch | {"cache": cache, "lse": inputs.poisoned(4, 4, dtype=torch.float32)}


def run_flash_mla(out, lse, **batch):
    result, log_sums = flash_mla(**batch)()
    out.copy_(result.flatten(0, 1))
    lse.copy_(log_sums.mT.flatten(0, 1))


def varlen(inputs, **options):
    starts = {"cu_seqlens_q": inputs.tensor([0, 9, 12]), "cu_seqlens_k": inputs.tensor([0, 20, 51])}
    tensors = {"q": coarse(inputs, 12, 2, 64), "k": coarse(inputs, 51, 1, 64), "v": coarse(inputs, 51, 1, 64)}
    return tensors | starts | {"max_seqlen_q": 9, "max_seqlen_k": 31, "return_softmax_lse": True} | options


def run_varlen(**arguments):
    return peers.flash_attention_3().flash_attn_varlen_func(**arguments, fa_version=3)[:2]


def paged_mla(inputs):
    return {
        "q": coarse(inputs, 3, 2, 64),
        "qv": coarse(inputs, 3, 2, 512),
        "cache": coarse(inputs, 24, 1, 1, 576),
        "page_table": inputs.permutation(24, torch.int32).view(2, 12),
        "cache_seqlens": inputs.tensor([12, 7]),
        "cu_seqlens_q": inputs.tensor([0, 2, 3]),
    }


def run_paged_mla(q, qv, cache, page_table, cache_seqlens, cu_seqlens_q):
    options = {"seqused_k": cache_seqlens, "q_v": qv, "block_table": page_table, "softmax_scale": 0.1, "causal": True}
    call = peers.flash_attention_3().flash_attn_varlen_func
    return call(q, cache[..., 512:], cache[..., :512], 2, cu_seqlens_q, 12, fa_version=3, **options)


def our_paged_mla(q, cache, **options):
    caches = cache[..., 512:], cache[..., :512]
    return flash_attn.flash_attn_with_kvcache(q, *caches, softmax_scale=0.1, causal=True, **options)


def sglang_sparse(name):
    return lambda **arguments: getattr(importlib.import_module("sgl_kernel.sparse_flash_attn"), name)(**arguments)


def converter(inputs, causal):
    verticals, slashes, queries, lengths, _ = lines(inputs, [900, 900], [500, 900], 2, (40, 12, 3)).values()
    sizes = {"context_size": 900, "block_size_M": 64, "block_size_N": 64, "causal": causal}
    return {
        "q_seqlens": queries,
        "kv_seqlens": lengths,
        "vertical_indexes": verticals,
        "slash_indexes": slashes,
    } | sizes


def up_to_the_counts(convert, **arguments):
    """What lies past them is not part of the result."""
    results = list(convert(**arguments))
    for counts, lists in (results[0], results[1]), (results[2], results[3]):
        lists.masked_fill_(torch.arange(lists.shape[3], device=lists.device) >= counts[..., None], 0)
    return results


def sparse(inputs, causal):
    """Two rows of queries, each with the block on its diagonal and some earlier columns."""
    index = {
        "block_count": [1, 1],
        "block_offset": [[64], [128]],
        "column_count": [3, 4],
        "column_index": [[2, 30, 63, 0], [0, 5, 70, 127]],
    }
    tensors = {name: coarse(inputs, 1, tokens, 1, 128) for name, tokens in (("q", 72), ("k", 136), ("v", 136))}
    lists = {name: inputs.tensor([[rows]]) for name, rows in index.items()}
    return tensors | lists | {"causal": causal, "return_softmax_lse": True}


def states(inputs):
    logs = inputs.normal(2, 3, 4, std=2, dtype=torch.float32)
    logs[0, 0, 1] = logs[1, 2, 3] = torch.inf
    return {"v_a": inputs.normal(3, 4, 32), "s_a": logs[0], "v_b": inputs.normal(3, 4, 32), "s_b": logs[1]}


RECORDINGS = [
    Recording("FlashMLA, two query tokens", mla, run_flash_mla, mla_attention, ("out", "lse"), WITH_LOGS),
    Recording("FA3, MLA", paged_mla, run_paged_mla, our_paged_mla, ("result",), TOLERANCES),
    *(
        Recording(
            f"FA3, varlen, {label}",
            partial(varlen, **options),
            run_varlen,
            lambda **arguments: flash_attn.flash_attn_varlen_func(**arguments)[:2],
            ("result",),
            WITH_LOGS,
        )
        for label, options in (("not causal", {}), ("window", {"window_size": [5, 2]}), ("causal", {"causal": True}))
    ),
    *(
        Recording(
            f"index, causal {causal}",
            partial(converter, causal=causal),
            partial(up_to_the_counts, sglang_sparse("convert_vertical_slash_indexes")),
            partial(up_to_the_counts, sparse_flash_attn.convert_vertical_slash_indexes),
            ("result",),
            EXACT,
        )
        for causal in (True, False)
    ),
    *(
        Recording(
            f"sparse attention, causal {causal}",
            partial(sparse, causal=causal),
            sglang_sparse("sparse_attn_func"),
            sparse_flash_attn.sparse_attn_func,
            ("result",),
            WITH_LOGS,
        )
        for causal in (True, False)
    ),
    Recording(
        "merge_state_v2",
        states,
        lambda **arguments: peers.sglang().merge_state_v2(**arguments),
        attention.merge_state_v2,
        ("result",),
        ONE_ROUNDING,
    ),
    Recording(
        "MLA cache write",
        partial(new_rows, tokens=3, padded=False),
        lambda **arguments: vllm_write(**arguments)(),
        write_mla_cache,
        ("cache",),
        EXACT,
    ),
    Recording(
        "MLA cache gather",
        partial(rows_to_gather, counts=[9, 0, 5], sizes=(32, 16), page_size=4, hostile=False),
        lambda **arguments: vllm_gather(**arguments)(),
        gather_mla_cache,
        ("out",),
        EXACT,
    ),
]
