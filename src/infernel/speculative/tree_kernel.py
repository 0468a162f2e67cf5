"""The tree building kernel."""

import triton
import triton.language as tl

from infernel.device.pdl import await_inputs
from infernel.device.strided import Heads, Vector, heads_of, load_at, matrix_pointers, vector_of
from infernel.runtime.plan import Launch, Plan, ceil_div, clamp, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant
from infernel.speculative.tree import BuildTree
from infernel.speculative.tuning import TREE, TreeConfig


@triton.jit
def _find_parents(
    parents: Heads,
    selected: Heads,
    request: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCKS: tl.constexpr,
    NODES: tl.constexpr,
    BLOCK_NODES: tl.constexpr,
    PADDED_NODES: tl.constexpr,
) -> tl.tensor:
    """Of every node; -1 for the root and orphans."""
    node = tl.arange(0, PADDED_NODES)
    candidate = tl.load(matrix_pointers(selected, request, node - 1), (node > 0) & (node < NODES), -1)
    block = tl.where(candidate >= 0, candidate // TOP_K, -1)
    has_block = (block > 0) & (block < BLOCKS)
    wanted = tl.load(matrix_pointers(parents, request, block), has_block, 0)
    first = tl.full((PADDED_NODES,), NODES, tl.int32)
    for start in range(1, NODES, BLOCK_NODES):
        other = start + tl.arange(0, BLOCK_NODES)
        held = tl.load(matrix_pointers(selected, request, other - 1), other < NODES, 0)
        first = tl.minimum(first, tl.min(tl.where(wanted[:, None] == held[None, :], other[None, :], NODES), 1))
    parent = tl.where(block == 0, 0, tl.where(has_block & (first < NODES), first, -1))

    # A walk upwards meets the root within NODES steps, unless it has entered a cycle.
    up = tl.maximum(parent, 0)
    cursor, steps = up, 0
    while (tl.max(cursor) > 0) & (steps < NODES):
        parent = tl.where(cursor == node, -1, parent)
        cursor = tl.gather(up, cursor, 0)
        steps += 1
    return parent


@triton.jit
def _first_column(flags: tl.tensor) -> tl.tensor:
    PADDED_NODES: tl.constexpr = flags.shape[1]
    first = tl.min(tl.where(flags, tl.arange(0, PADDED_NODES)[None, :], PADDED_NODES), 1)
    return tl.where(first < PADDED_NODES, first, -1)


@triton.jit(do_not_specialize=["mask_size"])
def build_tree_kernel(
    parents: Heads,
    selected: Heads,
    seq_lens: Vector,
    mask: Heads,
    flat_mask: Vector,
    mask_size: tl.int64,
    positions: Vector,
    node_index: Heads,
    first_child: Heads,
    next_sibling: Heads,
    TOP_K: tl.constexpr,
    BLOCKS: tl.constexpr,
    NODES: tl.constexpr,
    BLOCK_NODES: tl.constexpr,
    PADDED_NODES: tl.constexpr,
    BLOCK_LENGTHS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program describes BLOCK_NODES nodes of one tree. Latency limits it, so the walks stay in registers."""
    await_inputs(PDL)
    request = tl.program_id(0).to(tl.int64)
    length = tl.load(seq_lens.pointer + request * seq_lens.stride).to(tl.int64)
    if flat_mask is not None:
        lengths = tl.zeros((BLOCK_LENGTHS,), tl.int64)
        for start in range(0, tl.program_id(0), BLOCK_LENGTHS):
            earlier = start + tl.arange(0, BLOCK_LENGTHS)
            lengths += load_at(seq_lens, earlier, earlier < request)
    parent = _find_parents(parents, selected, request, TOP_K, BLOCKS, NODES, BLOCK_NODES, PADDED_NODES)

    node = tl.program_id(1) * BLOCK_NODES + tl.arange(0, BLOCK_NODES)
    column = tl.arange(0, PADDED_NODES)[None, :]
    sees = (column == node[:, None]) | (column == 0)
    own_parent = tl.gather(parent, node, 0)
    cursor = tl.maximum(own_parent, 0)
    while tl.max(cursor) > 0:
        sees |= column == cursor[:, None]
        cursor = tl.maximum(tl.gather(parent, cursor, 0), 0)

    is_node, row = node < NODES, request * NODES + node
    is_sibling = (parent[None, :] == own_parent[:, None]) & (own_parent[:, None] >= 0) & (column > node[:, None])
    tl.store(positions.pointer + row * positions.stride, length + tl.sum(sees.to(tl.int32), 1) - 1, is_node)
    tl.store(matrix_pointers(node_index, request, node), row, is_node)
    tl.store(matrix_pointers(first_child, request, node), _first_column(parent[None, :] == node[:, None]), is_node)
    tl.store(matrix_pointers(next_sibling, request, node), _first_column(is_sibling), is_node)
    is_entry = is_node[:, None] & (column < NODES)
    if flat_mask is None:
        tl.store(matrix_pointers(mask, row[:, None], column), sees, is_entry)
    else:
        place = NODES * (tl.sum(lengths) + request * NODES) + node[:, None] * (length + NODES) + length + column
        tl.store(flat_mask.pointer + place * flat_mask.stride, sees, is_entry & (place >= 0) & (place < mask_size))


def _plan(call: BuildTree, target: Target, config: TreeConfig) -> Plan:
    requests, nodes = call.shape
    columns = next_power_of_2(max(nodes, 2))
    rows = clamp(config.max_tile // columns, 2, columns)
    is_flat = call.mask.ndim == 1
    matrices = "parents", "selected", "node_index", "first_child", "next_sibling"
    arguments = {
        **{name: heads_of(getattr(call, name)) for name in matrices},
        "seq_lens": vector_of(call.seq_lens),
        "mask": None if is_flat else heads_of(call.mask),
        "flat_mask": vector_of(call.mask) if is_flat else None,
        "mask_size": call.mask.numel(),
        "positions": vector_of(call.positions),
        "TOP_K": call.top_k,
        "BLOCKS": call.parents.shape[1],
        "NODES": nodes,
        "BLOCK_NODES": rows,
        "PADDED_NODES": columns,
        "BLOCK_LENGTHS": config.block_lengths,
    }
    warps = clamp(rows * columns // config.entries_per_warp, 1, 8)
    return [Launch(build_tree_kernel, (requests, ceil_div(nodes, rows)), arguments, warps)]


PORTABLE = Variant(name="portable", configure=TREE, plan=_plan)
