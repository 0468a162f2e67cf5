import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from catalogue_cases import H100, assert_op_matches, launches_of
from hypothesis import given
from hypothesis import strategies as st

from infernel import paged_attention, use_backend
from infernel.attention.tuning import ListConfig
from infernel.runtime.backend import overriding
from infernel.testing.inputs import Inputs
from infernel.testing.ops.attention import paged_batch
from infernel.testing.ops.cache import E4M3


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 21.4098),
        ({"alibi_slopes": [0.5]}, 38.1545),
        ({"alibi_slopes": [0.5], "sqrt_alibi": True}, 29.6787),
        ({"softcap": 2}, 26.8727),
        ({"window": 3}, 48.0178),
        ({"alibi_slopes": [0.5], "sqrt_alibi": True, "softcap": 2, "window": 3}, 48.1483),
        ({"window": 1, "sinks": [2.0]}, 25.0),
    ],
)
def test_a_worked_example(options, expected, device):
    with device:
        keys, values = torch.tensor([[3.0, 1, -1, 0, 2], [10, 20, 30, 40, 50]]).view(2, 1, 5, 1, 1)
        options = {name: torch.tensor(value) if isinstance(value, list) else value for name, value in options.items()}
        batch = torch.tensor([[[2.0]]]), keys, values, torch.tensor([[0]]), torch.tensor([5])
    assert paged_attention(*batch, scale=0.5, **options).item() == pytest.approx(expected, abs=1e-4)


def test_a_mixed_batch_matches_pytorchs_dense_attention(device):
    lengths, queries = [70, 300, 9], [40, 1, 9]
    batch = paged_batch(Inputs(device, torch.float32), lengths, queries, heads=(6, 2), size=32)
    out = paged_attention(**batch)
    pieces = (tensor.split(queries) for tensor in (batch["query"], out, batch["lse"]))
    for row, length, query, result, lse in zip(batch["block_table"], lengths, *pieces, strict=True):
        blocks = row[: math.ceil(length / 16)]
        key, value = (
            batch[name][blocks].flatten(0, 1)[:length].repeat_interleave(3, 1) for name in ("key_cache", "value_cache")
        )
        query, key, value = (tensor.transpose(0, 1).double() for tensor in (query, key, value))
        seen = torch.ones(len(result), length, dtype=torch.bool, device=device).tril(length - len(result))
        expected = F.scaled_dot_product_attention(query, key, value, seen)
        expected_lse = (query @ key.mT / 32**0.5).masked_fill(~seen, -torch.inf).logsumexp(-1)
        torch.testing.assert_close(result, expected.transpose(0, 1).float())
        torch.testing.assert_close(lse, expected_lse.T.float())


@pytest.mark.parametrize("layout", ["NHD", "HND", "TRANSPOSED"])
def test_a_small_decode_matches_one_that_is_padded_and_masked(layout):
    batch = paged_batch(Inputs("cpu", torch.float32), [5, 300, 0, 16, 1], layouts=(layout, layout))
    batch["seq_lens"][4] = -20
    padded = paged_attention(**batch).clone()
    # Without `lse`, PyTorch takes so few sequences one by one.
    torch.testing.assert_close(paged_attention(**batch | {"lse": None, "out": None}), padded)


def test_an_empty_sequence_gives_zeros_and_minus_infinity(device):
    batch = paged_batch(Inputs(device, torch.float16), [5, 9, 3, 0], page_size=4)
    out = paged_attention(**batch)
    assert out[:3].isfinite().all()
    assert not out[3].any()
    assert (batch["lse"][3] == -torch.inf).all()


def test_rows_that_no_sequence_owns_are_not_written(device):
    batch = paged_batch(Inputs(device, torch.float16), [20, 8], [5, 6])
    batch["query_starts"][-1] = 8
    out = paged_attention(**batch)
    assert out[:8].isfinite().all()
    assert out[8:].isnan().all()


def test_a_bf16_query_beyond_fp16s_range_works_with_an_fp8_cache(device):
    batch = paged_batch(Inputs(device, torch.bfloat16), [100], fp8=torch.float8_e4m3fn)
    expected = paged_attention(**batch).clone()
    for factor in 2.0**40, 2.0**-40:
        batch["out"].fill_(torch.nan)
        out = paged_attention(**batch | {"query": batch["query"] * factor, "scale": 0.125 / factor})
        torch.testing.assert_close(out, expected, atol=0, rtol=0)


def assert_kernel_matches(device, dtype, *arguments, **options):
    assert_op_matches("paged_attention", lambda inputs: paged_batch(inputs, *arguments, **options), dtype, device)


def test_a_batch_of_several_launches(kernel_device):
    backend = overriding("paged_attention", "portable", max_sequences=4)
    lengths, queries = [3, 600, 0, 40, 17, 700, 2, 90, 300], [3, 1, 0, 4, 1, 2, 2, 0, 1]
    for counts in None, queries:
        make = partial(paged_batch, lengths=lengths, queries=counts, heads=(2, 1), size=16)
        with use_backend(backend):
            launches = launches_of(partial(paged_attention, **make(Inputs("meta", torch.float16))), H100)
        assert [launch.arguments["first"] for launch in launches] == [0, 0, 3, 3, 6, 6]
        assert_op_matches("paged_attention", make, torch.float16, kernel_device, backend)


def test_a_batch_of_several_work_lists(kernel_device):
    backend = overriding("paged_attention", "portable", schedule=ListConfig(narrow_rows=16, max_sequences=4))
    lengths, queries = [3, 600, 0, 40, 17, 700, 2, 90, 300], [3, 1, 0, 29, 1, 2, 2, 0, 1]
    make = partial(paged_batch, lengths=lengths, queries=queries, heads=(2, 1), size=16)
    with use_backend(backend):
        launches = launches_of(partial(paged_attention, **make(Inputs("meta", torch.float16))), H100)
    assert [launch.kernel.__name__ for launch in launches].count("list_work_kernel") == 3
    assert_op_matches("paged_attention", make, torch.float16, kernel_device, backend)


@pytest.mark.parametrize("window", [None, 37])
def test_any_lengths(window, kernel_device):
    @given(st.lists(st.tuples(st.integers(0, 500), st.integers(0, 12)), min_size=1, max_size=4))
    def check(sequences):
        lengths, queries = zip(*sequences, strict=True)
        assert_kernel_matches(kernel_device, torch.float16, lengths, queries, heads=(3, 1), size=16, window=window)

    check()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("lengths", "queries", "options"),
    [
        ([32768] + [512] * 63, None, {}),
        ([(37 * index) % 900 for index in range(700)], None, {}),
        ([20000, 4000, 77], None, {"layouts": ("SPLIT", "TRANSPOSED")}),
        ([9000, 3000, 130], None, {"fp8": torch.float8_e4m3fn}),
        ([3000, 20000, 1024, 7], [3000, 1, 300, 7], {}),
        ([30000], [100], {}),
    ],
)
def test_production_sizes(lengths, queries, options):
    assert_kernel_matches("cuda", torch.bfloat16, lengths, queries, heads=(32, 8), size=128, **options)


@pytest.mark.gpu
def test_a_graph_follows_new_lengths():
    batch = paged_batch(Inputs("cuda", torch.float16), [4000] * 3, hostile=False)
    paged_attention(**batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        paged_attention(**batch)
    batch["seq_lens"].copy_(torch.tensor([3, 3999, 0]))
    graph.replay()
    with use_backend("float64"):
        expected = paged_attention(**batch | {"out": None})
    torch.testing.assert_close(batch["out"], expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"query": torch.zeros(2, 7, 64)}, "query"),
        ({"query": torch.zeros(2, 8, 32)}, "query"),
        ({"seq_lens": torch.zeros(3, dtype=torch.int32)}, "seq_lens"),
        ({"value_cache": torch.zeros(4, 8, 2, 64)}, "value_cache"),
        ({"sinks": torch.zeros(2)}, "sinks"),
        ({"window": 0}, "window"),
        ({"softcap": -1.0}, "softcap"),
        ({"key_scale": torch.ones(3)}, "key_scale"),
        ({"block_table": torch.zeros(2, 3, dtype=torch.int32, device="meta")}, "block_table"),
        ({"out": torch.zeros(1, 8, 64).expand(2, -1, -1)}, "out"),
    ],
)
def test_a_bad_argument_is_named(change, named):
    with pytest.raises(ValueError, match=f"^{named} must"):
        paged_attention(**paged_batch(Inputs("cpu", torch.float32), [20, 8]) | change)


def test_an_fp8_query_gives_bf16_and_a_log_sum_exp_good_to_12_bits(kernel_device):
    arguments = paged_batch(Inputs(kernel_device, torch.bfloat16), [300, 9], [40, 1], fp8=E4M3, fp8_query=True)
    logs = torch.empty(2, 41, 8, device=kernel_device)
    for backend, lse in zip(("triton", "float64"), logs, strict=True):
        with use_backend(backend):
            assert paged_attention(**arguments | {"out": None, "lse": lse}).dtype == torch.bfloat16
    torch.testing.assert_close(*logs, atol=2**-12, rtol=2**-12)
    with pytest.raises(ValueError, match="query must be fp8 only in key_cache's dtype"):
        paged_attention(**arguments | {"query": arguments["query"].to(torch.float8_e5m2)})
