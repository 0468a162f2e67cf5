"""Launch choices for paged attention."""

from dataclasses import dataclass, replace

import torch

from infernel.attention.paged.op import PagedAttention
from infernel.cache.layout import by_slot, cache_shape
from infernel.runtime.plan import ceil_div, in_aligned_rows, next_power_of_2
from infernel.runtime.target import Feature, Target

# The smallest side that `tl.dot` takes.
MIN_DOT = 16


@dataclass(frozen=True)
class Tiling:
    rows: int
    """(Token, query head) pairs to a program."""
    keys: int
    """Keys to a step of its loop."""
    warps: int
    stages: int
    programs_per_sm: int
    """Splitting aims at this many programs, all resident at once."""
    min_split: int
    """No split is made shorter than this many keys."""
    peel_edges: bool = False
    """Give partly masked steps loops of their own, so that the main loop's loads need no mask."""
    edge_stages: int = 1
    max_registers: int | None = None
    gluon: bool = False
    """Use `hopper_kernel`."""

    @property
    def options(self) -> dict[str, int]:
        return {"maxnreg": self.max_registers} if self.max_registers else {}


# Fitted on Hopper at head size 128.
DECODE = Tiling(16, 128, 4, 3, 1, 128)
DECODE_SMALL = Tiling(16, 64, 4, 2, 1, 64)
DECODE_TRANSPOSED = Tiling(16, 128, 4, 3, 1, 128, True)
DECODE_FP8 = Tiling(16, 32, 2, 3, 4, 64)
PREFILL = Tiling(128, 64, 8, 2, 2, 512, True, 1, 128)
PREFILL_LONG = Tiling(128, 128, 8, 3, 1, 512, True)
HOPPER_PREFILL = Tiling(128, 128, 4, 2, 1, 512, gluon=True)
# Chosen only to fit the registers.
MEDIUM = Tiling(64, 64, 4, 3, 2, 256)
FP32 = Tiling(16, 32, 4, 2, 2, 64)

# From this many queries a sequence, a program runs long enough that nothing needs to hide its start and end.
LONG_PREFILL = 4096


def choose_tiling(call: PagedAttention, group: int, target: Target) -> Tiling:
    shapes = cache_shape(call.key_cache), cache_shape(call.value_cache)
    sizes = [max(next_power_of_2(shape.head_size), MIN_DOT) for shape in shapes]
    queries = ceil_div(call.query.shape[0], call.seq_lens.shape[0])
    rows = max(next_power_of_2(queries * group), MIN_DOT)
    transposed = shapes[0].page_size > 1 and any(by_slot(c).stride(1) == 1 for c in (call.key_cache, call.value_cache))
    is_invariant = target.batch_invariant
    if call.query.dtype == torch.float32:
        tiling = FP32
    elif is_invariant:
        tiling = MEDIUM
    elif rows <= 32:
        tiling = replace(_decode_tiling(call, transposed, target), rows=rows)
    elif rows > 64 and target.has(Feature.WGMMA) and _suits_hopper_kernel(call):
        return HOPPER_PREFILL if sizes[0] <= 128 else replace(HOPPER_PREFILL, keys=64)
    elif rows == 64 or max(sizes) > 128:
        tiling = MEDIUM
    else:
        # PREFILL's register limit leaves no room for more than the plain softmax.
        is_plain = call.softcap is None and call.alibi_slopes is None and call.key_cache.itemsize > 1 and not transposed
        tiling = PREFILL_LONG if queries >= LONG_PREFILL else PREFILL
        tiling = tiling if is_plain else replace(PREFILL_LONG, keys=64)
    # A mask along the contiguous dimension would break 16-byte loads into single elements. But with peeling,
    # which loop a key meets depends on how the prompt was cut.
    tiling = replace(tiling, peel_edges=(tiling.peel_edges or transposed) and not is_invariant)
    while tiling.keys > MIN_DOT and _shared_memory(tiling, sizes, call.query.itemsize) > target.shared_memory:
        tiling = replace(tiling, keys=tiling.keys // 2)
    return tiling if target.arch == "sm_90" else replace(tiling, max_registers=None)


def _suits_hopper_kernel(call: PagedAttention) -> bool:
    """Plain attention through a block table, on 16-bit heads of 64, 128 or 256 that it can copy 16 bytes at a time."""
    extras = call.window, call.softcap, call.alibi_slopes, call.sinks, call.sparsity, call.key_starts, call.tree_mask
    size = call.query.shape[2]
    return (
        all(extra is None for extra in extras)
        and call.block_table is not None
        and call.logit_scale > 0
        and size in (64, 128, 256)
        and all(tensor.shape[-1] == size for tensor in (call.key_cache, call.value_cache))
        and in_aligned_rows(2, call.query, call.key_cache, call.value_cache, call.out)
    )


def _decode_tiling(call: PagedAttention, transposed: bool, target: Target) -> Tiling:
    most_keys = call.seq_lens.shape[0] * call.capacity * cache_shape(call.key_cache).heads
    if most_keys <= target.sm_count * DECODE.keys:
        return DECODE_SMALL
    return DECODE_FP8 if call.key_cache.itemsize == 1 else DECODE_TRANSPOSED if transposed else DECODE


def _shared_memory(tiling: Tiling, sizes: list[int], itemsize: int) -> int:
    """An upper bound."""
    return (tiling.stages * tiling.keys * sum(sizes) + tiling.rows * sizes[0]) * itemsize + 2048
