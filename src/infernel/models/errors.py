"""How a model is refused."""

from collections.abc import Iterator
from contextlib import contextmanager


class ModelError(Exception):
    """A model cannot be loaded, or cannot do what was asked. The message is one line, for the user."""


@contextmanager
def refusing(lead: str) -> Iterator[None]:
    """For another library's work on a checkpoint's files. Each has exceptions of its own for a damaged one."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"{lead}: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    """With the list that it opens, if it does."""
    first, _, rest = str(error).strip().partition("\n")
    return " ".join([*first.split(), *rest.split()]) if first.rstrip().endswith(":") else first or repr(error)
