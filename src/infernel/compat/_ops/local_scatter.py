"""The scatter that starts SGLang's expert-parallel layer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.moe.pairs import id_bound, local_experts
from infernel.moe.rows import row_bound
from infernel.quant.absmax import E4M3S, reciprocal
from infernel.quant.fp8 import encode_fp8
from infernel.runtime.bounds import Bounds
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, INDICES, check_tensor, require
from infernel.runtime.op import define_op


def scatter_local_rows(
    x: Tensor,
    slots: Tensor,
    ids: Tensor,
    scales: Tensor | None,
    out: Tensor,
    first_expert: int,
    expert_count: int,
    per_token: bool,
) -> None:
    """`out[slots[t, j]] = x[t] * (1 / scale)` for the pairs of local experts. Other rows stay as they are.

    Args:
        x: `[tokens, width]`, fp16, bf16 or fp32.
        slots: Integers `[tokens, top_k]`. One outside `out` is skipped.
        ids: The pairs' experts. Those from `first_expert` on, `expert_count` in all, are local.
        scales: fp32, at least one for each token if `per_token`, and otherwise for each local expert. 0 gives zeros.
        out: `[rows, width]`, in one of those three dtypes or in e4m3, which saturates.
    """
    _run(x, slots, ids, scales, out, first_expert, expert_count, per_token)


def check_local_scales(scales: Tensor | None, count: int) -> None:
    if scales is not None:
        check_tensor("scales", scales, torch.float32, ["count"])
        require(scales.shape[0] >= count, "scales", f"have at least {count} elements", scales.shape[0])


def put_rows(out: Tensor, index: Tensor, values: Tensor) -> None:
    """`out[index] = values`, also for e4m3."""
    if out.dtype in E4M3S:
        out.view(torch.uint8)[index] = encode_fp8(values, 1.0, out.dtype).view(torch.uint8)
    else:
        out[index] = values.to(out.dtype)


@dataclass
class ScatterLocalRows(Call):
    x: Tensor
    slots: Tensor
    ids: Tensor
    scales: Tensor | None
    out: Tensor
    first_expert: int
    expert_count: int
    per_token: bool

    variants = ("infernel.compat._ops.local_rows_kernel:PORTABLE_SCATTER",)
    writes = ("out",)

    def check(self) -> None:
        check_tensor("x", self.x, FLOATS, ["tokens", "width"])
        check_tensor("ids", self.ids, INDICES, [self.x.shape[0], "top_k"])
        check_tensor("slots", self.slots, INDICES, self.ids.shape)
        check_local_scales(self.scales, self.x.shape[0] if self.per_token else self.expert_count)
        check_tensor("out", self.out, FLOATS + E4M3S, ["rows", self.x.shape[1]])

    def bounds(self) -> Bounds:
        yield id_bound(self.ids, self.first_expert, self.expert_count)
        yield row_bound("slots", self.slots, "out", self.out)

    def reference(self, precision: torch.dtype) -> None:
        experts = local_experts(self.ids, self.first_expert, self.expert_count)
        moves = (experts >= 0) & (self.slots >= 0) & (self.slots < self.out.shape[0])
        tokens = moves.nonzero()[:, 0]
        rows = self.x[tokens].float()
        if self.scales is not None:
            rows *= reciprocal(self.scales[tokens if self.per_token else experts[moves]])[:, None]
        put_rows(self.out, self.slots[moves], rows)

    def is_empty(self) -> bool:
        return not self.x.numel()


_run = define_op("scatter_local_rows", ScatterLocalRows)
