"""The limits and checks that the attention ops share."""

from torch import Tensor

from infernel.runtime.checks import require

MAX_HEAD_SIZE = 256
# Paged and packed attention also take Gemma 4's global heads.
MAX_PAGED_HEAD_SIZE = 512
# A lookahead that reaches past any sequence, and still leaves room in 32 bits for a position and a window.
UNBOUNDED = 2**29
# No sequence is longer, so a window, a block or a count of blocks from here on is no limit.
MAX_KEYS = 2**30
# A softcap from here on leaves every logit under 2^48 as it is in fp32, and may itself overflow.
NO_SOFTCAP = 2.0**60
# The references work in pieces, to keep the logits and the gathered keys near this many elements.
MAX_ELEMENTS = 2**26


def effective_softcap(softcap: float | None) -> float | None:
    return None if softcap is not None and softcap >= NO_SOFTCAP else softcap


def check_blocks(name: str, cache: Tensor, block_table: Tensor | None, tokens: int) -> None:
    """A table's entries are followed unchecked, so they need a block to point at."""
    if not cache.shape[0]:
        is_read = tokens and block_table is not None and block_table.numel()
        require(not is_read, name, "have a block for block_table to list", f"shape {list(cache.shape)}")
