"""The step of an fp16 layer that brings its activations into fp16's range."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.runtime.call import OPS, Call

# A row's largest magnitude gets this exponent, the highest from which rounding cannot reach infinity.
TOP_EXPONENT = 14


@dataclass
class NarrowRows(Call):
    """`x` is about `out * scales`. The scales are powers of two, so a row loses nothing but its rounding to fp16."""

    x: Tensor
    """fp32 `[rows, width]`."""
    out: Tensor
    scales: Tensor
    """fp32 `[rows]`."""

    op = "narrow_rows"
    variants = ("infernel.moe.narrow_kernel:PORTABLE",)
    writes = ("out", "scales")

    def check(self) -> None:
        """The layer allocates all three."""

    def reference(self, precision: torch.dtype) -> None:
        exponent = (self.x.abs().amax(1).view(torch.int32) >> 23 & 0xFF) - TOP_EXPONENT
        self.scales.copy_((exponent.clamp(min=1) << 23).view(torch.float32))
        self.out.copy_(self.x / self.scales[:, None])

    def is_empty(self) -> bool:
        return not self.x.shape[0]


# It is only ever a step, so PyTorch need not know it. An override finds it here.
OPS[NarrowRows.op] = NarrowRows
