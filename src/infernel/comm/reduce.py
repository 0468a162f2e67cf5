"""One rank's part in an all-reduce over peer memory, and the layout of that memory."""

from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from infernel.norm.rms import RmsNorm
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, check_tensor, require, require_integer
from infernel.runtime.op import define_op

MAX_RANKS = 8
MAX_PROGRAMS = 64
# A rank's workspace starts with int64 slots `[program, barrier, rank]` that its peers signal into, then each
# program's count of calls. All of that starts at zero. Two-shot's scratch, as large as the message, follows.
SLOT_COUNT = MAX_PROGRAMS * 2 * MAX_RANKS
HEADER_BYTES = 8 * (SLOT_COUNT + MAX_PROGRAMS)
# The widest row whose norm is fused: one program holds it from every rank at once.
MAX_ROW_BYTES = 16384
# What a kernel leaves in the failure flag.
PEER_MISSING, SOURCE_UNREGISTERED = 1, 2


def check_ranks(rank: int, world_size: int) -> None:
    require_integer("rank", rank)
    require(1 <= world_size <= MAX_RANKS, "the number of ranks", f"be from 1 to {MAX_RANKS}", world_size)
    require(0 <= rank < world_size, "rank", f"be from 0 to {world_size - 1}", rank)


def check_timeout(timeout: float) -> None:
    require(isinstance(timeout, Real) and timeout > 0, "timeout", "be a positive number of seconds", repr(timeout))


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    return [(stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def check_message(x: Tensor, out: Tensor, name: str = "x") -> None:
    """Both are treated as flat memory, so they must fill theirs, and in the same order."""
    check_tensor(name, x, FLOATS)
    check_tensor("out", out, x.dtype)
    require(out.numel() == x.numel(), "out", f"have {x.numel()} elements, as {name} does", out.numel())
    if x.is_contiguous() and out.is_contiguous():
        return
    span = 1
    for stride, size in sorted(_steps(x)):
        require(stride == span, name, "have no gaps and no overlaps", f"shape {list(x.shape)}, strides {x.stride()}")
        span *= size
    require(_steps(out) == _steps(x), "out", f"be laid out as {name} is, with strides {x.stride()}", out.stride())


@dataclass
class AllReduce(Call):
    workspaces: Tensor
    """int64 `[MAX_RANKS + 1]`: each rank's workspace, and last the int32 failure flag in pinned host memory."""
    sources: Tensor
    """int64 `[MAX_RANKS]`: where each rank's input is. Read when the kernel runs, so it may follow a capture."""
    x: Tensor
    out: Tensor
    rank: int
    world_size: int
    stages: bool
    """Whether `x` is first copied to this rank's source. Otherwise it is that source."""
    timeout: float
    weight: Tensor | None
    """With one, the sum goes through `rms_norm`, and all tensors are contiguous."""
    residual: Tensor | None
    eps: float
    weight_offset: float
    sm_share: int | None = None
    """The SMs that every rank can count on, if that is known. It must be the same on all of them."""

    variants = ("infernel.comm.reduce_kernel:PORTABLE",)
    writes = ("out", "residual")

    def check(self) -> None:
        check_ranks(self.rank, self.world_size)
        check_timeout(self.timeout)
        require(self.sm_share is None or self.sm_share > 0, "sm_share", "be positive", self.sm_share)
        for name, table, size in ("workspaces", self.workspaces, MAX_RANKS + 1), ("sources", self.sources, MAX_RANKS):
            check_tensor(name, table, torch.int64, ["addresses"])
            require(len(table) >= size and table.is_contiguous(), name, f"hold {size} addresses in a row", len(table))
        check_message(self.x, self.out)
        if self.weight is not None:
            RmsNorm(self.x, self.weight, self.residual, self.out, self.eps, self.weight_offset).check()
            for name, tensor in self.tensors():
                require(tensor.is_contiguous(), name, "be contiguous for the fused norm", f"strides {tensor.stride()}")

    def reference(self, precision: torch.dtype) -> None:
        raise RuntimeError("an all-reduce over raw addresses has no PyTorch implementation; it needs the kernels")

    def is_empty(self) -> bool:
        return not self.x.numel()


run_all_reduce = define_op("all_reduce", AllReduce)
