"""The options of `paged_attention` that change which keys a query sees, against dense attention."""

from itertools import accumulate

import pytest
import torch
from catalogue_cases import calls_of

from infernel import BlockSparsity, paged_attention, use_backend, varlen_attention
from infernel.attention.paged.reference import score
from infernel.testing.inputs import Inputs
from infernel.testing.ops.attention import packed_sequences, paged_batch


def assert_dense(batch, lengths, queries, visible):
    """`visible(rows, position, key)` gets a sequence's query rows, their positions as a column, and its keys."""
    table, caches = batch["block_table"], (batch["key_cache"], batch["value_cache"])
    page_size, group = caches[0].shape[1], batch["query"].shape[1] // caches[0].shape[2]
    for sequence, (length, count, stop) in enumerate(zip(lengths, queries, accumulate(queries), strict=True)):
        rows, key = (torch.arange(*span, device=table.device) for span in ((stop - count, stop), (0, length)))
        keys, values = (
            cache[table[sequence, key // page_size], key % page_size].double().repeat_interleave(group, 1)
            for cache in caches
        )
        seen = visible(rows, (rows - stop + length)[:, None], key)
        logits = torch.einsum("qhd,khd->qhk", batch["query"][rows].double(), keys) * keys.shape[2] ** -0.5
        logits = logits.masked_fill(~seen[:, None], -torch.inf)
        expected = torch.einsum("qhk,khd->qhd", logits.softmax(-1).nan_to_num(), values)
        torch.testing.assert_close(batch["out"][rows], expected.float())
        torch.testing.assert_close(batch["lse"][rows], logits.logsumexp(-1).float())


def test_a_tree_mask_matches_dense_attention(device):
    lengths, queries = [700, 70, 9, 33], [7, 40, 9, 1]
    inputs = Inputs(device, torch.float32)
    batch = paged_batch(inputs, lengths, queries, heads=(4, 2), size=16)
    mask = (inputs.normal(41, sum(queries)) > 0).T
    paged_attention(**batch, tree_mask=mask)

    def visible(rows, position, key):
        earlier = mask.new_ones(len(rows), len(key) - len(rows))
        return torch.cat([earlier, mask[rows, : len(rows)]], 1) & (key <= position)

    assert_dense(batch, lengths, queries, visible)


def test_a_tree_mask_spans_the_words_of_a_wide_step(kernel_device):
    inputs = Inputs(kernel_device, torch.float16)
    batch = paged_batch(inputs, [260, 100, 9, 9], [90, 7, 1, 1], heads=(1, 1), size=16, out=None)
    batch["tree_mask"] = inputs.normal(99, 90) > 0
    with use_backend("float64"):
        expected = paged_attention(**batch)
    torch.testing.assert_close(paged_attention(**batch), expected, atol=2e-3, rtol=2e-3)


def test_new_tokens_past_the_tree_masks_width_are_hidden(device):
    batch = paged_batch(Inputs(device, torch.float32), [20], [6], heads=(4, 2), size=16)
    paged_attention(**batch, tree_mask=torch.ones(6, 2, dtype=torch.bool, device=device))
    assert_dense(batch, [20], [6], lambda rows, position, key: (key <= position) & (key < 16))


@pytest.mark.parametrize(("window", "lookahead"), [(None, None), (None, 5), (40, None), (9, 37)])
def test_a_lookahead_matches_dense_attention(window, lookahead, device):
    lengths, queries = [300, 70, 9, 0], [3, 50, 14, 2]
    batch = paged_batch(Inputs(device, torch.float32), lengths, queries, heads=(2, 1), size=16)
    paged_attention(**batch, window=window, lookahead=lookahead)
    before, after = window or 999, lookahead or 999
    assert_dense(
        batch, lengths, queries, lambda _, position, key: (key > position - before) & (key <= position + after)
    )


def test_key_starts_skip_the_first_slots(device):
    lengths, queries, skipped = [300, 70], [3, 20], [21, 0]
    inputs = Inputs(device, torch.float32)
    batch = paged_batch(inputs, lengths, queries, heads=(2, 1), size=16)
    starts = inputs.tensor(skipped)
    paged_attention(**batch | {"seq_lens": batch["seq_lens"] - starts}, key_starts=starts)
    assert_dense(batch, lengths, queries, lambda rows, position, key: (key <= position) & (key >= 21 * (rows[0] == 0)))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"window": 4}, "window"),
        ({"alibi_slopes": torch.ones(8)}, "alibi_slopes"),
        ({"sparsity": BlockSparsity(16, 1, 2)}, "sparsity"),
        ({"tree_mask": torch.ones(3, 1, dtype=torch.bool)}, "tree_mask"),
        ({"lookahead": -1}, "lookahead"),
        ({"key_starts": torch.zeros(3, dtype=torch.int32)}, "key_starts"),
        ({"value_scale": torch.ones(2, 3)}, "value_scale"),
    ],
)
def test_a_bad_mask_is_named(change, named):
    batch = paged_batch(Inputs("cpu", torch.float32), [20, 8], tree_mask=torch.ones(2, 1, dtype=torch.bool))
    with pytest.raises(ValueError, match=f"^{named} must"):
        paged_attention(**batch | change)


@pytest.mark.parametrize("lookahead", [0, 5, None])
def test_pytorch_scores_a_long_prefill_window_by_window(lookahead):
    lengths, queries = [900, 610, 400, 700], [600, 600, 600, 1]
    options = {"heads": (2, 1), "size": 8, "window": 40, "lookahead": lookahead}
    batch = paged_batch(Inputs("cpu", torch.float32), lengths, queries, hostile=False, **options)
    batch["lse"] = torch.empty(sum(queries), 2)
    paged_attention(**batch)
    ahead = 900 if lookahead is None else lookahead
    assert_dense(batch, lengths, queries, lambda rows, at, key: (key > at - 40) & (key <= at + ahead))


@pytest.mark.parametrize("queries", [1, 16000])
def test_pytorch_does_not_score_the_keys_outside_a_window(queries):
    batch = paged_batch(Inputs("cpu", torch.float32), [16000], [queries], heads=(1, 1), size=8, window=128)
    (call,) = calls_of(lambda: paged_attention(**batch))
    assert sum(part.logits.numel() for part in score(call, torch.float32)) <= queries * 3 * 128


@pytest.mark.parametrize("sparsity", [3, (16, 2), (16, 2, 3, 0, 0, 0), "local", (16, 2.5, 3)])
def test_a_bad_sparsity_is_named(sparsity):
    with pytest.raises((TypeError, ValueError), match="sparsity"):
        paged_attention(**paged_batch(Inputs("cpu", torch.float32), [20], sparsity=sparsity))


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences_match_pytorchs_attention(causal, device):
    queries, keys, window = [20, 1, 33], [45, 9, 33], 12
    batch = packed_sequences(Inputs(device, torch.float32), queries, keys, sizes=(24, 16))
    out = varlen_attention(**batch, causal=causal, window=window)
    parts = out.split(queries), batch["query"].split(queries), batch["key"].split(keys), batch["value"].split(keys)
    for result, *operands in zip(*parts, strict=True):
        position = torch.arange(len(operands[1]), device=device)
        behind = position[-len(result) :, None] - position
        mask = (behind.abs() < window) & (behind >= 0 if causal else True)
        by_head = (x.double().transpose(0, 1) for x in operands)
        expected = torch.nn.functional.scaled_dot_product_attention(*by_head, mask, enable_gqa=True)
        torch.testing.assert_close(result, expected.transpose(0, 1).float())
