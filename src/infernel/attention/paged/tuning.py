"""Paged attention's tuned numbers, fitted on an H100 at head size 128."""

from dataclasses import dataclass, replace

from infernel.attention.tuning import HopperConfig, PortableConfig
from infernel.runtime.variants import Table


@dataclass(frozen=True, kw_only=True)
class PagedConfig(PortableConfig):
    peel_edges: bool = False
    """Give partly masked steps loops of their own, so that the main loop's loads need no mask."""
    edge_stages: int = 1


@dataclass(frozen=True, kw_only=True)
class PortableTuning:
    decode: PagedConfig
    """It and the next two are for up to `max_decode_rows` pairs a sequence, and their `block_m` grows to hold them."""
    small_decode: PagedConfig
    """For too few keys to give every SM a step of `decode`."""
    fp8_decode: PagedConfig
    max_decode_rows: int
    medium: PagedConfig
    """For up to its `block_m` pairs, heads wider than 128 and batch-invariant mode. Sized by the registers."""
    prefill: PagedConfig
    """Its register limit leaves no room for more than the plain softmax."""
    long_prefill: PagedConfig
    min_long_queries: int
    """From this many a sequence, a program runs long enough that nothing needs to hide its start and end."""
    general_prefill: PagedConfig
    """With a softcap, ALiBi, or an fp8 or transposed cache."""
    fp32: PagedConfig


_PREFILL = PagedConfig(
    block_m=128, block_n=64, num_warps=8, num_stages=2, programs_per_sm=2, min_split=512, peel_edges=True
)
_ANY_GPU = PortableTuning(
    decode=PagedConfig(block_m=16, block_n=128, num_warps=4, num_stages=3, min_split=128),
    small_decode=PagedConfig(block_m=16, block_n=64, num_warps=4, num_stages=2, min_split=64),
    fp8_decode=PagedConfig(block_m=16, block_n=32, num_warps=2, num_stages=3, programs_per_sm=4, min_split=64),
    max_decode_rows=32,
    medium=PagedConfig(block_m=64, block_n=64, num_warps=4, num_stages=3, programs_per_sm=2, min_split=256),
    prefill=_PREFILL,
    long_prefill=PagedConfig(block_m=128, block_n=128, num_warps=8, num_stages=3, min_split=512, peel_edges=True),
    min_long_queries=4096,
    general_prefill=PagedConfig(block_m=128, block_n=64, num_warps=8, num_stages=3, min_split=512, peel_edges=True),
    fp32=PagedConfig(block_m=16, block_n=32, num_warps=4, num_stages=2, programs_per_sm=2, min_split=64),
)
PORTABLE_TUNING = Table(sm_90=replace(_ANY_GPU, prefill=replace(_PREFILL, max_registers=128)), other=_ANY_GPU)


@dataclass(frozen=True, kw_only=True)
class HopperTuning:
    by_head_size: dict[int, HopperConfig]
    min_rows: int
    """With fewer (token, head) pairs to a sequence and KV head, the portable kernel is faster."""


_HOPPER = HopperConfig(block_n=128, num_stages=2, min_split=512, consumer_registers=216, producer_registers=72)
HOPPER_TUNING = Table(
    sm_90=HopperTuning(by_head_size={64: _HOPPER, 128: _HOPPER, 256: replace(_HOPPER, block_n=64)}, min_rows=65)
)
