"""No stride that follows the token count reaches a compile key. Run as a script, it checks that for an H100."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from batches import BATCHES, SIXTEEN_BITS, Batch, lengths, map_tensors, tensors_by_name
from catalogue_cases import assert_within
from operands import head_major
from processes import run_python

import infernel
from infernel.testing.ops.attention import paged_batch
from infernel.testing.ops.cache import E4M3
from infernel.testing.ops.mla import mla_batch

# In one size class. Triton specialises on a multiple of 16.
COUNTS = 49, 64
CACHES = {"key_cache", "value_cache", "cache", "sources", "destinations"}
# The layout of these is compiled in, or is part of a format.
FIXED = {
    "paged_attention": {"block_table"},
    # `packed_keys` has head-major ones.
    "varlen_attention": {"key", "value"},
    "mla_attention": {"block_table"},
    "partitioned_attention": {"block_table", "max_logits", "exp_sums", "partial_out"},
    "nvfp4_matmul": {"x", "x_scales"},
    "grouped_quantize_nvfp4": {"scales"},
    "grouped_nvfp4_matmul": {"x", "x_scales"},
}


def tokens_last(tensor):
    return tensor.movedim(0, -1).contiguous().movedim(-1, 0)


def with_lse(make, inputs, count, queries=None, **options):
    queries = None if queries is None else [queries] * count
    arguments = make(inputs, lengths(inputs, count, (300, 41)), queries, hostile=False, **options)
    return arguments | {"lse": inputs.poisoned(*arguments["out"].shape[:2], dtype=torch.float32)}


def packed_keys(inputs, count):
    caches = {name: head_major(inputs.normal(5 * count, 2, 24))[:, None] for name in ("key_cache", "value_cache")}
    batch = {"seq_lens": inputs.tensor([5] * count), "key_starts": inputs.tensor(range(0, 5 * count, 5))}
    return {"query": inputs.normal(count, 4, 24), "block_table": None, **caches, **batch}


def by_head(inputs, count, **options):
    return {"x": inputs.normal(count, 3, 40), **options}


def into_padded_rows(inputs, count, **options):
    """`out` keeps its layout, since it is a view of a buffer for the most tokens."""
    out = inputs.poisoned(3, COUNTS[-1], 40, dtype=E4M3).transpose(0, 1)[:count]
    return by_head(inputs, count, out=out, **options)


def per_tensor(inputs, count):
    return into_padded_rows(inputs, count, scale=inputs.tensor([0.01], torch.float32), update_scale=False)


# What the batches lack: a log-sum-exp, packed keys, and heads for the ops that take any leading dimensions.
MORE = [
    Batch(infernel.paged_attention, partial(with_lse, paged_batch, heads=(4, 2)), variant="lse"),
    Batch(infernel.paged_attention, packed_keys, variant="packed"),
    Batch(infernel.mla_attention, partial(with_lse, mla_batch, heads=6, sizes=(64, 32)), variant="lse"),
    Batch(infernel.rms_norm, lambda inputs, count: by_head(inputs, count, weight=inputs.normal(40)), variant="heads"),
    Batch(infernel.gated_activation, by_head, variant="heads"),
    Batch(infernel.quantize, by_head, variant="heads"),
    Batch(infernel.convert_fp8, partial(into_padded_rows, dtype=E4M3), variant="heads"),
    Batch(infernel.quantize_per_tensor, per_tensor, variant="heads"),
]
HOPPERS = [
    Batch(infernel.paged_attention, partial(with_lse, paged_batch, queries=40, size=128), SIXTEEN_BITS, variant="sm90"),
    Batch(
        infernel.mla_attention, partial(with_lse, mla_batch, heads=64, sizes=(512, 64)), SIXTEEN_BITS, variant="sm90"
    ),
]


def with_views(batch, device, count, view):
    """The batch's arguments, with each dense tensor that has a row for each token stored by `view`."""
    arguments, fixed = batch.arguments(device, count), CACHES | FIXED.get(batch.entry.name, set())
    fewer = tensors_by_name(batch.arguments("meta", 2))
    grows = {
        id(tensor)
        for name, tensor in tensors_by_name(arguments).items()
        if tensor.ndim > 1 and len(tensor) != len(fewer[name]) and name.partition("[")[0] not in fixed
        if tensor.stride(0) >= tensor.stride(1)
    }
    return map_tensors(lambda tensor: view(tensor) if id(tensor) in grows else tensor, arguments)


def test_no_view_puts_the_token_count_in_a_compile_key():
    pytest.importorskip("triton")
    run_python(__file__)


@pytest.mark.parametrize(
    "batch", [*MORE, *(pytest.param(b, marks=pytest.mark.gpu) for b in HOPPERS)], ids=lambda batch: batch.name
)
def test_head_major_views_match_the_reference(batch, kernel_device):
    """`test_hard_inputs` gives the other batches such strides."""
    found = []
    for backend in "triton", "float64":
        arguments = with_views(batch, kernel_device, 3, head_major)
        with infernel.use_backend(backend):
            found.append(tensors_by_name(arguments, batch.function(**arguments)))
    assert_within(*found, batch.entry.tolerances)


def compiles_anew(batch, view):
    calls = [partial(batch.function, **with_views(batch, "meta", count, view)) for count in COUNTS]
    return [infernel.warm_up(call) for call in calls][-1]


if __name__ == "__main__":
    import triton.compiler

    from infernel.testing.cross_compile import TARGETS, pretending

    # Triton still makes and looks up its keys.
    triton.compiler.compile = lambda *_, **__: SimpleNamespace()
    with pretending(TARGETS["sm_90"]):
        cases = [(batch, view) for batch in BATCHES + MORE + HOPPERS for view in (head_major, tokens_last)]
        faults = [f"{batch.name}: {view.__name__}" for batch, view in cases if compiles_anew(batch, view)]
    sys.exit("\n".join(faults) or None)
