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


@dataclass(frozen=True, kw_only=True)
class ProcessConfig:
    block_size: int
    """The tokens of one program, a power of 2 from 32 up."""
    num_warps: int


@dataclass(frozen=True, kw_only=True)
class LogprobsConfig:
    """All are powers of 2."""

    chunk: int
    """The tokens of one program of the pass over the logits."""
    num_warps: int
    group: int
    """The tokens that share a maximum. Smaller groups make more maxima to search, and fewer candidates."""
    min_slots: int
    """Counts up to this share one compiled kernel."""
    keys_per_warp: int
    """Of the search."""


CUTOFF = Table(
    sm_90=CutoffTuning(
        small_batch=CutoffConfig(chunk=2048, bins=64, top_k_bins=64),
        large_batch=CutoffConfig(chunk=8192, bins=16, top_k_bins=8),
        small_batch_waves=0.5,
        invariant_rows=256,
    )
)
BITMASK = Table(sm_90=BitmaskConfig(block_size=2048))
PROCESS = Table(sm_90=ProcessConfig(block_size=1024, num_warps=2))
LOGPROBS = Table(sm_90=LogprobsConfig(chunk=4096, num_warps=4, group=128, min_slots=32, keys_per_warp=1024))
