"""A tile of queries, and its walk through a block table, for the paged and the MLA kernels.

A tile's rows are (token, head) pairs whose heads see the same keys, as in FlashAttention 3's packed GQA.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl


@dataclass(frozen=True, kw_only=True)
class Spec:
    """What is compiled into a kernel, its tile scheduler and its merge."""

    groups: int
    """Sets of query heads that see the same keys."""
    group_size: int
    block_m: int
    block_n: int
    key_columns: int
    """The head size, padded. So is the next."""
    value_columns: int
    value_size: int
    table_stride: int | None
    """None if there is no block table."""
    lookahead: int
    softcap: float | None = None
    window: int | None = None
    segment: int | None = None
    """In batch-invariant mode, keys are attended this many at a time, and folded from the last to the first."""


class QueryRows(NamedTuple):
    """Vectors with an entry for each row of a tile."""

    token: tl.tensor
    head: tl.tensor
    position: tl.tensor
    is_row: tl.tensor


@triton.jit
def tokens_and_heads(first_row: tl.tensor, pair: tl.tensor, group: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    return first_row + pair // SPEC.group_size, group * SPEC.group_size + pair % SPEC.group_size


@triton.jit
def locate_keys(step: tl.tensor, PAGE_SIZE: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """The position, page and slot of each of a step's keys."""
    offset = tl.arange(0, SPEC.block_n)
    key = step * SPEC.block_n + offset
    if SPEC.block_n % PAGE_SIZE == 0:
        # Written so that the slots are the same at every step, and their addresses leave the loop.
        return key, step * (SPEC.block_n // PAGE_SIZE) + offset // PAGE_SIZE, offset % PAGE_SIZE
    else:
        return key, key // PAGE_SIZE, key % PAGE_SIZE


@triton.jit
def look_up_pages(pages: tl.tensor, page: tl.tensor, needed: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """`pages` points to a sequence's row of the block table."""
    return page if SPEC.table_stride is None else tl.load(pages + page.to(tl.int64) * SPEC.table_stride, needed, 0)


@triton.jit
def load_block_ids(
    pages: tl.tensor, start: tl.tensor, end: tl.tensor, step: tl.tensor, PAGE_SIZE: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    """The block of each of a step's keys, or 0 if its page has none of those from `start` to `end`."""
    _, page, _ = locate_keys(step, PAGE_SIZE, SPEC)
    # A mask that is constant over a page lets a thread load each id once.
    needed = page < tl.cdiv(end, PAGE_SIZE)
    if SPEC.window is not None:
        needed &= page >= start // PAGE_SIZE
    return look_up_pages(pages, page, needed, SPEC)


@triton.jit
def fp16_factors(largest: tl.tensor) -> tl.tuple:
    """The power of two that brings a row's largest element near 2^13, inside fp16's range, and its inverse."""
    exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 64)
    return ((267 - exponent) << 23).to(tl.float32, bitcast=True), ((exponent - 13) << 23).to(tl.float32, bitcast=True)
