"""Copying whole blocks within and between caches, on a GPU or in host memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.cache.pinned import record_stream
from infernel.cache.races import check_no_races
from infernel.runtime.backend import is_dry_run
from infernel.runtime.bounds import Bound, Bounds
from infernel.runtime.call import Call
from infernel.runtime.call_cache import check_values
from infernel.runtime.checks import INDICES, WORDS, check_tensor, require, require_tensor
from infernel.runtime.mode import current_mode
from infernel.runtime.op import define_op
from infernel.runtime.schema import Schema


def copy_blocks(
    sources: Sequence[Tensor],
    destinations: Sequence[Tensor],
    source_ids: Tensor,
    destination_ids: Tensor,
    *,
    max_programs: int | None = None,
) -> None:
    """Does `destinations[n][destination_ids[i]] = sources[n][source_ids[i]]` for every `n` and `i`, bit for bit.

    Tensors that share their strides, such as the layers of one cache, take one launch together. The GPU reads
    and writes pinned host memory directly, in stream order. Pageable memory and other GPUs go through a staging
    buffer instead, which waits for the host and cannot be captured in a graph. As with `Tensor.copy_`, a pinned tensor
    may be dropped at once: PyTorch does not reuse its memory until the copy is done.

    Pairs are copied at the same time, in no order. So no pair may write a block that another reads or writes, as
    `i -> i + 1` within one cache would. Checked mode names such a pair.

    Args:
        sources: Tensors `[blocks, ...]` of any dtype and layout.
        destinations: One for each source, with its dtype and block shape. It may be that source.
        source_ids: `[pairs]`, int32 or int64. It is copied to the tensors' device if it is elsewhere.
        destination_ids: Likewise. A pair with either id out of range is skipped.
        max_programs: Launch no more programs than this, to leave the rest of the GPU to other streams. By default
            a copy to or from host memory takes a few, and any other takes the whole GPU.
    """
    sources, destinations = _tensors("sources", sources), _tensors("destinations", destinations)
    require_tensor("source_ids", source_ids)
    require_tensor("destination_ids", destination_ids)
    tensors = [tensor for tensor in sources + destinations if isinstance(tensor, Tensor)]
    gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
    if not gpus:
        # With ids on a GPU the kernel would run there, on memory that it may be unable to reach.
        ids = [ids.cpu() if ids.is_cuda else ids for ids in (source_ids, destination_ids)]
        return _run(*ids, sources, destinations, max_programs)
    device = next(iter(gpus))
    if len(gpus) == 1 and all(tensor.is_cuda or tensor.is_pinned() for tensor in tensors):
        _run(_send(source_ids, device), _send(destination_ids, device), sources, destinations, max_programs)
        return record_stream([tensor for tensor in tensors if not tensor.is_cuda], device)
    call = _SCHEMA.bind((source_ids, destination_ids, sources, destinations, max_programs))
    call.check()
    if is_dry_run():
        return
    if current_mode().check:
        check_values(call)
    call.reference(torch.float32)


def _tensors(name: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    if not isinstance(tensors, Iterable):
        raise TypeError(f"{name} must be a list of tensors, got {type(tensors).__name__}")
    return list(tensors)


def _send(ids: Tensor, device: torch.device) -> Tensor:
    # A pinned list is copied with a wait, or the caller could change it before the GPU has read it.
    return ids if ids.device == device else ids.to(device, non_blocking=not ids.is_pinned())


@dataclass
class CopyBlocks(Call):
    source_ids: Tensor
    destination_ids: Tensor
    sources: list[Tensor]
    destinations: list[Tensor]
    max_programs: int | None

    variants = ("infernel.cache.copy_kernel:WHOLE_GPU", "infernel.cache.copy_kernel:PORTABLE")
    writes = ("destinations",)
    may_be_on_host = ("sources", "destinations")
    may_be_windows = ("destinations",)

    def check(self) -> None:
        check_tensor("source_ids", self.source_ids, INDICES, ["pairs"])
        check_tensor("destination_ids", self.destination_ids, INDICES, self.source_ids.shape)
        require(self.max_programs is None or self.max_programs > 0, "max_programs", "be positive", self.max_programs)
        count = len(self.sources)
        require(
            len(self.destinations) == count,
            "destinations",
            f"be as many as the {count} sources",
            len(self.destinations),
        )
        for index, (source, destination) in enumerate(zip(self.sources, self.destinations, strict=True)):
            require(source.ndim, f"sources[{index}]", "have shape [blocks, ...]", "a scalar")
            require(source.itemsize in WORDS, f"sources[{index}]", "have elements of 8 bytes or fewer", source.dtype)
            check_tensor(f"destinations[{index}]", destination, source.dtype, ["blocks", *source.shape[1:]])

    def bounds(self) -> Bounds:
        for side, ids, tensors in (
            ("source", self.source_ids, self.sources),
            ("destination", self.destination_ids, self.destinations),
        ):
            last = min(map(len, tensors)) - 1 if tensors else None
            yield Bound(f"{side}_ids", ids, None, last, f"a block of every {side}, or negative for padding")
        check_no_races(self.sources, self.destinations, self.source_ids, self.destination_ids)

    def reference(self, precision: torch.dtype) -> None:
        read, written = self.source_ids, self.destination_ids.to(self.source_ids.device)
        for source, destination in zip(self.sources, self.destinations, strict=True):
            valid = (read >= 0) & (read < len(source)) & (written >= 0) & (written < len(destination))
            word = WORDS[source.itemsize]
            blocks = source.view(word)[read[valid].to(source.device)]
            destination.view(word)[written[valid].to(destination.device)] = blocks.to(destination.device)

    def is_empty(self) -> bool:
        return not (self.sources and self.source_ids.shape[0])


_SCHEMA = Schema(CopyBlocks)
_run = define_op("copy_blocks", CopyBlocks)
