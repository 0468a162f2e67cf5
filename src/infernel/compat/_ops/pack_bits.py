"""Packs segments of flags into bits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.runtime.bounds import Bound, Bounds, ascending
from infernel.runtime.call import Call
from infernel.runtime.checks import INDICES, check_tensor, require
from infernel.runtime.op import define_op


def pack_bits(flags: Tensor, starts: Tensor, out_starts: Tensor, out: Tensor) -> None:
    """Packs each segment into bytes of its own, least significant bit first, and fills the last with zeros.

    Other bytes of `out` stay as they are. Nothing outside `flags` is read, and nothing outside `out` is written.

    Args:
        flags: bool or uint8 `[length]`. Anything but 0 is a 1.
        starts: int32 or int64 `[segments + 1]`. Segment `s` is `flags[starts[s] : starts[s + 1]]`.
        out_starts: int32 or int64 `[segments]`, where each segment's bytes begin.
        out: uint8 `[bytes]`.
    """
    _run(flags, starts, out_starts, out)


@dataclass
class PackBits(Call):
    flags: Tensor
    starts: Tensor
    out_starts: Tensor
    out: Tensor

    variants = ("infernel.compat._ops.pack_bits_kernel:PORTABLE",)
    writes = ("out",)

    def check(self) -> None:
        check_tensor("flags", self.flags, (torch.bool, torch.uint8), ("length",))
        check_tensor("starts", self.starts, INDICES, ("segments + 1",))
        require(self.starts.shape[0], "starts", "have at least one element", "none")
        check_tensor("out_starts", self.out_starts, INDICES, (self.starts.shape[0] - 1,))
        check_tensor("out", self.out, torch.uint8, ("bytes",))

    def is_empty(self) -> bool:
        return not self.out_starts.shape[0]

    def bounds(self) -> Bounds:
        yield from ascending("starts", self.starts, self.flags.shape[0], "flags")
        sizes = (self.starts.diff() + 7) // 8
        yield Bound(
            "out_starts", self.out_starts, 0, self.out.shape[0] - sizes, "its bytes must fit into out", sizes > 0
        )

    def reference(self, precision: torch.dtype) -> None:
        starts = self.starts.long().clamp(0, self.flags.shape[0])
        sizes = (starts.diff().clamp(min=0) + 7) // 8
        segment = torch.repeat_interleave(sizes)
        byte = torch.arange(len(segment), device=sizes.device) - (sizes.cumsum(0) - sizes)[segment]
        bit = torch.arange(8, device=sizes.device)
        source = (starts[segment] + 8 * byte)[:, None] + bit
        is_inside = source < starts[segment + 1, None]
        packed = (((self.flags[source * is_inside] != 0) & is_inside) << bit).sum(1)
        place = self.out_starts[segment] + byte
        fits = (place >= 0) & (place < self.out.shape[0])
        self.out[place[fits]] = packed[fits].byte()


_run = define_op("pack_bits", PackBits)
