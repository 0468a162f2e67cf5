"""Appending to a cached sequence, and scoring draft trees on it."""

import pytest
import torch
from tiny_decoders import PROMPT, VOCABULARY, tiny_language_model

from infernel.models import CachedSequence
from infernel.models.decode_loop import prefill


@pytest.fixture(scope="module")
def model():
    return tiny_language_model()


def logits_after(model, tokens):
    return prefill(model.decoder, model.decoder.allocate_cache([len(tokens)]), [tokens])[0]


def assert_logits_follow(logits, model, tokens):
    torch.testing.assert_close(logits, logits_after(model, tokens), atol=1e-4, rtol=1e-4)


def tree_mask():
    """The root has the children 1 and 2, and node 2 has the child 3."""
    return torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]], dtype=torch.bool)


def test_a_prefill_in_chunks_continues_what_is_cached(model):
    cache = model.decoder.allocate_cache([12])
    prefill(model.decoder, cache, [PROMPT])
    assert_logits_follow(prefill(model.decoder, cache, [PROMPT], 2, [3])[0], model, PROMPT[:3] + PROMPT)


def test_a_cached_sequence_gives_the_logits_of_its_tokens(model):
    with torch.inference_mode():
        sequence = CachedSequence(model, 20)
    assert_logits_follow(sequence.append([*PROMPT, 1, 2]), model, [*PROMPT, 1, 2])
    sequence.truncate(len(PROMPT))
    branches = [7], [7, 8], [7, 9], [7, 9, 10]
    for logits, branch in zip(sequence.score_tree([7, 8, 9, 10], tree_mask()), branches, strict=True):
        assert_logits_follow(logits, model, PROMPT + branch)
    assert len(sequence) == len(PROMPT)
    sequence.keep_path([0, 2, 3])
    assert_logits_follow(sequence.append([11]), model, [*PROMPT, 7, 9, 10, 11])
    assert len(sequence) == len(PROMPT) + 4


@pytest.mark.parametrize(
    ("method", "arguments", "error", "message"),
    [
        ("append", [[]], ValueError, "token_ids"),
        ("append", [[VOCABULARY]], ValueError, "token_ids"),
        ("append", [[1.0]], TypeError, "token_ids"),
        ("append", [[1] * 6], ValueError, "the cache is full"),
        ("truncate", [6], ValueError, "length"),
        ("score_tree", [[1, 2, 3], tree_mask()], ValueError, "mask"),
        ("score_tree", [[1, 2, 3, 4], ~tree_mask()], ValueError, "mask"),
        ("score_tree", [[1, 2, 3, 4], tree_mask() | tree_mask().T], ValueError, "mask"),
        ("keep_path", [[2, 3]], ValueError, "path"),
        ("keep_path", [[0, 3]], ValueError, "path"),
        ("keep_path", [[0, 1, 3]], ValueError, "path"),
        ("keep_path", [[0, 4]], ValueError, "path"),
    ],
)
def test_a_refused_call_leaves_a_cached_sequence_as_it_was(model, method, arguments, error, message):
    sequence = CachedSequence(model, 10)
    sequence.append(PROMPT)
    sequence.score_tree([7, 8, 9, 10], tree_mask())
    with pytest.raises(error, match=message):
        getattr(sequence, method)(*arguments)
    sequence.keep_path([0, 1])
    assert_logits_follow(sequence.append([11]), model, [*PROMPT, 7, 8, 11])


def test_a_cached_sequence_refuses_a_stale_tree_and_a_capacity_past_the_context(model):
    sequence = CachedSequence(model, 10)
    sequence.score_tree([7, 8, 9, 10], tree_mask())
    sequence.append(PROMPT)
    with pytest.raises(RuntimeError, match="follow score_tree"):
        sequence.keep_path([0])
    with pytest.raises(ValueError, match="capacity"):
        CachedSequence(model, model.decoder.max_positions + 1)
