"""The quantizers' tuned numbers."""

from dataclasses import dataclass

from infernel.runtime.variants import Table


@dataclass(frozen=True, kw_only=True)
class QuantizeConfig:
    max_columns: int
    """The widest tile that stays in registers."""
    min_tile: int
    """Small groups and narrow rows share a program up to this many elements."""
    elements_per_warp: int
    max_warps: int


@dataclass(frozen=True, kw_only=True)
class ConvertConfig:
    tile_elements: int
    num_warps: int


@dataclass(frozen=True, kw_only=True)
class PerTensorConfig:
    tile_elements: int
    num_warps: int
    amax_tile_elements: int
    """Larger, since each program of that pass ends with an atomic on the same address."""
    amax_warps: int


@dataclass(frozen=True, kw_only=True)
class QuantizeNvfp4Config:
    rows: int
    """It divides the 128 rows of a tile of swizzled scales."""
    columns: int
    num_warps: int


QUANTIZE = Table(sm_90=QuantizeConfig(max_columns=16384, min_tile=4096, elements_per_warp=1024, max_warps=16))
# With no more rows than SMs, latency is all that counts, so each thread takes fewer elements.
QUANTIZE_SMALL_BATCH = Table(
    sm_90=QuantizeConfig(max_columns=16384, min_tile=1024, elements_per_warp=256, max_warps=32)
)
CONVERT_FP8 = Table(sm_90=ConvertConfig(tile_elements=2048, num_warps=4))
PER_TENSOR = Table(sm_90=PerTensorConfig(tile_elements=2048, num_warps=4, amax_tile_elements=8192, amax_warps=8))
QUANTIZE_NVFP4 = Table(sm_90=QuantizeNvfp4Config(rows=16, columns=256, num_warps=4))


@dataclass(frozen=True, kw_only=True)
class ExpandConfig:
    rows: int
    columns: int


@dataclass(frozen=True, kw_only=True)
class ExpandTuning:
    large: ExpandConfig
    small: ExpandConfig
    """For activations that would not fill a large tile, and for formats that are decoded an element at a time."""
    awq: ExpandConfig
    """For `dequantize_awq`, whose result is dense along N."""


EXPAND = Table(
    sm_90=ExpandTuning(
        large=ExpandConfig(rows=64, columns=128),
        small=ExpandConfig(rows=16, columns=64),
        awq=ExpandConfig(rows=256, columns=16),
    )
)
