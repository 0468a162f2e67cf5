"""Top-k and top-p renormalisation."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.compiler import is_compiling

from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, check_tensor, require_tensor
from infernel.runtime.op import define_op
from infernel.sampling.filters import check_rows, check_setting, kept_by_rank, limits, traced_settings

MIN_MASS = 1e-8


def renormalize_probs(
    probs: Tensor, *, top_k: Tensor | int = -1, top_p: Tensor | float = 1.0, out: Tensor | None = None
) -> Tensor:
    """Zeroes the tokens that top-k and then top-p drop, and divides the rest by their sum, or by 1e-8 if that is more.

    A row with both filters off is copied unchanged. In the others NaN counts as 0.

    Args:
        probs: `[rows, vocabulary]`, fp16, bf16 or fp32.
        top_k: As in `sample_probs`.
        top_p: As in `sample_probs`.
        out: Of that shape, in any of those dtypes, and may be `probs`. Allocated like `probs` if absent.
    """
    if out is None:
        require_tensor("probs", probs)
        out = torch.empty_like(probs)
    if is_compiling():
        top_k, top_p = traced_settings(probs, top_k=top_k, top_p=top_p)
    _run(probs, out, top_k, top_p)
    return out


@dataclass
class RenormalizeProbs(Call):
    probs: Tensor
    out: Tensor
    top_k: Tensor | float
    top_p: Tensor | float

    variants = ("infernel.sampling.renormalize_kernel:PORTABLE",)
    writes = ("out",)
    unbounded = ("top_k",)

    def check(self) -> None:
        check_rows("probs", self.probs)
        check_tensor("out", self.out, FLOATS, self.probs.shape)
        check_setting("top_k", self.top_k, self.probs.shape[0], whole=True)
        check_setting("top_p", self.top_p, self.probs.shape[0])

    def is_empty(self) -> bool:
        return not self.probs.shape[0]

    def reference(self, precision: torch.dtype) -> None:
        original = self.probs.to(precision)
        probs = original.where(original > 0, 0)
        probs = probs.where(kept_by_rank(probs, probs, self.top_k, self.top_p, joint=False), 0)
        count, mass = limits(self.top_k, self.top_p, probs)
        self.out.copy_(original.where(count.isinf() & mass.isinf(), probs / probs.sum(1, True).clamp(min=MIN_MASS)))


_run = define_op("renormalize_probs", RenormalizeProbs)
