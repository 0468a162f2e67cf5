"""Checked mode, over the catalogue: every index tensor has bounds, and they are neither too wide nor too narrow."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from catalogue_cases import BEST_DEVICE, assert_identical, calls_of, every_entry
from tiny_models import CONFIGS, tiny_model

import infernel
from infernel.compat._ops import extended
from infernel.models.checkpoint import decoder_from
from infernel.models.decode_loop import DecodeLoop, Sampling, prefill
from infernel.runtime.bounds import check_bounds
from infernel.runtime.checks import INDICES
from infernel.testing.compare import touched_memory
from infernel.testing.inputs import Inputs
from infernel.testing.ops.attention import paged_batch
from infernel.testing.ops.cache import cache_write
from infernel.testing.ops.moe_gemms import layer

# Some samples show that an op skips such values. Checked mode reports them.
OUT_OF_RANGE_ON_PURPOSE = {
    "advance_step": {"seq_lens"},
    "apply_token_bitmask": {"rows"},
    "build_tree": {"selected"},
    "combine_rows": {"slots"},
    "copy_blocks": {"source_ids", "destination_ids"},
    "gather_cos_sin": {"seq_lens"},
    "gather_mla_cache": {"key_starts", "block_table"},
    "gather_rows": {"index"},
    "gptq_matmul": {"permutation", "groups"},
    "grouped_matmul": {"offsets"},
    "matmul_and_rope": {"slots"},
    "pack_bits": {"starts", "out_starts"},
    "process_logits": {"requests", "allowed_tokens", "banned_tokens", "banned_lens", "bias_tokens"},
    "rope_and_write_cache": {"slots", "seq_lens"},
    "sample": {"requests"},
    "sample_probs": {"rows"},
    "sparse_attention": {"block_counts", "column_counts"},
    "top_logprobs": {"tokens"},
    "verify_tree_greedy": {"node_index", "first_child"},
    "verify_tree_sampling": {"node_index", "first_child", "candidates"},
    "vertical_slash_index": {"vertical_counts"},
    "write_cache": {"slots", "seq_lens"},
    "write_mla_cache": {"slots"},
}


def sample_calls(entry):
    for sample in entry.samples:
        yield from calls_of(partial(entry.function, **sample.make(Inputs("cpu", sample.dtypes[0]))))


def faults(call):
    """The arguments that are out of range."""
    names = set()
    for bound in call.bounds():
        try:
            check_bounds("", [bound])
        except ValueError:
            names.add(bound.name)
    return names


@every_entry
def test_every_index_tensor_is_bounded_or_declared_safe(entry):
    indices, caught = set(), set()
    for call in sample_calls(entry):
        for name, tensor in call.tensors():
            if tensor.dtype in INDICES and name not in (*call.writes, *call.unbounded):
                indices.add(name)
                wild = (replace(call, **{name: torch.full_like(tensor, value)}) for value in (2**30, -(2**30)))
                caught |= {name} & set().union(*map(faults, wild))
    assert caught == indices


@every_entry
def test_only_the_samples_wild_values_are_reported(entry):
    assert set().union(*map(faults, sample_calls(entry))) == OUT_OF_RANGE_ON_PURPOSE.get(entry.name, set())


@every_entry
def test_a_wild_value_is_named_or_harmless_and_nothing_is_written(entry):
    """PyTorch checks its indices, so a value that the mode wrongly lets through raises another error."""
    for sample in entry.samples[:3]:
        make = partial(sample.make, Inputs("cpu", sample.dtypes[0]))
        for name in [name for name, value in make().items() if getattr(value, "dtype", None) in INDICES]:
            for wild in 2**20, -(2**20):
                arguments = make()
                arguments[name].fill_(wild)
                before = {name: memory.clone() for name, memory in touched_memory(arguments, None).items()}
                try:
                    with infernel.set_mode(check=True):
                        entry.function(**arguments)
                    continue
                except ValueError as error:
                    message = str(error)
                assert re.match(rf"\w*{entry.name}: \w+\[[\d, ]+\] must be .*, got -?\d+$", message)
                assert_identical(touched_memory(arguments, None), before)


def attention(**options):
    """Sequences of 33 and 48 keys in 7 blocks of 16, with a table of 4 columns."""
    return infernel.paged_attention, lambda inputs: paged_batch(inputs, [33, 48], **options)


def rope(inputs):
    indices = {"positions": inputs.tensor([0, 5]), "offsets": inputs.tensor([2, 2])}
    return {"query": inputs.normal(2, 1, 8), "key": None, "cos_sin": inputs.normal(10, 8), **indices}


@pytest.mark.parametrize(
    ("op", "make", "name", "index", "last_right", "first_wrong"),
    [
        (*attention(), "block_table", (0, 2), 6, 7),
        (*attention(), "block_table", (1, 0), 0, -1),
        (*attention(window=17), "block_table", (1, 1), 6, 7),
        (*attention(hostile=False), "seq_lens", (1,), 48, 49),
        (*attention(), "seq_lens", (0,), 0, -1),
        (*attention(queries=[3, 4]), "query_starts", (2,), 7, 8),
        (*attention(queries=[3, 4]), "query_starts", (2,), 3, 2),
        (infernel.write_cache, partial(cache_write, hostile=False), "slots", (20,), 111, 112),
        (infernel.fused_moe, partial(layer, kind="float", tokens=3, top_k=2, sizes=(5, 16, 16)), "ids", (2, 1), 4, 5),
        (extended.apply_rope, rope, "positions", (1,), 0, -1),
        (extended.apply_rope, rope, "offsets", (1,), 4, 5),
    ],
)
def test_the_first_wrong_value_is_named(op, make, name, index, last_right, first_wrong, device):
    arguments = make(Inputs(device, torch.float16))
    arguments[name][index] = last_right
    op(**arguments)  # The mode must not be lost on a call that is already prepared.
    with infernel.set_mode(check=True):
        op(**arguments)
        arguments[name][index] = first_wrong
        with pytest.raises(ValueError, match=re.escape(f"{op.__name__}: {name}{list(index)} must be")) as raised:
            op(**arguments)
    assert str(raised.value).endswith(f"got {first_wrong}")


def test_when_off_no_value_is_looked_at(monkeypatch):
    arguments = cache_write(Inputs("cpu", torch.float16), hostile=False)
    with infernel.set_mode(check=True):
        infernel.write_cache(**arguments)
    monkeypatch.setattr("infernel.runtime.call_cache.check_values", lambda *_: pytest.fail("a value was checked"))
    with infernel.set_mode(check=False):
        infernel.write_cache(**arguments)


def test_compiled_code_is_checked_too():
    arguments = cache_write(Inputs("cpu", torch.float16))
    with infernel.set_mode(check=True), pytest.raises(ValueError, match=r"slots\[19\]"):
        torch.compile(infernel.write_cache, fullgraph=True, backend="aot_eager")(**arguments)


@pytest.mark.parametrize("model_type", CONFIGS)
def test_a_model_passes(model_type):
    decoder = decoder_from(tiny_model(model_type), torch.device(BEST_DEVICE))
    cache = decoder.allocate_cache([48, 16])
    with infernel.set_mode(check=True):
        loop = DecodeLoop(decoder, cache, [45, 2], prefill(decoder, cache, [[1] * 45, [2, 3]], 20), Sampling())
        loop.step()
        loop.step()
        cache.block_table[1, 0] = 4
        with pytest.raises(ValueError, match=r"slots\[1\] must be at most 63"):
            loop.step()


@pytest.mark.gpu
def test_a_graph_can_be_captured():
    arguments = paged_batch(Inputs("cuda", torch.float16), [33, 48])
    with infernel.set_mode(check=True):
        expected = infernel.paged_attention(**arguments).clone()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = infernel.paged_attention(**arguments)
    out.zero_()
    graph.replay()
    assert torch.equal(out, expected)


def test_the_environment_turns_it_on():
    program = "import infernel, torch; infernel.sample_probs(torch.ones(2, 5), rows=torch.tensor([0, 2]))"
    environment = os.environ | {"INFERNEL_CHECK": "1"}
    run = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert "sample_probs: rows[1] must be at most 1" in run.stderr
