"""The dense GEMMs' tile scheduler: which tile of the result a program computes."""

import triton
import triton.language as tl

from infernel.device.operands import consecutive
from infernel.runtime.plan import ceil_div
from infernel.runtime.symbols import traced
from infernel.runtime.target import Target


def persistent_programs(tiles: int, target: Target) -> int:
    """The fewest that take no more waves than one for each SM would. The rest would only compete for L2 and power."""
    return traced(_fewest_programs, tiles, target.sm_count)


def _fewest_programs(tiles: int, sm_count: int) -> int:
    return ceil_div(tiles, ceil_div(tiles, sm_count))


@triton.jit
def swizzle_tile(tile: tl.tensor, m_tiles: tl.tensor, N_TILES: tl.constexpr, GROUP_M: tl.constexpr) -> tl.tuple:
    """A tile's place along M and N, in the grouped order of Triton's matmul tutorial: see `GemmConfig.group_m`."""
    group_start = tile // (GROUP_M * N_TILES) * GROUP_M
    height = tl.minimum(m_tiles - group_start, GROUP_M)
    place = tile % (GROUP_M * N_TILES)
    return group_start + place % height, place // height


@triton.jit
def program_windows(
    m: tl.tensor, N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GROUP_M: tl.constexpr
) -> tl.tuple:
    """This program's rows of x and of the weight, in a grid with a program for each tile of each matrix."""
    N_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    m_tiles = tl.cdiv(m, BLOCK_M)
    matrix = tl.program_id(0) // (m_tiles * N_TILES)
    tile = tl.program_id(0) - matrix * (m_tiles * N_TILES)
    m_tile, n_tile = swizzle_tile(tile, m_tiles, N_TILES, GROUP_M)
    m_window = consecutive(matrix, m_tile * BLOCK_M, m, BLOCK_M)
    return m_window, consecutive(matrix, n_tile * BLOCK_N, N, BLOCK_N)
