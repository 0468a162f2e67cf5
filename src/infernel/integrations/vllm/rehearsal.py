"""The size classes that a warm-up must meet."""

from collections.abc import Iterator
from contextlib import contextmanager

# No context variable, since torch.compile must be able to read it.
_is_on = False


def size_classes(largest: int) -> list[int]:
    """Any other size takes a kernel that one of these takes."""
    sizes = {2**power + extra for power in range(largest.bit_length()) for extra in (0, 1)}
    return sorted({min(size, largest) for size in sizes} | {largest})


@contextmanager
def rehearsing() -> Iterator[None]:
    global _is_on
    _is_on = True
    try:
        yield
    finally:
        _is_on = False


def is_rehearsing() -> bool:
    return _is_on
