"""The samplers' tuned numbers."""

from dataclasses import dataclass

from infernel.runtime.variants import Table


@dataclass(frozen=True, kw_only=True)
class CutoffConfig:
    """Of the kernels that find a row's cutoff. Narrow rows take less of each size: see `tiling.choose_tiling`."""

    chunk: int
    """The tokens of one program of the two passes, a power of 2."""
    bins: int
    top_k_bins: int
    """Counting makes a bin dearer, and top-k's cutoff mostly lies above the whole sample."""
    bins_per_program: int = 16
    """Each costs a thread two registers."""
    candidate_share: float = 1 / 3
    """There is room for this fraction of a row as candidates."""
    scan_threads: int = 128
    scan_unroll: int = 8
    scan_registers: int = 64
    """Lets an SM hold 1024 threads. The softmax of logits needs more, so their histogram has no limit."""
    search_threads: int = 256
    search_unroll: int = 8
    probes: int = 4
    rescale_block: int = 2048
    """The tokens that one program of `renormalize_probs` writes."""


@dataclass(frozen=True, kw_only=True)
class CutoffTuning:
    small_batch: CutoffConfig
    large_batch: CutoffConfig
    small_batch_waves: float
    """A batch is small while the large batch's chunks would give it at most this many programs for each SM."""
    invariant_rows: int
    """In batch-invariant mode every batch is tiled as one of this many rows."""


@dataclass(frozen=True, kw_only=True)
class BitmaskConfig:
    block_size: int
    """The tokens of one program, a power of 2 from 32 up."""


CUTOFF = Table(
    sm_90=CutoffTuning(
        small_batch=CutoffConfig(chunk=2048, bins=64, top_k_bins=64),
        large_batch=CutoffConfig(chunk=8192, bins=16, top_k_bins=8),
        small_batch_waves=0.5,
        invariant_rows=256,
    )
)
BITMASK = Table(sm_90=BitmaskConfig(block_size=2048))
