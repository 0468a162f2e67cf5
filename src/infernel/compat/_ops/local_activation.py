"""SwiGLU on the rows of local experts, with the roundings of SGLang's expert-parallel layer."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from infernel.compat._ops.local_scatter import check_local_scales, put_rows
from infernel.moe.pairs import id_bound, local_experts
from infernel.quant.absmax import E4M3S, reciprocal
from infernel.runtime.bounds import Bounds
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, INDICES, check_tensor, require
from infernel.runtime.formats import round_in_range
from infernel.runtime.op import define_op


def activate_local_rows(
    x: Tensor, ids: Tensor, scales: Tensor | None, out: Tensor, first_expert: int, expert_count: int
) -> None:
    """`out = (silu(gate) * up) * (1 / scale)`, with each step rounded to the dtype of `x` if it is in its range.

    Args:
        x: `[rows, 2 * width]`, the gate followed by `up`. fp16, bf16 or fp32.
        ids: Each row's expert. Those from `first_expert` on, `expert_count` in all, are local; other rows are skipped.
        scales: fp32, one for each local expert. 0 gives zeros.
        out: `[rows, width]`, in one of those three dtypes or in e4m3, which saturates.
    """
    _run(x, ids, scales, out, first_expert, expert_count)


@dataclass
class ActivateLocalRows(Call):
    x: Tensor
    ids: Tensor
    scales: Tensor | None
    out: Tensor
    first_expert: int
    expert_count: int

    variants = ("infernel.compat._ops.local_rows_kernel:PORTABLE_ACTIVATION",)
    writes = ("out",)

    def check(self) -> None:
        check_tensor("x", self.x, FLOATS, ["rows", "2 * width"])
        require(self.x.shape[1] % 2 == 0, "x", "have an even last dimension", self.x.shape[1])
        check_tensor("ids", self.ids, INDICES, [self.x.shape[0]])
        check_local_scales(self.scales, self.expert_count)
        check_tensor("out", self.out, FLOATS + E4M3S, [self.x.shape[0], self.x.shape[1] // 2])

    def bounds(self) -> Bounds:
        yield id_bound(self.ids, self.first_expert, self.expert_count)

    def reference(self, precision: torch.dtype) -> None:
        experts = local_experts(self.ids, self.first_expert, self.expert_count)
        (rows,) = (experts >= 0).nonzero(as_tuple=True)
        (gate, up), dtype = self.x[rows].to(precision).tensor_split(2, 1), self.x.dtype
        values = round_in_range(round_in_range(F.silu(gate), dtype) * up, dtype)
        if self.scales is not None:
            factors = round_in_range(reciprocal(self.scales[experts[rows]]), dtype)
            values = round_in_range(values * factors[:, None], dtype)
        put_rows(self.out, rows, values)

    def is_empty(self) -> bool:
        return not self.out.numel()


_run = define_op("activate_local_rows", ActivateLocalRows)
