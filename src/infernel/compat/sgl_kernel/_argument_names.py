"""Lets errors speak of arguments by the original's names."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def known_as(originals: Mapping[str, str]) -> Iterator[None]:
    """A failed check's message starts with the native name, which is a key of `originals`."""
    try:
        yield
    except (TypeError, ValueError) as error:
        name, _, complaint = str(error).partition(" ")
        if name not in originals:
            raise
        raise type(error)(f"{originals[name]} {complaint}") from None
