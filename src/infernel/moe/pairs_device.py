"""Device functions for `[tokens, top_k]` tables, which kernels take as `heads_of` gives them."""

import triton
import triton.language as tl

from infernel.device.strided import Heads, matrix_pointers


@triton.jit
def pair_pointers(table: Heads, pair: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor:
    return matrix_pointers(table, pair // TOP_K, pair % TOP_K)


@triton.jit
def local_expert(ids: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Each id's place among the local experts, or -1."""
    local = ids.to(tl.int64 if ids.dtype == tl.int64 else tl.int32) - FIRST
    return tl.where((local >= 0) & (local < COUNT), local, -1).to(tl.int32)
