"""Hugging Face checkpoints, decoded on infernel's kernels. Loading one needs the `models` extra."""

from infernel.models.errors import ModelError
from infernel.models.language_model import Generation, LanguageModel
from infernel.models.load import DEFAULT_MODEL, load_model
from infernel.models.sequence import CachedSequence

__all__ = ["DEFAULT_MODEL", "CachedSequence", "Generation", "LanguageModel", "ModelError", "load_model"]
