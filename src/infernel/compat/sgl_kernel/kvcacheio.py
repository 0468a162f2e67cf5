"""Moving token rows between KV pools, on a GPU or in host memory. Each call is one `copy_blocks`.

Within one pool, no slot may be both read and written.
`block_quota` and `num_warps_per_block` are ignored: a host transfer always takes a small grid.
"""

from collections.abc import Sequence

from torch import Tensor

import infernel
from infernel.compat._names import own_names
from infernel.compat.sgl_kernel._ops import RAW
from infernel.runtime.checks import INDICES, check_choice, check_tensor, require

__all__ = ["transfer_kv_all_layer", "transfer_kv_all_layer_mla", "transfer_kv_per_layer", "transfer_kv_per_layer_mla"]

_INDICES = "Tensor src_indices, Tensor dst_indices"
_KV = f"Tensor src_k, Tensor(a!) dst_k, Tensor src_v, Tensor(b!) dst_v, {_INDICES}"
_MLA = f"Tensor src, Tensor(a!) dst, {_INDICES}"
_LAYERS = "int num_layers, int src_layer_offset, int dst_layer_offset"
_HINTS = "int block_quota, int num_warps_per_block"


@own_names
def transfer_kv_per_layer(
    src_k: Tensor,
    dst_k: Tensor,
    src_v: Tensor,
    dst_v: Tensor,
    src_indices: Tensor,
    dst_indices: Tensor,
    io_backend: str,
    page_size: int,
    item_size: int,
    block_quota: int = 2,
    num_warps_per_block: int = 32,
) -> None:
    """Copies one layer's keys and values from the slots `src_indices` to `dst_indices`."""
    tensors = src_k, dst_k, src_v, dst_v, src_indices, dst_indices
    if _is_direct(io_backend):
        RAW.ops.transfer_kv_per_layer_direct(*tensors, page_size)
    else:
        RAW.ops.transfer_kv_per_layer(*tensors, item_size, block_quota, num_warps_per_block)


@own_names
def transfer_kv_all_layer(
    src_k: Tensor,
    dst_k: Tensor,
    src_v: Tensor,
    dst_v: Tensor,
    src_indices: Tensor,
    dst_indices: Tensor,
    io_backend: str,
    page_size: int,
    item_size: int,
    num_layers: int,
    src_layer_offset: int,
    dst_layer_offset: int,
    block_quota: int = 2,
    num_warps_per_block: int = 32,
) -> None:
    """`transfer_kv_per_layer` for every layer, in one launch."""
    tensors = src_k, dst_k, src_v, dst_v, src_indices, dst_indices
    if _is_direct(io_backend):
        RAW.ops.transfer_kv_all_layer_direct(*tensors, page_size, num_layers)
    else:
        layers = num_layers, src_layer_offset, dst_layer_offset
        RAW.ops.transfer_kv_all_layer(*tensors, item_size, *layers, block_quota, num_warps_per_block)


@own_names
def transfer_kv_per_layer_mla(
    src: Tensor,
    dst: Tensor,
    src_indices: Tensor,
    dst_indices: Tensor,
    io_backend: str,
    page_size: int,
    item_size: int,
    block_quota: int = 2,
    num_warps_per_block: int = 32,
) -> None:
    """`transfer_kv_per_layer` for one pool."""
    tensors = src, dst, src_indices, dst_indices
    if _is_direct(io_backend):
        RAW.ops.transfer_kv_per_layer_mla_direct(*tensors, page_size)
    else:
        RAW.ops.transfer_kv_per_layer_mla(*tensors, item_size, block_quota, num_warps_per_block)


@own_names
def transfer_kv_all_layer_mla(
    src: Tensor,
    dst: Tensor,
    src_indices: Tensor,
    dst_indices: Tensor,
    io_backend: str,
    page_size: int,
    item_size: int,
    num_layers: int,
    src_layer_offset: int,
    dst_layer_offset: int,
    block_quota: int = 2,
    num_warps_per_block: int = 32,
) -> None:
    """`transfer_kv_all_layer` for one pool."""
    tensors = src, dst, src_indices, dst_indices
    if _is_direct(io_backend):
        RAW.ops.transfer_kv_all_layer_mla_direct(*tensors, page_size, num_layers)
    else:
        layers = num_layers, src_layer_offset, dst_layer_offset
        RAW.ops.transfer_kv_all_layer_mla(*tensors, item_size, *layers, block_quota, num_warps_per_block)


def _is_direct(io_backend: str) -> bool:
    check_choice("io_backend", io_backend, ("kernel", "direct"))
    return io_backend == "direct"


def _copy_items(
    pools: Sequence[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    item_size: int,
    num_layers: int = 1,
    src_layer_offset: int = 0,
    dst_layer_offset: int = 0,
) -> None:
    """The kernel forms. `pools` alternates sources and destinations."""
    require(item_size > 0, "item_size", "be positive", item_size)
    require(num_layers >= 0, "num_layers", "be 0 or more", num_layers)
    sources = _items("src", pools[0::2], item_size, num_layers, src_layer_offset)
    destinations = _items("dst", pools[1::2], item_size, num_layers, dst_layer_offset)
    infernel.copy_blocks(sources, destinations, src_indices, dst_indices)


def _items(side: str, pools: Sequence[Tensor], item_size: int, layers: int, layer_offset: int) -> list[Tensor]:
    """Views `[slot, layer, item]` that count from each pool's first element to the end of its storage."""
    room = min(pool.untyped_storage().nbytes() // pool.itemsize - pool.storage_offset() for pool in pools)
    last_layer = max(layers - 1, 0) * layer_offset
    fits = layer_offset >= 0 and last_layer <= max(room - item_size, 0)
    require(fits, f"{side}_layer_offset", f"fit {layers} layers into the pool's {room} elements", layer_offset)
    shape = (room - last_layer) // item_size, layers, item_size
    return [pool.as_strided(shape, (item_size, layer_offset, 1)) for pool in pools]


def _copy_pages(
    pools: Sequence[Tensor], src_indices: Tensor, dst_indices: Tensor, page_size: int, num_layers: int | None = None
) -> None:
    """The direct forms. Only the first index of each page is read."""
    check_tensor("src_indices", src_indices, INDICES, ["tokens"])
    check_tensor("dst_indices", dst_indices, INDICES, src_indices.shape)
    count = len(src_indices)
    require(page_size > 0 and count % page_size == 0, "page_size", f"be positive and divide {count} indices", page_size)
    pages = [_pages(pool, page_size, num_layers) for pool in pools]
    infernel.copy_blocks(pages[0::2], pages[1::2], src_indices[::page_size], dst_indices[::page_size])


def _pages(pool: Tensor, page_size: int, layers: int | None) -> Tensor:
    """A view whose block `i` is the page that starts at slot `i`, aligned or not."""
    expectation = "have shape [slots, ...]" if layers is None else "have shape [layers, slots, ...]"
    require(pool.ndim > (layers is not None), "each pool", expectation, list(pool.shape))
    if layers is not None:
        require(0 <= layers <= len(pool), "num_layers", f"be from 0 to the pool's {len(pool)}", layers)
        pool = pool[:layers].transpose(0, 1)
    starts = max(len(pool) - page_size + 1, 0)
    return pool.as_strided((starts, page_size, *pool.shape[1:]), (pool.stride(0), *pool.stride()))


def _define_raw_ops(suffix: str, tensors: str, pools: int) -> None:
    """The dispatcher passes arguments by position: the pools, the indices, the sizes, and last the two hints."""
    for scope, sizes in ("per", "int item_size"), ("all", f"int item_size, {_LAYERS}"):
        schema = f"transfer_kv_{scope}_layer{suffix}({tensors}, {sizes}, {_HINTS}) -> ()"
        RAW.define(schema)(lambda *arguments: _copy_items(arguments[:pools], *arguments[pools:-2]))
    for scope, sizes in ("per", "int page_size"), ("all", "int page_size, int num_layers"):
        schema = f"transfer_kv_{scope}_layer{suffix}_direct({tensors}, {sizes}) -> ()"
        RAW.define(schema)(lambda *arguments: _copy_pages(arguments[:pools], *arguments[pools:]))


_define_raw_ops("", _KV, 4)
_define_raw_ops("_mla", _MLA, 2)
