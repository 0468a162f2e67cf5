"""How Hopper's GEMMs for pairs read the sorted blocks, in Gluon. No index that they give is out of range."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from infernel.moe.scheduler_device import Blocks


@gluon.jit
def used_blocks(blocks: Blocks, block_count: gl.tensor) -> gl.tensor:
    SIZE: gl.constexpr = blocks.layout.size
    return gl.cdiv(gl.minimum(gl.maximum(gl.load(blocks.total), 0), block_count * SIZE).to(gl.int32), SIZE)


@gluon.jit
def expert_of(blocks: Blocks, block: gl.tensor) -> gl.tuple:
    """And whether there is one."""
    expert = gl.load(blocks.experts + block * blocks.layout.experts_stride)
    is_expert = (expert >= 0) & (expert < blocks.layout.expert_count)
    return gl.where(is_expert, expert, 0).to(gl.int32), is_expert


@gluon.jit
def pairs_at(blocks: Blocks, slot: gl.tensor, pair_count: gl.tensor) -> gl.tuple:
    """And which are no padding."""
    pair = gl.load(blocks.pairs + slot.to(gl.int64) * blocks.layout.pairs_stride)
    is_pair = (pair >= 0) & (pair < pair_count)
    return gl.where(is_pair, pair, 0).to(gl.int32), is_pair
