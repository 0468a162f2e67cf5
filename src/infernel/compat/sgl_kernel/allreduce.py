"""SGLang's custom all-reduce, in its CUDA, ROCm and MSCCL++ forms.

`init_custom_ar`, `register_buffer` and `get_graph_buffer_ipc_meta` take their ROCm form on a HIP build of PyTorch.
"""

import itertools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from infernel.comm import ipc
from infernel.comm.communicator import sum_over_group, warn_of_fallback
from infernel.comm.peers import DEFAULT_TIMEOUT, ROW_BYTES, Peers
from infernel.comm.reduce import HEADER_BYTES, check_message, check_ranks
from infernel.compat.sgl_kernel._ops import RAW
from infernel.runtime.checks import check_tensor, require, require_tensor

__all__ = [
    "all_reduce",
    "all_reduce_reg",
    "all_reduce_unreg",
    "allocate_meta_buffer",
    "dispose",
    "get_graph_buffer_ipc_meta",
    "get_meta_buffer_ipc_handle",
    "init_custom_ar",
    "meta_size",
    "mscclpp_allreduce",
    "mscclpp_generate_unique_id",
    "mscclpp_init_context",
    "register_buffer",
    "register_graph_buffers",
]

TIMEOUT = DEFAULT_TIMEOUT
"""Seconds that the kernels of contexts made from now on wait for their peers."""

_ID_BYTES = 128
_ONE_NODE, _TWO_NODES = 1, 2
# The engine tests a context for truth, so none is 0.
_keys = itertools.count(1)
_contexts: dict[int, Peers] = {}
_mscclpp_contexts: dict[int, Callable[[Tensor, Tensor], None]] = {}


def _untraceable(*arguments: Any) -> NoReturn:
    raise RuntimeError("the all-reduce's set-up calls cannot be traced")


def _context(fa: int) -> Peers:
    if fa not in _contexts:
        raise ValueError(f"fa must be a context from init_custom_ar that has not been disposed, got {fa}")
    return _contexts[fa]


def _add_context(workspaces: list[int], rank_data: Tensor, rank: int, mappings: ipc.Mappings | None = None) -> int:
    require_tensor("rank_data", rank_data)
    is_usable = rank_data.is_contiguous() and rank_data.nbytes >= ROW_BYTES
    require(is_usable, "rank_data", f"be contiguous, with {ROW_BYTES} bytes or more", f"shape {list(rank_data.shape)}")
    fa = next(_keys)
    _contexts[fa] = Peers(workspaces, rank, rank_data, TIMEOUT, mappings)
    return fa


def _as_tensor(data: bytes) -> Tensor:
    return torch.tensor(list(data), dtype=torch.uint8, device="cpu")


def _as_bytes(handles: bytes | Sequence[int]) -> bytes:
    if isinstance(handles, str):
        raise TypeError("handles must hold bytes, got str")
    return handles if isinstance(handles, bytes) else bytes(value % 256 for value in handles)


def _exports(handles: Sequence[bytes], offsets: Sequence[int]) -> list[tuple[bytes, int]]:
    require(len(handles) == len(offsets), "handles", f"be {len(offsets)}, as offsets are", len(handles))
    return list(zip(map(_as_bytes, handles), offsets, strict=True))


@RAW.define("meta_size() -> int", lambda: HEADER_BYTES)
def meta_size() -> int:
    """The bytes at the front of a meta buffer, which must be zero when its context is made."""
    return HEADER_BYTES


@RAW.define("init_custom_ar(int[] ipc_tensors, Tensor rank_data, int rank, bool full_nvlink) -> int", _untraceable)
def init_custom_ar(ipc_tensors: list[int], rank_data: Tensor, rank: int, full_nvlink: bool) -> int:
    """A context over every rank's meta buffer, given as addresses in this process. `full_nvlink` is ignored."""
    return _add_context(ipc_tensors, rank_data, rank)


def _rocm_init_custom_ar(
    meta: Tensor, rank_data: Tensor, handles: list[bytes], offsets: list[int], rank: int, full_nvlink: bool
) -> int:
    """A context over this rank's `meta` and the others', given as handles. `full_nvlink` is ignored."""
    require_tensor("meta", meta)
    require(meta.nbytes >= HEADER_BYTES, "meta", f"have meta_size() = {HEADER_BYTES} bytes or more", meta.nbytes)
    check_ranks(rank, len(offsets))
    mappings = ipc.Mappings(meta.device)
    fa = _add_context(mappings.addresses(meta.data_ptr(), rank, _exports(handles, offsets)), rank_data, rank, mappings)
    _contexts[fa].buffers.append(meta)
    return fa


@RAW.define("dispose(int fa) -> ()")
def dispose(fa: int) -> None:
    """Waits for the device, and unmaps what the context mapped. The caller's memory stays."""
    _context(fa).close()
    del _contexts[fa]


@RAW.define("register_buffer(int fa, int[] fake_ipc_ptrs) -> ()")
def register_buffer(fa: int, fake_ipc_ptrs: list[int]) -> None:
    """Registers a buffer by its address for every rank."""
    _context(fa).register(fake_ipc_ptrs)


def _rocm_register_buffer(fa: int, t: Tensor, handles: list[bytes], offsets: list[int]) -> None:
    """Registers this rank's `t` and the others', given as handles."""
    require_tensor("t", t)
    peers = _context(fa)
    peers.register(peers.mappings.addresses(t.data_ptr(), peers.rank, _exports(handles, offsets)))
    peers.buffers.append(t)


@RAW.define("all_reduce(int fa, Tensor inp, Tensor(a!) out, int reg_buffer, int reg_buffer_sz_bytes) -> ()")
def all_reduce(fa: int, inp: Tensor, out: Tensor, reg_buffer: int, reg_buffer_sz_bytes: int) -> None:
    """Sums `inp` over the ranks: through `reg_buffer`, or where it is if that is 0."""
    if torch.compiler.is_compiling():
        return RAW.ops.all_reduce(fa, inp, out, reg_buffer, reg_buffer_sz_bytes)
    _reduce(_context(fa), inp, out, reg_buffer, reg_buffer_sz_bytes)


def _reduce(peers: Peers, inp: Tensor, out: Tensor, staging: int, room: int) -> None:
    _check_message(inp, out)
    if staging and inp.nbytes > room:
        raise ValueError(f"inp must fit the {room} bytes of the buffer that it is staged in, got {inp.nbytes}")
    peers.reduce(inp, out, staging or None)


def _check_message(inp: Tensor, out: Tensor) -> None:
    require_tensor("inp", inp)
    require_tensor("out", out)
    check_message(inp, out, "inp")


@RAW.define("all_reduce_reg(int fa, Tensor inp, Tensor(a!) out) -> ()")
def all_reduce_reg(fa: int, inp: Tensor, out: Tensor) -> None:
    """Sums `inp`, which is registered or being captured, over the ranks."""
    all_reduce(fa, inp, out, 0, 0)


@RAW.define("all_reduce_unreg(int fa, Tensor inp, Tensor(a!) reg_buffer, Tensor(b!) out) -> ()")
def all_reduce_unreg(fa: int, inp: Tensor, reg_buffer: Tensor, out: Tensor) -> None:
    """Sums `inp` over the ranks, through the registered `reg_buffer`."""
    if torch.compiler.is_compiling():
        return RAW.ops.all_reduce_unreg(fa, inp, reg_buffer, out)
    require_tensor("reg_buffer", reg_buffer)
    all_reduce(fa, inp, out, reg_buffer.data_ptr(), reg_buffer.nbytes)


@RAW.define("get_graph_buffer_ipc_meta(int fa) -> (int[], int[])", _untraceable)
def get_graph_buffer_ipc_meta(fa: int) -> tuple[list[int], list[int]]:
    """The handles, one integer a byte, and the offsets of the inputs captured since the last registration."""
    exports = _context(fa).export_captured()
    return [byte for handle, _ in exports for byte in handle], [offset for _, offset in exports]


def _rocm_get_graph_buffer_ipc_meta(fa: int) -> tuple[Tensor, list[int]]:
    """The handles, as one CPU uint8 tensor, and the offsets of the inputs captured since the last registration."""
    exports = _context(fa).export_captured()
    return _as_tensor(b"".join(handle for handle, _ in exports)), [offset for _, offset in exports]


@RAW.define("register_graph_buffers(int fa, int[][] handles, int[][] offsets) -> ()")
def register_graph_buffers(fa: int, handles: list[list[int]] | list[bytes], offsets: list[list[int]]) -> None:
    """Takes every rank's `get_graph_buffer_ipc_meta`, in rank order. The graphs may be replayed after this."""
    require(len(handles) == len(offsets), "handles", f"be {len(offsets)}, as offsets are", len(handles))
    size = ipc.HANDLE_BYTES
    split = [[data[at : at + size] for at in range(0, len(data), size)] for data in map(_as_bytes, handles)]
    _context(fa).register_captured(list(map(_exports, split, offsets)))


@RAW.define("allocate_meta_buffer(int size) -> Tensor", _untraceable)
def allocate_meta_buffer(size: int) -> Tensor:
    """Zeroed int8 `[size]` on the current device, in an allocation of its own."""
    require(size > 0, "size", "be positive", size)
    return ipc.driver_for(ipc.default_device()).allocate(size)


@RAW.define("get_meta_buffer_ipc_handle(Tensor inp) -> Tensor", _untraceable)
def get_meta_buffer_ipc_handle(inp: Tensor) -> Tensor:
    """The CPU uint8 `[64]` handle of a tensor that starts its allocation."""
    require_tensor("inp", inp)
    handle, offset = ipc.driver_for(inp.device).export(inp.data_ptr())
    require(not offset, "inp", "be at the start of its allocation", f"one {offset} bytes into it")
    return _as_tensor(handle)


@RAW.define("mscclpp_generate_unique_id() -> Tensor", _untraceable)
def mscclpp_generate_unique_id() -> Tensor:
    """CPU uint8 `[128]`, which names one rendezvous."""
    return _as_tensor(os.urandom(_ID_BYTES))


def _rendezvous(names: Iterator[str], rank: int, world_size: int, value: Any) -> list[Any]:
    """Every rank's `value`, through the default group's store, which processes outside these ranks need not join."""
    store, name = dist.distributed_c10d._get_default_store(), next(names)
    store.set(f"{name}/{rank}", json.dumps(value))
    return [json.loads(store.get(f"{name}/{peer}")) for peer in range(world_size)]


def _share_scratch(meet: Callable[[Any], list[Any]], rank: int, scratch: Tensor) -> Callable[[Tensor, Tensor], None]:
    """Lays a workspace and a staging buffer into `scratch`. If a test sum through them fails, it uses the group."""
    require_tensor("scratch", scratch)
    require(scratch.is_contiguous(), "scratch", "be contiguous", f"strides {scratch.stride()}")
    least = HEADER_BYTES + 256
    require(scratch.nbytes >= least, "scratch", f"have {least} bytes or more", scratch.nbytes)
    handle, offset = ipc.driver_for(scratch.device).export(scratch.data_ptr())
    # The copy blocks, so the counters are clear before any peer learns where they are.
    with torch.inference_mode():
        header = scratch.view(-1).view(torch.uint8)[:HEADER_BYTES]
        header.copy_(torch.zeros_like(header, device="cpu"))
    handles, offsets, sizes = zip(*meet([list(handle), offset, scratch.nbytes]), strict=True)
    room = (min(sizes) - HEADER_BYTES) // 256 * 128
    mappings = ipc.Mappings(scratch.device)
    workspaces = mappings.addresses(scratch.data_ptr(), rank, _exports(handles, offsets))
    peers = Peers(workspaces, rank, scratch.new_empty(ROW_BYTES, dtype=torch.uint8), TIMEOUT, mappings)
    staging = [workspace + HEADER_BYTES + room for workspace in workspaces]
    peers.buffers.append(scratch)
    sources = peers.register(staging)
    # Loading the kernels takes the ranks unequal times, which the test sum would not wait out.
    meet(None)
    if any(problems := meet(peers.probe(sources))):
        peers.close()
        warn_of_fallback(problems)
        return _join_group(meet)
    return partial(_reduce, peers, staging=staging[rank], room=room)


def _join_group(meet: Callable[[Any], list[Any]]) -> Callable[[Tensor, Tensor], None]:
    members = sorted(meet(dist.get_rank()))
    group = None if len(members) == dist.get_world_size() else dist.new_group(members, use_local_synchronization=True)

    def reduce(inp: Tensor, out: Tensor) -> None:
        _check_message(inp, out)
        sum_over_group(inp, out, group)

    return reduce


@RAW.define(
    "mscclpp_init_context(Tensor unique_id, int rank, int world_size, Tensor scratch, Tensor put_buffer, "
    "int nranks_per_node, int[] rank_to_node, int[] rank_to_ib, int context_selection) -> int",
    _untraceable,
)
def mscclpp_init_context(
    unique_id: Tensor,
    rank: int,
    world_size: int,
    scratch: Tensor,
    put_buffer: Tensor,
    nranks_per_node: int,
    rank_to_node: list[int],
    rank_to_ib: list[int],
    context_selection: int,
) -> int:
    """A blocking collective, after `torch.distributed` is initialised.

    Selection 1, for one node, runs the kernels inside `scratch`. Selection 2 uses `torch.distributed`'s all-reduce.
    """
    require_tensor("unique_id", unique_id)
    check_tensor("unique_id", unique_id, torch.uint8, [_ID_BYTES])
    require(context_selection in (_ONE_NODE, _TWO_NODES), "context_selection", "be 1 or 2", context_selection)
    require(0 <= rank < world_size, "rank", f"be from 0 to {world_size - 1}", rank)
    if context_selection == _ONE_NODE:
        check_ranks(rank, world_size)
        require(len(set(rank_to_node)) == 1, "rank_to_node", "name one node for context_selection 1", rank_to_node)
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("mscclpp_init_context needs torch.distributed.init_process_group to have been called")
    names = (f"infernel/{bytes(unique_id.tolist()).hex()}/{meeting}" for meeting in itertools.count())
    meet = partial(_rendezvous, names, rank, world_size)
    context = next(_keys)
    is_one_node = context_selection == _ONE_NODE
    _mscclpp_contexts[context] = _share_scratch(meet, rank, scratch) if is_one_node else _join_group(meet)
    return context


@RAW.define("mscclpp_allreduce(int context, Tensor inp, Tensor(a!) out, int nthreads, int nblocks) -> ()")
def mscclpp_allreduce(context: int, inp: Tensor, out: Tensor, nthreads: int, nblocks: int) -> None:
    """Sums `inp` over the ranks. The launch shape is ignored."""
    if torch.compiler.is_compiling():
        return RAW.ops.mscclpp_allreduce(context, inp, out, nthreads, nblocks)
    require(context in _mscclpp_contexts, "context", "come from mscclpp_init_context", context)
    _mscclpp_contexts[context](inp, out)


if torch.version.hip:
    # Their handles are bytes, which cannot cross the dispatcher, so the raw ops keep the CUDA form.
    init_custom_ar = _rocm_init_custom_ar  # type: ignore[assignment]
    register_buffer = _rocm_register_buffer  # type: ignore[assignment]
    get_graph_buffer_ipc_meta = _rocm_get_graph_buffer_ipc_meta  # type: ignore[assignment]
