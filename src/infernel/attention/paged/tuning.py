"""Paged attention's tuned numbers, fitted on an H100 at head size 128."""

from dataclasses import dataclass, replace

from infernel.attention.tuning import HopperConfig, ListConfig, PortableConfig, StreamConfig
from infernel.runtime.variants import Table

# The keys to a split in batch-invariant mode. Shorter ones spread a decode over more SMs, and interrupt a prefill more.
SEGMENT = 2048
_PORTABLE_LIST = ListConfig(narrow_rows=16, narrow_step=0.8, tile_cost=3.0, min_split=4.0, parts_per_program=8)


@dataclass(frozen=True, kw_only=True)
class PagedConfig(PortableConfig):
    peel_edges: bool = False
    """Give partly masked steps loops of their own, so that the main loop's loads need no mask."""
    schedule: ListConfig = _PORTABLE_LIST
    segment: int = SEGMENT


@dataclass(frozen=True, kw_only=True)
class PortableTuning:
    decode: PagedConfig
    """It and the next four are for up to `max_decode_rows` pairs a sequence. Their `block_m` grows to hold them."""
    small_decode: PagedConfig
    """For too few keys to give every SM a step of `decode`."""
    large_decode: PagedConfig
    """For heads of 128, and more sequences' heads than SMs: one program then streams while another starts or ends."""
    small_heads_decode: PagedConfig
    """For heads of up to 64, with which one program cannot draw its SM's share of the bandwidth."""
    fp8_decode: PagedConfig
    max_decode_rows: int
    medium: PagedConfig
    """For up to its `block_m` pairs, heads wider than 128 and batch-invariant mode. Sized by the registers."""
    wide_invariant: PagedConfig
    """For heads wider than 128 in that mode, which has two accumulators."""
    prefill: PagedConfig
    """Its register limit leaves no room for more than the plain softmax."""
    long_prefill: PagedConfig
    min_long_queries: int
    """From this many a sequence, a program runs long enough that nothing needs to hide its start and end."""
    general_prefill: PagedConfig
    """With a softcap, ALiBi, or an fp8 or transposed cache."""
    widest_decode: PagedConfig
    widest: PagedConfig
    """These two are for heads wider than 256. They are sized by the registers, and have not been swept."""
    fp32: PagedConfig


_PREFILL = PagedConfig(block_m=128, block_n=64, num_warps=8, num_stages=2, programs_per_sm=2, peel_edges=True)
_DECODE = PagedConfig(block_m=16, block_n=128, num_warps=4, num_stages=3, min_split=128)
_ANY_GPU = PortableTuning(
    decode=_DECODE,
    large_decode=_DECODE,
    small_heads_decode=_DECODE,
    small_decode=PagedConfig(
        block_m=16, block_n=64, num_warps=4, num_stages=2, min_split=64, stream=StreamConfig(share=0)
    ),
    fp8_decode=PagedConfig(block_m=16, block_n=32, num_warps=2, num_stages=3, programs_per_sm=4, min_split=64),
    max_decode_rows=32,
    medium=PagedConfig(block_m=64, block_n=64, num_warps=4, num_stages=3, programs_per_sm=2, min_split=256),
    wide_invariant=PagedConfig(block_m=32, block_n=64, num_warps=4, num_stages=3, programs_per_sm=2),
    prefill=_PREFILL,
    long_prefill=PagedConfig(block_m=128, block_n=128, num_warps=8, num_stages=3, peel_edges=True),
    min_long_queries=4096,
    general_prefill=PagedConfig(block_m=128, block_n=64, num_warps=8, num_stages=3, peel_edges=True),
    widest_decode=PagedConfig(block_m=16, block_n=32, num_warps=4, num_stages=3, min_split=64),
    widest=PagedConfig(block_m=64, block_n=32, num_warps=8, num_stages=2),
    fp32=PagedConfig(block_m=16, block_n=32, num_warps=4, num_stages=2, programs_per_sm=2, min_split=64),
)
PORTABLE_TUNING = Table(
    sm_90=replace(
        _ANY_GPU,
        prefill=replace(_PREFILL, max_registers=128),
        large_decode=replace(_DECODE, block_n=64, programs_per_sm=2, stream=StreamConfig(prefetches_own=True)),
        small_heads_decode=replace(_DECODE, stream=StreamConfig(more_per_sm=1, margin=4)),
    ),
    other=_ANY_GPU,
)


@dataclass(frozen=True, kw_only=True)
class PagedHopperConfig(HopperConfig):
    consumers: int = 2
    """Warpgroups, with 64 (token, head) pairs each."""
    query_stages: int = 1
    min_box_rows: int = 64
    """With pages of 16, TMA's many small boxes were 5 to 20% slower than copies by every thread."""
    segment: int = SEGMENT


@dataclass(frozen=True, kw_only=True)
class HopperTuning:
    """Each has as many of its `num_stages` as fit."""

    small_heads: PagedHopperConfig
    """For 16-bit heads of up to 64, whose GEMMs are too short for two consumers to hide each other's softmax."""
    usual: PagedHopperConfig
    wide_values: PagedHopperConfig
    """For values of more than 128, whose accumulator leaves fewer registers for the logits."""


_HOPPER = PagedHopperConfig(
    block_n=128,
    num_stages=3,
    query_stages=2,
    consumer_registers=216,
    producer_registers=72,
    schedule=ListConfig(narrow_rows=64),
)
HOPPER_TUNING = Table(
    sm_90=HopperTuning(
        small_heads=replace(_HOPPER, consumers=3, block_n=64, consumer_registers=144, producer_registers=64),
        usual=_HOPPER,
        wide_values=replace(_HOPPER, block_n=64, consumer_registers=224, producer_registers=56),
    )
)
