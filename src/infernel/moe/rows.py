"""Moving rows between the tokens' order and the experts'."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.moe.pairs import id_bound, local_experts
from infernel.quant.absmax import E4M3S, reciprocal
from infernel.quant.fp8 import encode_fp8
from infernel.runtime.bounds import Bound, Bounds
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, INDICES, WORDS, check_tensor, require, require_tensor
from infernel.runtime.op import define_op
from infernel.runtime.plan import Plan
from infernel.runtime.target import Target


def gather_rows(x: Tensor, index: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`out[i] = x[index[i]]`, bit for bit. An index outside `x`, such as -1, gives a row of zeros.

    Args:
        x: `[rows, width]`, in any dtype of up to 8 bytes.
        index: Integers `[count]`.
        out: `[count, width]` in the dtype of `x`. Allocated if absent.
    """
    out = _result_for(x, "index", index, out)
    _run_gather(x, index, out)
    return out


def combine_rows(x: Tensor, slots: Tensor, weights: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """Adds up each token's rows in fp32, in the order of its choices, and rounds once.

        out[t] = sum(weights[t, j] * x[slots[t, j]])

    A slot outside `x`, such as -1, adds nothing whatever its weight.

    Args:
        x: `[rows, width]`, fp16, bf16 or fp32.
        slots: Integers `[tokens, top_k]`.
        weights: Floats of that shape. By default all are 1.
        out: `[tokens, width]`, in one of those three dtypes. Allocated in that of `x` if absent.
    """
    out = _result_for(x, "slots", slots, out)
    run_combine(x, slots, weights, None, out, 0, 0)
    return out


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
    _run_scatter(x, slots, ids, scales, out, first_expert, expert_count, per_token)


def _result_for(x: Tensor, name: str, index: Tensor, out: Tensor | None) -> Tensor:
    if out is not None:
        return out
    require_tensor("x", x)
    require_tensor(name, index)
    return x.new_empty((*index.shape[:1], *x.shape[-1:]))


def take_rows(x: Tensor, index: Tensor) -> Tensor:
    """With zeros for an index that is out of range."""
    rows = x.new_zeros(len(index), x.shape[1])
    inside = (index >= 0) & (index < len(x))
    rows[inside] = x[index[inside]]
    return rows


def row_bound(name: str, index: Tensor | None, of: str, rows: Tensor) -> Bound:
    return Bound(name, index, -1, len(rows) - 1, f"a row of {of}, or -1 for none")


def check_local_scales(scales: Tensor | None, count: int) -> None:
    if scales is not None:
        check_tensor("scales", scales, torch.float32, ["count"])
        require(len(scales) >= count, "scales", f"have at least {count} elements", len(scales))


def put_rows(out: Tensor, index: Tensor, values: Tensor) -> None:
    """`out[index] = values`, also for e4m3."""
    if out.dtype in E4M3S:
        out.view(torch.uint8)[index] = encode_fp8(values, 1.0, out.dtype).view(torch.uint8)
    else:
        out[index] = values.to(out.dtype)


@dataclass
class GatherRows(Call):
    x: Tensor
    index: Tensor
    out: Tensor

    writes = ("out",)

    def check(self) -> None:
        check_tensor("x", self.x, None, ["rows", "width"])
        require(self.x.itemsize in WORDS, "x", "have a dtype of up to 8 bytes", self.x.dtype)
        check_tensor("index", self.index, INDICES, ["count"])
        check_tensor("out", self.out, self.x.dtype, [self.index.shape[0], self.x.shape[1]])

    def bounds(self) -> Bounds:
        yield row_bound("index", self.index, "x", self.x)

    def reference(self, precision: torch.dtype) -> None:
        bits = WORDS[self.x.itemsize]
        self.out.view(bits).copy_(take_rows(self.x.view(bits), self.index))

    def plan(self, target: Target) -> Plan:
        from infernel.moe.rows_kernel import plan_gather

        return plan_gather(self)


@dataclass
class CombineRows(Call):
    x: Tensor
    slots: Tensor | None
    """Without them, each pair's row has its own number."""
    weights: Tensor | None
    ids: Tensor | None
    """With them, only the pairs of local experts count."""
    out: Tensor
    first_expert: int
    expert_count: int

    writes = ("out",)

    def pair_shape(self) -> torch.Size:
        return next(table.shape for table in (self.slots, self.ids) if table is not None)

    def check(self) -> None:
        check_tensor("x", self.x, FLOATS, ["rows", "width"])
        require(self.slots is not None or self.ids is not None, "slots", "be a tensor", None)
        check_tensor("slots", self.slots, INDICES, ["tokens", "top_k"])
        check_tensor("ids", self.ids, INDICES, ["tokens", "top_k"] if self.slots is None else self.slots.shape)
        check_tensor("weights", self.weights, FLOATS, self.pair_shape())
        check_tensor("out", self.out, FLOATS, [self.pair_shape()[0], self.x.shape[1]])

    def bounds(self) -> Bounds:
        yield id_bound(self.ids, self.first_expert, self.expert_count)
        yield row_bound("slots", self.slots, "x", self.x)

    def reference(self, precision: torch.dtype) -> None:
        shape = self.pair_shape()
        slots = torch.arange(shape.numel(), device=self.x.device).view(shape) if self.slots is None else self.slots
        counts = (slots >= 0) & (slots < self.x.shape[0])
        if self.ids is not None:
            counts &= local_experts(self.ids, self.first_expert, self.expert_count) >= 0
        weights = counts if self.weights is None else self.weights.where(counts, 0)
        total = torch.zeros_like(self.out, dtype=precision)
        for slot, weight in zip(slots.where(counts, -1).T, weights.to(precision).T, strict=True):
            total.addcmul_(take_rows(self.x, slot), weight[:, None])
        self.out.copy_(total)

    def plan(self, target: Target) -> Plan:
        from infernel.moe.rows_kernel import plan_combine

        return plan_combine(self)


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

    def plan(self, target: Target) -> Plan:
        from infernel.moe.rows_kernel import plan_scatter

        return plan_scatter(self, target)


_run_gather = define_op("gather_rows", GatherRows)
run_combine = define_op("combine_rows", CombineRows)
_run_scatter = define_op("scatter_local_rows", ScatterLocalRows)
