"""The GEMMs' tuned numbers. `heuristics` and each variant choose among them."""

from dataclasses import dataclass, replace
from math import inf

from infernel.runtime.variants import Table


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """Of the portable kernels, dense and grouped."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    swap_ab: bool = False
    """Whether the weight is the left operand. Hopper takes that one from registers, where a packed weight is decoded,
    and wants 64 rows of it but only 8 of the other."""
    split_k: int = 1
    """Programs that share K. A second kernel adds their partial sums in a fixed order."""
    group_m: int = 8
    """Programs go down this many tiles of M before they move along N, so that they share the L2 cache."""
    prefetch_lines: int = 0
    """Cache lines of each row of a dense weight that are brought into L2 while the kernel before still runs."""
    prefetching_programs: int = 0
    """In a grouped GEMM, only the first so many do that. Later ones start too late to gain by it."""
    release_steps: int = 0
    """If not 0, the next kernel starts so many steps before this one ends. Then what it prefetches is not evicted, and
    keeps memory busy between the two."""


@dataclass(frozen=True, kw_only=True)
class Tile:
    """A `GemmConfig` before it is fitted to a problem. Its extent along K is given in columns or in bytes."""

    max_block_m: int
    block_n: int
    block_k: int = 0
    block_k_bytes: int = 0
    """Of a row as the tensor cores take it. Shared memory is swizzled over at most 128."""
    num_warps: int
    num_stages: int
    swap_ab: bool = False
    prefetch_lines: int = 0
    prefetching_per_sm: int = 0
    release_steps: int = 0


@dataclass(frozen=True, kw_only=True)
class GemmTuning:
    small_m: int
    """Up to this M a GEMM only streams its weight. Batch-invariant mode tiles every GEMM as one of this M."""
    dense_small_m: Tile
    """On Hopper one program fills most of an SM, so that those which PDL starts early spread evenly."""
    dense_invariant: Tile
    """It also serves a large M, for which two programs must share an SM."""
    block_scaled_small_m: Tile
    dense_m64: Tile
    dense_m128: Tile
    packed_small_m: Tile
    packed_one_wave_m16: Tile
    packed_one_wave_m32: Tile
    """Both have so many stages that two programs fit an SM but not three, which would spread them unevenly."""
    packed_one_wave_k_major: Tile
    packed_16_bit: Tile
    packed_8_bit: Tile
    """Both are named for the operands of the MMA."""
    per_element: Tile
    uses_large_tiles: bool
    """Whether the next three fit the GPU's registers."""
    large_dense: Tile
    large_packed_m128: Tile
    large_packed_m256: Tile
    max_split_k: int
    min_k_per_split: int
    decode_above_m: int
    """Above this M, decoding a packed weight once into scratch beats decoding it for each tile of M."""
    decode_per_element_above_m: int
    beats_cublas_up_to_m: int
    """For 16-bit operands. It comes of PDL, which cuBLAS does not use."""


_SMALL_M = Tile(
    max_block_m=32, block_n=64, block_k_bytes=256, num_warps=4, num_stages=4, swap_ab=True, prefetch_lines=4
)
_H100 = GemmTuning(
    small_m=32,
    dense_small_m=replace(_SMALL_M, num_stages=6, release_steps=6),
    dense_invariant=_SMALL_M,
    block_scaled_small_m=Tile(max_block_m=32, block_n=64, block_k=128, num_warps=4, num_stages=5, swap_ab=True),
    dense_m64=Tile(max_block_m=64, block_n=128, block_k_bytes=128, num_warps=4, num_stages=5, prefetch_lines=4),
    dense_m128=Tile(max_block_m=128, block_n=128, block_k_bytes=128, num_warps=8, num_stages=5, prefetch_lines=4),
    packed_small_m=Tile(max_block_m=32, block_n=64, block_k=256, num_warps=4, num_stages=3, swap_ab=True),
    packed_one_wave_m16=Tile(max_block_m=16, block_n=64, block_k=256, num_warps=4, num_stages=6, swap_ab=True),
    packed_one_wave_m32=Tile(max_block_m=32, block_n=64, block_k=256, num_warps=4, num_stages=4, swap_ab=True),
    packed_one_wave_k_major=Tile(max_block_m=32, block_n=128, block_k=256, num_warps=8, num_stages=4, swap_ab=True),
    packed_16_bit=Tile(max_block_m=128, block_n=64, block_k=128, num_warps=4, num_stages=3, swap_ab=True),
    packed_8_bit=Tile(max_block_m=128, block_n=64, block_k=128, num_warps=4, num_stages=4, swap_ab=True),
    per_element=Tile(max_block_m=64, block_n=64, block_k=32, num_warps=4, num_stages=1, swap_ab=True),
    uses_large_tiles=True,
    large_dense=Tile(max_block_m=128, block_n=256, block_k_bytes=128, num_warps=8, num_stages=4),
    large_packed_m128=Tile(max_block_m=128, block_n=128, block_k_bytes=256, num_warps=8, num_stages=4, swap_ab=True),
    large_packed_m256=Tile(max_block_m=256, block_n=128, block_k_bytes=128, num_warps=8, num_stages=4, swap_ab=True),
    max_split_k=8,
    min_k_per_split=512,
    decode_above_m=1024,
    decode_per_element_above_m=256,
    beats_cublas_up_to_m=32,
)
GEMM = Table(
    sm_90=_H100,
    sm_100=replace(_H100, dense_small_m=_SMALL_M, beats_cublas_up_to_m=0),
    other=replace(_H100, dense_small_m=_SMALL_M, beats_cublas_up_to_m=0, uses_large_tiles=False),
)


@dataclass(frozen=True, kw_only=True)
class ReduceConfig:
    block_m: int
    block_n: int
    early_release_m: int
    """Up to this M, the next kernel gains by starting beside the reduction."""


SPLIT_K_REDUCE = Table(sm_90=ReduceConfig(block_m=4, block_n=128, early_release_m=128))


@dataclass(frozen=True, kw_only=True)
class Sm90GemmConfig:
    num_stages: int
    group_m: int
    consumer_registers: int
    producer_registers: int
    """With those of the two consumers, they add up to an SM's registers."""


SM90_GEMM = Table(sm_90=Sm90GemmConfig(num_stages=4, group_m=16, consumer_registers=232, producer_registers=40))


@dataclass(frozen=True, kw_only=True)
class Sm90Tiling:
    block_m: int
    block_n: int
    swap_ab: bool
    """Whether the weight is WGMMA's left operand. That one has 64 rows for each consumer, and the right one has a power
    of two or the sum of two."""
    split_k: int = 1
    reduces_in_pair: bool = False
    """Whether two splits are a cluster, which adds them up through shared memory with no second kernel."""
    multicasts_weight: bool = False
    """Whether two programs with neighbouring tiles along M are a cluster, which reads the weight from L2 once."""
    fuses_parts: bool = False
    """Whether one WGMMA takes both parts of the right operand, so that the left one is read once. A stage then has room
    for the next power of two. It does not apply with block scales, nor to int8 above 128."""
    num_stages: int
    group_m: int
    pairs_steps: bool
    """With block scales, a lone consumer issues two steps at once, and promotes the first during the second."""
    consumer_registers: int
    producer_registers: int


@dataclass(frozen=True, kw_only=True)
class TileCosts:
    """In microseconds, for `sm90_cost`. A step is 128 bytes of K."""

    tiles: tuple[tuple[int, int, bool], ...]
    """`block_m`, `block_n` and `swap_ab`."""
    mma: float
    """Of a consumer's step, for each row of the right operand."""
    second_part: float
    step: float
    step_row: float
    step_column: float
    """Those three add up to what a step cannot overlap."""
    load: float
    """The latency of a stage."""
    epilogue: float
    result: float
    """For each element of a tile."""
    reduction: float
    small_m_reduction: float
    """In its place, up to `GemmTuning.small_m`."""
    partial_sum: float
    wide_step: float
    wide_epilogue: float
    l2_bytes: float
    memory_bytes: float
    """Both in a microsecond."""
    power: float = 0
    """For each element of a tile's step, in the whole GPU: its clock falls when all tensor cores are busy."""
    drifting_bytes: float = inf
    """The most that the SMs take in over several waves, when they no longer ask for the same lines together."""
    fused_tiles: tuple[tuple[int, int, bool], ...] = ()
    paired_tiles: tuple[tuple[int, int, bool], ...] = ()
    multicast_tiles: tuple[tuple[int, int, bool], ...] = ()
    """The tiles on which `fuses_parts`, `reduces_in_pair` and `multicasts_weight` pay for another kernel."""
    pair_sum: float = 0
    """For each element of a tile."""


@dataclass(frozen=True, kw_only=True)
class TiledTuning:
    dense: TileCosts
    block_scaled: TileCosts
    min_shared_stages: int
    max_shared_stages: int
    """Of a program that takes only half of an SM's shared memory."""
    max_split_k: int
    min_steps: int
    """Of a split."""
    group_m: int
    producer_registers: int


_TILES = (
    *((64, width, False) for width in (64, 96, 128)),
    *((128, width, False) for width in (64, 128, 144, 160)),
    (192, 128, False),
)
# Fitted to the times of 92 shapes from real models, and the dense costs again with edited PTX on 25 shapes.
SM90_TILED = Table(
    sm_90=TiledTuning(
        dense=TileCosts(
            tiles=(*_TILES, (64, 80, False), (128, 80, False), (128, 256, False), (96, 128, True), (160, 128, True)),
            fused_tiles=(*((128, width, False) for width in (80, 144, 160, 192)), (160, 128, True)),
            paired_tiles=((128, 64, False), (128, 160, False)),
            multicast_tiles=((128, 128, False),),
            mma=0.001,
            second_part=0.025,
            step=0.091,
            step_row=0.00042,
            step_column=0.000255,
            load=0.94,
            epilogue=0.235,
            result=8.7e-5,
            reduction=1.5,
            small_m_reduction=1.5,
            partial_sum=1.63e-6,
            wide_step=0.523,
            wide_epilogue=1.96,
            l2_bytes=1.67e7,
            memory_bytes=2.88e6,
            power=1.11e-7,
            drifting_bytes=1e7,
            pair_sum=0.00014,
        ),
        block_scaled=TileCosts(
            tiles=(*_TILES, (16, 64, True), (32, 64, True)),
            mma=0.00121,
            second_part=0.064,
            step=0,
            step_row=0.0017,
            step_column=0.0011,
            load=0.86,
            epilogue=0.22,
            result=5.9e-5,
            reduction=1.9,
            small_m_reduction=0.5,
            partial_sum=2.1e-6,
            wide_step=0.67,
            wide_epilogue=2.4,
            l2_bytes=1.3e7,
            memory_bytes=2.9e6,
        ),
        min_shared_stages=6,
        max_shared_stages=8,
        max_split_k=8,
        min_steps=4,
        group_m=16,
        producer_registers=40,
    )
)


@dataclass(frozen=True, kw_only=True)
class SmallMTuning:
    min_warps: int
    resident_warps: int
    """As many as an SM's registers hold."""


SM90_SMALL_M = Table(sm_90=SmallMTuning(min_warps=4, resident_warps=16))


@dataclass(frozen=True, kw_only=True)
class W4A16Config:
    block_m: int
    consumers: int
    """Warpgroups, which lie side by side along N."""
    split_k: int
    num_stages: int
    group_m: int
    prefetch_steps: int
    """Of the weight, into L2 while the kernel before still runs."""
    consumer_registers: int
    producer_registers: int


@dataclass(frozen=True, kw_only=True)
class W4A16Tile:
    consumer_microseconds: float
    """What each consumer adds to a step."""
    max_consumers: int
    """The most whose accumulators fit the registers."""


@dataclass(frozen=True, kw_only=True)
class W4A16Tuning:
    tiles: dict[int, W4A16Tile]
    """By `block_m`."""
    step_microseconds: float
    """The latency of 128 of K that no consumer hides."""
    tile_microseconds: float
    """To start and finish a tile."""
    reduce_microseconds: float
    """To start split-K's second kernel."""
    partial_sums_per_microsecond: float
    max_split_k: int
    consumer_registers: dict[int, int]
    """By the number of consumers. With the producer's, they add up to an SM's registers."""
    producer_registers: int
    max_stages: int
    group_m: int
    prefetch_steps: int


SM90_W4A16 = Table(
    sm_90=W4A16Tuning(
        tiles={
            16: W4A16Tile(consumer_microseconds=0.17, max_consumers=4),
            32: W4A16Tile(consumer_microseconds=0.18, max_consumers=4),
            64: W4A16Tile(consumer_microseconds=0.235, max_consumers=4),
            128: W4A16Tile(consumer_microseconds=0.345, max_consumers=3),
            256: W4A16Tile(consumer_microseconds=0.6, max_consumers=2),
        },
        step_microseconds=0.09,
        tile_microseconds=0.4,
        reduce_microseconds=1.6,
        partial_sums_per_microsecond=4e5,
        max_split_k=8,
        consumer_registers={2: 224, 3: 152, 4: 104},
        producer_registers=56,
        max_stages=8,
        group_m=8,
        prefetch_steps=2,
    )
)
