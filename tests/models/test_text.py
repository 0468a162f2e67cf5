"""What `generate` takes as a prompt, and how its text streams."""

import random
from types import SimpleNamespace

import pytest
import tokenizers
import transformers
from tokenizers import decoders

from infernel.models import LanguageModel

WORDS = ["<s>", "▁", "▁a", "b"]


def byte_fallback_tokenizer():
    """Like Llama 2's. A byte's token is its value."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True)
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")


def streamed(tokenizer, ids, monkeypatch):
    """The pieces and the text of a model that answers with `ids`."""
    monkeypatch.setattr(LanguageModel, "_steps", lambda *_: ([token] for token in ids))
    monkeypatch.setattr("infernel.models.language_model.describe_backend", str)
    decoder, pieces = SimpleNamespace(embedding=range(300), max_positions=99, device="cpu"), []
    result = LanguageModel(decoder, tokenizer, frozenset()).generate(
        "b", max_new_tokens=len(ids), on_text=lambda index, text, is_last: pieces.append(text)
    )
    return pieces, result.texts[0]


def test_characters_spelt_in_bytes_stream_once(monkeypatch):
    pieces, text = streamed(byte_fallback_tokenizer(), [258, *"☃鯨🙂".encode(), 258, 259], monkeypatch)
    assert [piece for piece in pieces if piece] == ["a", "☃鯨🙂 a", "b"]
    assert text == "a☃鯨🙂 ab"


def test_the_pieces_join_to_the_text_whatever_the_tokens(monkeypatch):
    """With broken characters, special tokens and the ids that pad a vocabulary."""
    tokenizer, draw = byte_fallback_tokenizer(), random.Random(0)
    parts = [[*"☃".encode()], [*"🙂".encode()], [0xE2], [0x98], [10], [32], [256], [257], [258], [259], [290]]
    for _ in range(300):
        ids = [token for part in draw.choices(parts, k=8) for token in part]
        pieces, text = streamed(tokenizer, ids, monkeypatch)
        assert "".join(pieces) == text == tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("prompts", [[{"role": "user", "content": "Hi"}], {"role": "user"}, [1, 2], [[1]], b"Hi", None])
def test_a_prompt_that_is_not_text_is_refused(prompts):
    with pytest.raises(TypeError, match="prompts must be text"):
        LanguageModel(None, None, frozenset()).generate(prompts)
