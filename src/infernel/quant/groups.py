"""Groups of rows along K that share a scale. The last may be short, so their count does not fix their size."""

import torch.nn.functional as F
from torch import Tensor

from infernel.runtime.checks import require
from infernel.runtime.formats import group_size_of
from infernel.runtime.plan import ceil_div

# The sizes that GPTQ's and AWQ's quantizers offer.
USUAL_SIZES = (16, 32, 64, 128, 256, 512, 1024)


def check_groups(name: str, count: int, k: int, stated: int | None) -> None:
    """Without a stated size the groups split K evenly, unless a usual size would give as many with a short last one."""
    require(0 < count <= k, name, f"have from 1 to K = {k} groups", count)
    if stated is not None:
        require(stated > 0 or stated == -1, "group_size", "be positive, or -1 for all of K", stated)
        wanted = ceil_div(k, group_size_of(count, k, stated))
        require(count == wanted, name, f"have {wanted} groups, for K = {k} and a group_size of {stated}", count)
        return
    # The other libraries' calls raise this too, and have no such argument.
    advice = "unless infernel's own op is given group_size"
    require(k % count == 0, name, f"have a number of groups that divides K = {k}, {advice}", count)
    for size in USUAL_SIZES:
        is_rival = count > 1 and k % size and ceil_div(k, size) == count
        readings = f"{count} groups for K = {k}: of {k // count} each, or of {size} with a short last one"
        require(not is_rival, name, f"leave no doubt about the size of a group, {advice}", readings)


def decode_groups(codes: Tensor, zeros: Tensor, scales: Tensor, stated: int | None) -> Tensor:
    """`(code - zero) * scale` in the dtype of `scales`."""
    count, k = len(scales), len(codes)
    size = group_size_of(count, k, stated)
    if count * size > k:
        codes = F.pad(codes, (0, 0, 0, count * size - k))
    grouped = codes.to(scales.dtype).unflatten(0, (count, size))
    return ((grouped - zeros.to(scales.dtype)[:, None]) * scales[:, None]).flatten(0, 1)[:k]
