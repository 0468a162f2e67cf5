"""A call of each op for any number of requests, for the tests of what must hold as a batch changes.

Another seed gives other values and other lengths, in tensors of the same shapes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from operands import dense_operands

import infernel
from infernel.compat._ops.cos_sin import gather_cos_sin
from infernel.compat._ops.pack_bits import pack_bits
from infernel.compat._ops.partitioned import partitioned_attention
from infernel.testing.catalogue import find_entry
from infernel.testing.entry import Arguments
from infernel.testing.inputs import Inputs
from infernel.testing.ops import fused, gemm, moe_gemms, speculative
from infernel.testing.ops.attention import packed_sequences, paged_batch, partitioned_batch
from infernel.testing.ops.attention_states import lightning_step, two_results
from infernel.testing.ops.cache import E4M3, cache_write
from infernel.testing.ops.logits import every_option, scored_tokens
from infernel.testing.ops.mla import mla_batch, new_rows, rows_to_gather
from infernel.testing.ops.moe_routing import DEEPSEEK, random_ids
from infernel.testing.ops.quantizers import awq_weight
from infernel.testing.ops.recurrent import conv_batch, delta_batch
from infernel.testing.ops.rope import qwen3_5_write
from infernel.testing.ops.sampling import random_bitmask, random_probs
from infernel.testing.ops.sparse_attention import lines, sparse_batch

SIXTEEN_BITS = torch.bfloat16, torch.float16
FP32 = (torch.float32,)
EXPERT = {"n": 72, "k": 192}


@dataclass(frozen=True)
class Batch:
    function: Callable
    make: Callable[[Inputs, int], Arguments]
    dtypes: tuple[torch.dtype, ...] = (*SIXTEEN_BITS, *FP32)
    by_row: bool = True
    """Whether a request is one row of each tensor that grows, and can be cut out as such."""
    variant: str = ""

    @property
    def name(self):
        return f"{self.function.__name__} {self.variant}".strip()

    @property
    def entry(self):
        return find_entry(self.function.__name__)

    def arguments(self, device, count, seed=0):
        return self.make(Inputs(device, self.dtypes[0], seed), count)


def lengths(inputs, count, cycle=(150, 3, 41)):
    """The last is the longest at seed 0, and the seed rotates them."""
    values = [cycle[index % len(cycle)] for index in reversed(range(count))]
    return values[inputs.seed % count :] + values[: inputs.seed % count]


def _norm(inputs, count):
    return {"x": inputs.normal(count, 1000), "weight": inputs.normal(1000), "residual": inputs.normal(count, 1000)}


def _rows(inputs, count, **options):
    return {"x": inputs.normal(count, 640), **options}


def _per_tensor(inputs, count):
    return _rows(inputs, count, scale=inputs.tensor([0.01], torch.float32), update_scale=False)


def _nvfp4(inputs, count):
    return _rows(inputs, count, global_scale=inputs.tensor(37.3, torch.float32))


def _rope(inputs, count):
    heads = {"query": inputs.normal(count, 6, 64), "key": inputs.normal(count, 2, 64)}
    return heads | {"cos_sin": inputs.normal(151, 64, std=0.5), "positions": inputs.tensor(lengths(inputs, count))}


def _write(inputs, count):
    return cache_write(inputs, count, (count + 1, 4, 2, 64), hostile=False)


def _qwen3_5_write(inputs, count):
    arguments = qwen3_5_write(inputs, tokens=count, shape=(count + 1, 4, 2, 96), hostile=False)
    return arguments | {"cos_sin": inputs.normal(50, 64, std=0.5), "positions": arguments["positions"] % 50}


def _gather_cos_sin(inputs, count):
    tables = {name: inputs.normal(150, 36) for name in ("cos_table", "sin_table")}
    results = {name: inputs.poisoned(count, 36) for name in ("cos", "sin")}
    return tables | results | {"seq_lens": inputs.tensor(lengths(inputs, count)), "prompts": False}


def _step(inputs, count):
    return {
        **{name: inputs.permutation(count) for name in ("sampled", "tokens", "positions", "slots")},
        "seq_lens": inputs.tensor(lengths(inputs, count)),
        "block_table": inputs.permutation(10 * count, torch.int32).view(count, 10),
        "page_size": 16,
    }


def _copy(inputs, count):
    pools = {side: [inputs.normal(count + 1, 4, 24)] for side in ("sources", "destinations")}
    return pools | {name: inputs.permutation(count + 1)[:count] for name in ("source_ids", "destination_ids")}


def _attention(make, inputs, count, **options):
    return make(inputs, lengths(inputs, count), hostile=False, **options)


def _packed(inputs, count):
    return packed_sequences(inputs, lengths(inputs, count, (3, 2, 1)))


def _prefill(inputs, count):
    return _attention(paged_batch, inputs, count, queries=lengths(inputs, count, (9, 3, 1)), heads=(4, 1))


def _pooled(make, cycle=None, **options):
    """The pool is never as long as the batch, so that no test takes it for a tensor of rows."""
    return lambda inputs, count: make(inputs, lengths(inputs, count, cycle) if cycle else count, **options)


def _sparse(inputs, count):
    arguments = sparse_batch(inputs, [70] * count, [5] * count, heads=(2, 1), sizes=(16, 16), listed=(1, 9))
    return arguments | {"seq_lens": inputs.tensor(lengths(inputs, count, (70, 9, 41)))}


def _lines(inputs, count):
    return lines(inputs, lengths(inputs, count), [3] * count, 2, (9, 4, 1))


def _draws(inputs, count):
    return {"top_k": 40, "top_p": 0.9, "seed": inputs.permutation(count), "offset": inputs.permutation(count)}


def _logits(inputs, count):
    logprobs = inputs.poisoned(count, dtype=torch.float32)
    return {"logits": inputs.normal(count, 4100, std=3), "logprobs": logprobs, **_draws(inputs, count)}


def _logits_by_request(inputs, count):
    settings = {"temperature": inputs.normal(4).exp(), "seed": inputs.permutation(4)}
    return {"logits": inputs.normal(count, 300), "requests": inputs.permutation(count) % 4, **settings}


def _to_process(inputs, count):
    requests = inputs.permutation(count + 5)[:count] % 6
    return {"logits": inputs.normal(count, 500), "requests": requests, **every_option(inputs, 6, 500, 40)}


def _probs(inputs, count):
    return {"probs": random_probs(inputs, count, 4100), "top_k": 40, "top_p": 0.9}


def _masked(inputs, count):
    return {"logits": inputs.normal(count, 500), "bitmask": random_bitmask(inputs, count, 16)}


def _gemm(make, **options):
    """Deep enough for K to be split."""
    return lambda inputs, count: make(inputs, (count, 64, 1024), **options)


def _fused(make, k, inputs, count):
    return make(inputs, (count, 96, k))


def _projection_and_rope(inputs, count):
    arguments = _rope(inputs, count) | _write(inputs, count) | fused.projection(inputs, (count, 6 * 64, 192))
    return {name: value for name, value in arguments.items() if name not in ("query", "key", "value")}


def _trees(make, **options):
    return lambda inputs, count: make(inputs, count, speculative.USUAL, **options)


def _route(inputs, count):
    return {"logits": inputs.normal(count, 64), "top_k": 6, "bias": inputs.normal(64), **DEEPSEEK}


def _sort(inputs, count):
    return {"ids": random_ids(inputs, count, 4, 11), "expert_count": 11, "block_size": 16}


def _gather(inputs, count):
    return {"x": inputs.normal(50, 72), "index": inputs.permutation(50 * count)[:count] // count}


def _combine(inputs, count):
    return {"x": inputs.normal(50, 72), "slots": random_ids(inputs, count, 4, 50), "weights": inputs.normal(count, 4)}


def _grouped(make, **options):
    """Four experts share the rows, and the seed says how."""

    def arguments(inputs, count):
        shares = [count // 3, 0, count - count // 3, 0]
        return make(inputs, counts=shares[inputs.seed % 4 :] + shares[: inputs.seed % 4], spare=0, **options)

    return arguments


def _layer(kind, make=moe_gemms.layer):
    return lambda inputs, count: make(inputs, kind, count, 2, (4, 128, 128))


BATCHES = [
    Batch(infernel.rms_norm, _norm),
    Batch(infernel.gated_activation, _rows),
    Batch(infernel.apply_rope, _rope),
    Batch(infernel.rope_and_write_cache, lambda inputs, count: _rope(inputs, count) | _write(inputs, count)),
    Batch(infernel.rope_and_write_cache, _qwen3_5_write, by_row=False, variant="QK norm, M-RoPE"),
    Batch(gather_cos_sin, _gather_cos_sin),
    Batch(infernel.write_cache, _write),
    Batch(infernel.advance_step, _step),
    Batch(infernel.copy_blocks, _copy),
    Batch(infernel.paged_attention, partial(_attention, paged_batch, heads=(4, 1))),
    Batch(infernel.paged_attention, _prefill, by_row=False, variant="prefill"),
    Batch(infernel.varlen_attention, _packed, by_row=False),
    Batch(partitioned_attention, partial(_attention, partitioned_batch, heads=(4, 1))),
    Batch(infernel.merge_attention, lambda inputs, count: two_results(inputs, (count, 3, 48))),
    Batch(infernel.lightning_attention, lambda inputs, count: lightning_step(inputs, (count, 2, 32, 48))),
    Batch(infernel.gated_delta_rule, _pooled(delta_batch, heads=(1, 2))),
    Batch(infernel.gated_delta_rule, _pooled(delta_batch, (9, 1, 3), heads=(1, 2)), by_row=False, variant="prefill"),
    Batch(
        infernel.gated_delta_rule,
        _pooled(delta_batch, (9, 1, 3), heads=(1, 1), sizes=(128, 128)),
        (torch.bfloat16,),
        by_row=False,
        variant="prefill of 128",
    ),
    Batch(infernel.causal_conv1d, _pooled(conv_batch)),
    Batch(infernel.causal_conv1d, _pooled(conv_batch, (33, 1, 2)), by_row=False, variant="prefill"),
    Batch(infernel.mla_attention, partial(_attention, mla_batch, heads=6, sizes=(64, 32))),
    Batch(infernel.write_mla_cache, partial(new_rows, sizes=(64, 32), padded=False)),
    Batch(infernel.gather_mla_cache, partial(_attention, rows_to_gather, sizes=(64, 32)), by_row=False),
    Batch(infernel.sparse_attention, _sparse),
    Batch(infernel.vertical_slash_index, _lines),
    Batch(infernel.convert_fp8, partial(_rows, dtype=E4M3)),
    Batch(infernel.quantize, partial(_rows, dtype=E4M3, group_size=128)),
    Batch(infernel.quantize_per_tensor, _per_tensor),
    Batch(infernel.quantize_nvfp4, _nvfp4, by_row=False),
    Batch(infernel.rms_norm_and_quantize, _norm),
    Batch(infernel.gated_activation_and_quantize, _rows),
    Batch(infernel.dequantize_awq, lambda inputs, count: awq_weight(inputs, 64, 72, 32), by_row=False),
    Batch(infernel.scaled_matmul, _gemm(gemm.scaled_gemm, bias=True)),
    Batch(infernel.scaled_matmul, _gemm(dense_operands), SIXTEEN_BITS, variant="dense"),
    Batch(infernel.block_scaled_matmul, _gemm(gemm.block_scaled_gemm)),
    Batch(infernel.nvfp4_matmul, _gemm(gemm.nvfp4_gemm), by_row=False),
    Batch(infernel.gptq_matmul, _gemm(gemm.gptq_gemm, shuffled=True), SIXTEEN_BITS),
    Batch(infernel.awq_matmul, _gemm(gemm.awq_gemm), SIXTEEN_BITS),
    Batch(infernel.qserve_matmul, _gemm(gemm.qserve_gemm), SIXTEEN_BITS),
    Batch(infernel.matmul_and_activation, partial(_fused, fused.gated_projection, 192), SIXTEEN_BITS),
    Batch(infernel.matmul_and_rms_norm, partial(_fused, fused.normed_projection, 1024), SIXTEEN_BITS),
    Batch(infernel.matmul_and_rope, _projection_and_rope, SIXTEEN_BITS),
    Batch(infernel.route_tokens, _route),
    Batch(infernel.sort_by_expert, _sort, FP32, by_row=False),
    Batch(infernel.gather_rows, _gather),
    Batch(infernel.combine_rows, _combine),
    Batch(infernel.grouped_matmul, _grouped(moe_gemms.grouped_gemm, kind="float", **EXPERT), by_row=False),
    Batch(infernel.grouped_quantize_nvfp4, _grouped(moe_gemms.nvfp4_rows, width=80), by_row=False),
    Batch(infernel.grouped_nvfp4_matmul, _grouped(moe_gemms.nvfp4_gemm, **EXPERT), by_row=False),
    Batch(infernel.fused_moe, _layer("float")),
    Batch(infernel.fused_moe, _layer("fp8 blocks"), SIXTEEN_BITS, variant="fp8"),
    Batch(infernel.fused_moe, _layer("4 bits"), SIXTEEN_BITS, variant="int4"),
    Batch(infernel.fused_moe, _layer("MXFP4", moe_gemms.gpt_oss_layer), (torch.bfloat16,), variant="gpt-oss"),
    Batch(infernel.process_logits, _to_process),
    Batch(infernel.top_logprobs, lambda inputs, count: scored_tokens(inputs, (count, 4200), 5)),
    Batch(infernel.sample, _logits_by_request, FP32, variant="by request"),
    Batch(infernel.sample, _logits, FP32),
    Batch(infernel.sample_probs, lambda inputs, count: _probs(inputs, count) | _draws(inputs, count), FP32),
    Batch(infernel.renormalize_probs, _probs, FP32),
    Batch(infernel.apply_token_bitmask, _masked),
    Batch(infernel.build_tree, _trees(speculative.tree_to_build), FP32, by_row=False),
    Batch(infernel.verify_tree_greedy, _trees(speculative.greedy_walk), FP32, by_row=False),
    Batch(infernel.verify_tree_sampling, _trees(speculative.sampled_walk, width=300), FP32, by_row=False),
    Batch(pack_bits, lambda inputs, count: speculative.segments(inputs, lengths(inputs, count)), by_row=False),
]


def batches(wanted=lambda batch: True):
    """Parametrizes a test by each batch that is wanted."""
    return pytest.mark.parametrize("batch", [*filter(wanted, BATCHES)], ids=lambda batch: batch.name)


def map_tensors(function, arguments):
    """New arguments, also inside lists and tuples. A tensor that is passed twice stays one."""
    done = {}

    def visit(value):
        if isinstance(value, list) or hasattr(value, "_make"):
            return getattr(value, "_make", list)(map(visit, value))
        if isinstance(value, torch.Tensor) and id(value) not in done:
            done[id(value)] = function(value)
        return done.get(id(value), value)

    return {name: visit(value) for name, value in arguments.items()}


def tensors_by_name(arguments, result=None):
    """The tensors themselves, where `touched_memory` gives their storage."""
    return {
        f"{name}[{index}]": item
        for name, value in (arguments | {"result": result}).items()
        for index, item in enumerate(value if isinstance(value, list | tuple) else [value])
        if isinstance(item, torch.Tensor)
    }
