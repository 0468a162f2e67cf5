"""Checked mode's search for pairs of a block copy that would race."""

import torch
from torch import Tensor


def check_no_races(
    sources: list[Tensor], destinations: list[Tensor], source_ids: Tensor, destination_ids: Tensor
) -> None:
    """Raises if a pair writes what another reads or writes. Blocks are compared by address, so views count too."""
    read, written = source_ids.long().cpu(), destination_ids.long().cpu()
    last_read, last_written = (min(map(len, tensors), default=0) - 1 for tensors in (sources, destinations))
    pair = ((read >= 0) & (read <= last_read) & (written >= 0) & (written <= last_written)).nonzero().view(-1)
    copies = [
        torch.cat([_spans(source, read[pair]), _spans(destination, written[pair])], 1)
        for source, destination in zip(sources, destinations, strict=True)
        if source.numel()
    ]
    if not copies or not len(pair):
        return
    # Repeating a copy changes nothing, and nor does copying a block onto itself.
    spans, inverse = torch.cat(copies).unique(dim=0, return_inverse=True)
    owner = pair.new_zeros(len(spans)).scatter_reduce_(0, inverse, pair.repeat(len(copies)), "amin", include_self=False)
    moves = spans[:, 0] != spans[:, 2]
    order = spans[moves, 2].argsort(stable=True)
    (read_start, read_end, start, end), owner = spans[moves][order].T.contiguous(), owner[moves][order]
    for first in (end[:-1] > start[1:]).nonzero()[:1].view(-1).tolist():
        _refuse(int(owner[first + 1]), written, f"destination_ids[{owner[first]}] also writes")
    # The writes are now disjoint and sorted, so only the last that starts before a read ends can reach into it.
    last = torch.searchsorted(start, read_end) - 1
    for first in ((last >= 0) & (end[last] > read_start)).nonzero()[:1].view(-1).tolist():
        _refuse(int(owner[last[first]]), written, f"source_ids[{owner[first]}] reads")


def _spans(tensor: Tensor, ids: Tensor) -> Tensor:
    """For each block, the address where it starts and the one where its first gap does."""
    run = 1
    for stride, size in sorted(zip(tensor.stride()[1:], tensor.shape[1:], strict=True)):
        run *= size if stride == run else 1
    start = tensor.data_ptr() + ids * (tensor.stride(0) * tensor.itemsize)
    return torch.stack([start, start + run * tensor.itemsize], 1)


def _refuse(index: int, written: Tensor, other: str) -> None:
    raise ValueError(
        f"copy_blocks: destination_ids[{index}] must be a block that no other pair uses, as they are copied in no "
        f"order (it overlaps the one that {other}), got {written[index]}"
    )
