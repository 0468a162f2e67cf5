import pytest
import torch
import torch.nn.functional as F
from catalogue_cases import assert_op_matches
from hypothesis import given
from hypothesis import strategies as st

from infernel import use_backend
from infernel.attention.sparse.op import sparse_attention
from infernel.compat._ops.extended import vertical_slash_index
from infernel.testing.catalogue import find_entry
from infernel.testing.inputs import Inputs
from infernel.testing.ops.sparse_attention import lines


def rows_of(device, queries, length, size, causal, verticals, slashes):
    """Each row's blocks and columns, for one head."""
    tensors = (
        torch.tensor(values, dtype=torch.int32, device=device)
        for values in ([[verticals]], [[slashes]], [queries], [length])
    )
    index = vertical_slash_index(*tensors, queries, causal=causal, block_size=size)
    rows = zip(*(tensor[0, 0].tolist() for tensor in index), strict=True)
    return [(starts[:blocks], columns[:count]) for blocks, starts, count, columns in rows]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            (16, 16, 4, True, [0, 5, 7, 13], [11, 2, 0]),
            [([0], []), ([2, 6], [0]), ([0, 6, 10], [5]), ([1, 10, 14], [0, 5, 7])],
        ),
        ((8, 12, 4, False, [0, 5, 11], [14, 6]), [([0, 6], [5, 11]), ([2, 10], [0])]),
        ((8, 8, 4, True, [1, 6], [6]), [([4], [1]), ([0], [])]),
        ((4, 4, 2, True, [1, 3], [2]), [([0], []), ([0], [])]),
        ((4, 4, 2, False, [1, 3], [2]), [([2], [1]), ([], [1, 3])]),
        ((4, 4, 2, True, [1, 3, 9], []), [([], [1]), ([], [1, 3])]),
    ],
)
def test_a_worked_index(arguments, expected, device):
    assert rows_of(device, *arguments) == expected


def test_any_lines_are_covered_once_and_alike_by_both_backends(kernel_device):
    @given(st.integers(1, 40), st.integers(0, 20), st.sets(st.integers(0, 70)), st.sets(st.integers(0, 70)))
    def check(queries, earlier, verticals, slashes):
        slashes = sorted(slashes | {0}, reverse=True)
        arguments = queries, queries + earlier, 4, True, sorted(verticals), slashes
        rows = rows_of(kernel_device, *arguments)
        with use_backend("torch"):
            assert rows == rows_of("cpu", *arguments)
        for query in range(queries):
            starts, columns = rows[query // 4]
            listed = [start + offset for start in starts for offset in range(4)] + columns
            wanted = verticals | {query + earlier - slash for slash in slashes}
            assert len(set(listed)) == len(listed)
            assert {key for key in wanted if 0 <= key <= query + earlier} <= set(listed)

    check()


def test_matches_dense_attention_and_reads_no_other_key(device):
    inputs, length, queries = Inputs(device, torch.float32), 700, 100
    index = vertical_slash_index(**lines(inputs, [length], [queries], 2, (70, 2, 3)))
    query, key, value = (inputs.normal(1, tokens, 2, 16) for tokens in (queries, length, length))
    listed = torch.zeros(2, 2, length + 64, dtype=torch.bool, device=device)
    for head, row in (0, 0), (0, 1), (1, 0), (1, 1):
        blocks, starts, count, columns = (tensor[0, head, row].tolist() for tensor in index)
        listed[head, row, [start + offset for start in starts[:blocks] for offset in range(64)] + columns[:count]] = (
            True
        )
    seen = listed.repeat_interleave(64, 1)[:, :queries, :length].tril(length - queries)
    expected = F.scaled_dot_product_attention(
        *(tensor.double().transpose(1, 2) for tensor in (query, key, value)), seen
    )
    unlisted = ~listed.any(1)[:, :length].T
    assert unlisted.sum() > length / 2
    key[0, unlisted] = value[0, unlisted] = torch.nan
    torch.testing.assert_close(sparse_attention(query, key, value, index), expected.transpose(1, 2).float())


@pytest.mark.gpu
def test_a_long_prompt():
    assert_op_matches("sparse_attention", find_entry("sparse_attention").benchmarks[0].make, torch.bfloat16, "cuda")


@pytest.mark.gpu
def test_the_index_of_a_long_prompt():
    arguments = lines(Inputs("cuda", torch.bfloat16), [32768, 20000], [32768, 9000], 4, (1000, 500, 100))
    with use_backend("torch"):
        expected = vertical_slash_index(**arguments)
    assert all(map(torch.equal, vertical_slash_index(**arguments), expected))
