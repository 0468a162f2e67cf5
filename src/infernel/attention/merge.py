"""Merging the results of attention over two sets of keys."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, check_tensor, require, require_tensor
from infernel.runtime.op import define_op


def merge_attention(
    a: Tensor,
    a_lse: Tensor,
    b: Tensor,
    b_lse: Tensor,
    *,
    base: float = math.e,
    out: Tensor | None = None,
    lse: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention over the keys of both `a` and `b`, and its log-sum-exp. It works in fp32 and rounds once.

        out = (base**a_lse * a + base**b_lse * b) / (base**a_lse + base**b_lse)
        lse = log(base**a_lse + base**b_lse, base)

    Either infinity marks a side with no keys, whose values are ignored. Two such sides give zeros and `-inf`.

    Args:
        a: `[tokens, heads, head_size]`, fp16, bf16 or fp32.
        a_lse: fp32 `[tokens, heads]`.
        b: Like `a`.
        b_lse: Like `a_lse`.
        base: Of the logarithms. infernel's ops use e, and FlashInfer's use 2.
        out: Like `a`, and may be `a` or `b`. Allocated if absent.
        lse: Like `a_lse`, and may be `a_lse` or `b_lse`. Allocated if absent.
    """
    if out is None:
        require_tensor("a", a)
        out = torch.empty_like(a)
    if lse is None:
        require_tensor("a_lse", a_lse)
        lse = torch.empty_like(a_lse)
    _run(a, a_lse, b, b_lse, base, out, lse)
    return out, lse


@dataclass
class MergeAttention(Call):
    a: Tensor
    a_lse: Tensor
    b: Tensor
    b_lse: Tensor
    base: float
    out: Tensor
    lse: Tensor

    variants = ("infernel.attention.merge_kernel:PORTABLE",)
    writes = ("out", "lse")

    def is_empty(self) -> bool:
        return not self.lse.numel()

    def check(self) -> None:
        check_tensor("a", self.a, FLOATS, ["tokens", "heads", "head_size"])
        for name in "b", "out":
            check_tensor(name, getattr(self, name), self.a.dtype, self.a.shape)
        for name in "a_lse", "b_lse", "lse":
            check_tensor(name, getattr(self, name), torch.float32, self.a.shape[:2])
        require(self.base > 1, "base", "be more than 1", self.base)

    def reference(self, precision: torch.dtype) -> None:
        logs = torch.stack([self.a_lse, self.b_lse]).to(precision) * math.log(self.base)
        is_empty = logs.isinf()
        logs.masked_fill_(is_empty, -torch.inf)
        shares = torch.stack([self.a, self.b]) * logs.softmax(0)[..., None]
        self.out.copy_(shares.masked_fill_(is_empty[..., None], 0).sum(0))
        self.lse.copy_(logs.logsumexp(0) / math.log(self.base))


_run = define_op("merge_attention", MergeAttention)
