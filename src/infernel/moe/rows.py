"""Moving rows between the tokens' order and the experts'."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.moe.pairs import id_bound, local_experts
from infernel.runtime.bounds import Bound, Bounds
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, INDICES, WORDS, check_tensor, require, require_tensor
from infernel.runtime.op import define_op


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


@dataclass
class GatherRows(Call):
    x: Tensor
    index: Tensor
    out: Tensor

    variants = ("infernel.moe.rows_kernel:PORTABLE_GATHER",)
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

    def is_empty(self) -> bool:
        return not self.out.numel()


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

    variants = ("infernel.moe.rows_kernel:PORTABLE_COMBINE",)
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
        accumulator = torch.zeros_like(self.out, dtype=precision)
        for slot, weight in zip(slots.where(counts, -1).T, weights.to(precision).T, strict=True):
            accumulator.addcmul_(take_rows(self.x, slot), weight[:, None])
        self.out.copy_(accumulator)

    def is_empty(self) -> bool:
        return not self.out.numel()


_run_gather = define_op("gather_rows", GatherRows)
run_combine = define_op("combine_rows", CombineRows)
