"""Loads a checkpoint's tokenizer, and turns tokens into text as they come."""

import os
import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from infernel.models.errors import ModelError, refusing
from infernel.models.files import find_file, read_json, read_text

_TEXT_FILES = (
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tekken.json",
    "tokenizer*.json",
    "vocab.json",
    "vocab.txt",
)


def load_tokenizer(model: str, config: Any) -> Any:
    import transformers

    lead = f"cannot load the tokenizer of {model}"
    if not find_file(model, "tokenizer.json"):
        lead += ", which has no tokenizer.json"
        if find_file(model, "vocab.json") and not find_file(model, "merges.txt"):
            raise ModelError(f"{lead}: vocab.json needs merges.txt")
    paths = [path for pattern in _TEXT_FILES for path in Path(model).glob(pattern)] if os.path.isdir(model) else []
    with refusing(lead), TemporaryDirectory() as scratch:
        is_utf8 = all(read_text(path).encode() == path.read_bytes() for path in paths)
        source = model if is_utf8 else _copy_as_utf8(model, paths, scratch)
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, config=config, trust_remote_code=False)
        except Exception:
            for path in paths:  # Transformers does not say which file is at fault.
                if path.suffix == ".json":
                    read_json(path)
            raise
        # Where it finds no file to read, Transformers makes a tokenizer of special tokens and at most a space.
        if len(tokenizer.get_vocab().keys() - {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}) <= 1:
            raise OSError("its files hold no vocabulary")
    return tokenizer


def _copy_as_utf8(model: str, paths: list[Path], folder: str) -> str:
    for path in paths:
        copy = folder / path.relative_to(model)
        copy.parent.mkdir(exist_ok=True)
        copy.write_bytes(read_text(path).encode())
    for path in Path(model).glob("*.model"):
        shutil.copy(path, folder)
    return folder


def decode(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


class TextStream:
    """Cuts one answer's text into pieces that no later token can change."""

    def __init__(self, tokenizer: Any) -> None:
        self.length = 0
        self._held: list[int] = []
        # A tokenizer of another library has no streaming decoder, and its text comes whole at the end.
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        if self._backend is not None:
            from tokenizers.decoders import DecodeStream

            self._stream = DecodeStream(skip_special_tokens=True)

    def add(self, token: int) -> str:
        if self._backend is None:
            return ""
        self._held.append(token)
        # A run of byte tokens is decoded as one, across skipped tokens too, and a bad byte spoils those before it.
        if not self._backend.decode([token]) or re.fullmatch("<0x..>", self._backend.id_to_token(token)):
            return ""
        piece = self._stream.step(self._backend, self._held) or ""
        self._held, self.length = [], self.length + len(piece)
        return piece
