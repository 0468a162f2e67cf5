"""Groups of rows along K that share a scale. The last may be short, so their count does not fix their size."""

import torch.nn.functional as F
from torch import Tensor

from infernel.runtime.checks import require
from infernel.runtime.formats import group_size_of
from infernel.runtime.plan import ceil_div

# The sizes that GPTQ's and AWQ's quantizers offer.
USUAL_SIZES = (16, 32, 64, 128, 256, 512, 1024)


def check_groups(name: str, count: int, depth: int, stated: int | None) -> None:
    """Without a stated size the groups split K evenly, unless a usual size would give as many with a short last one."""
    require(0 < count <= depth, name, f"have from 1 to K = {depth} groups", count)
    if stated is not None:
        require(stated > 0 or stated == -1, "group_size", "be positive, or -1 for all of K", stated)
        wanted = ceil_div(depth, group_size_of(count, depth, stated))
        require(count == wanted, name, f"have {wanted} groups, for K = {depth} and a group_size of {stated}", count)
        return
    # The other libraries' calls raise this too, and have no such argument.
    advice = "unless infernel's own op is given group_size"
    require(depth % count == 0, name, f"have a number of groups that divides K = {depth}, {advice}", count)
    for size in USUAL_SIZES:
        is_rival = count > 1 and depth % size and ceil_div(depth, size) == count
        readings = f"{count} groups for K = {depth}: of {depth // count} each, or of {size} with a short last one"
        require(not is_rival, name, f"leave no doubt about the size of a group, {advice}", readings)


def decode_groups(codes: Tensor, zeros: Tensor, scales: Tensor, stated: int | None) -> Tensor:
    """`(code - zero) * scale` in the dtype of `scales`."""
    count, depth = len(scales), len(codes)
    size = group_size_of(count, depth, stated)
    if count * size > depth:
        codes = F.pad(codes, (0, 0, 0, count * size - depth))
    grouped = codes.to(scales.dtype).unflatten(0, (count, size))
    return ((grouped - zeros.to(scales.dtype)[:, None]) * scales[:, None]).flatten(0, 1)[:depth]
