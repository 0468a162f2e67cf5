"""Sorting the pairs of token and choice by expert."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from infernel.moe.pairs import check_expert_count, check_first_expert, id_bound, local_experts
from infernel.quant.packing import SWIZZLE_ROWS
from infernel.runtime.bounds import Bounds
from infernel.runtime.call import Call
from infernel.runtime.checks import INDICES, check_tensor, require, require_integer, require_tensor
from infernel.runtime.op import define_op

_IDS = (*INDICES, torch.int16, torch.int8, torch.uint8)


class ExpertOrder(NamedTuple):
    """The result of `sort_by_expert`, in int32. A pair is numbered `token * top_k + choice`.

    Fields:
        pairs: The pair in each slot, or -1. It has as many slots as any ids could need.
        slots: `[tokens, top_k]`: each pair's slot, or -1.
        offsets: `[experts + 1]`: each expert's first slot, and then the number of slots in use.
        block_experts: The expert of each block of slots, or -1.
    """

    pairs: Tensor
    slots: Tensor
    offsets: Tensor
    block_experts: Tensor


def sort_by_expert(
    ids: Tensor, expert_count: int, block_size: int = 1, *, first_expert: int | None = None
) -> ExpertOrder:
    """Gives each expert a run of slots that holds its pairs in rising order, padded to whole blocks.

    An expert with no pairs has no slots. A pair whose expert is out of range, as with the id -1, gets no slot.

    Args:
        ids: Integers `[tokens, top_k]`.
        expert_count: Up to 8192.
        block_size: Any positive number below 2^30.
        first_expert: On a rank that holds only some experts, the id of the one that the result calls 0.
    """
    require_tensor("ids", ids)
    _check_sizes(expert_count, block_size)
    blocks = most_blocks(ids.numel(), expert_count, block_size)
    pairs, slots, offsets, block_experts = (
        ids.new_empty(shape, dtype=torch.int32)
        for shape in ((blocks * block_size,), ids.shape, (expert_count + 1,), (blocks,))
    )
    outputs = pairs, slots, offsets, block_experts, None, None, None, None
    run_sort(ids, *outputs, expert_count, block_size, first_expert, -1, True, False, 0, 0)
    return ExpertOrder(pairs, slots, offsets, block_experts)


def most_blocks(pair_count: int, expert_count: int, block_size: int) -> int:
    """What any ids need at most, which is when each expert's last block holds one pair."""
    return (pair_count + min(expert_count, pair_count) * (block_size - 1)) // block_size


def check_slot_count(pair_count: int, expert_count: int, block_size: int) -> None:
    slots = most_blocks(pair_count, expert_count, block_size) * block_size
    require(slots < 2**30, "ids", "need fewer than 2^30 slots", slots)


def _check_sizes(expert_count: int, block_size: int) -> None:
    require_integer("expert_count", expert_count)
    require_integer("block_size", block_size)
    check_expert_count("expert_count", expert_count)
    require(0 < block_size < 2**30, "block_size", "be positive, and below 2^30", block_size)


def _running_sum(counts: Tensor, multiple: int) -> Tensor:
    return torch.cat([counts.new_zeros(1), (-(-counts // multiple) * multiple).cumsum(0)])


@dataclass
class SortByExpert(Call):
    """Besides an `ExpertOrder`, it can write the forms of one that SGLang and vLLM use."""

    ids: Tensor
    pairs: Tensor
    slots: Tensor | None
    offsets: Tensor | None
    block_experts: Tensor | None
    total: Tensor | None
    """The number of slots in use."""
    scale_offsets: Tensor | None
    """The offsets for blocks of 128, as NVFP4's scales need."""
    gate_up_shapes: Tensor | None
    down_shapes: Tensor | None
    """M, N and K of each expert's two GEMMs."""
    expert_count: int
    block_size: int
    first_expert: int | None
    padding: int | None
    """What a slot with no pair gets. None leaves it as it is."""
    clears_blocks: bool
    """Whether the unused entries of `block_experts` become -1."""
    as_tokens: bool
    """Whether `pairs` takes the pairs' tokens."""
    hidden: int
    intermediate: int

    variants = ("infernel.moe.sort_kernel:ONE_LAUNCH", "infernel.moe.sort_kernel:PORTABLE")
    writes = ("pairs", "slots", "offsets", "block_experts", "total", "scale_offsets", "gate_up_shapes", "down_shapes")

    def check(self) -> None:
        check_tensor("ids", self.ids, _IDS, ["tokens", "top_k"])
        _check_sizes(self.expert_count, self.block_size)
        check_first_expert(self.first_expert)
        blocks = most_blocks(self.ids.numel(), self.expert_count, self.block_size)
        check_slot_count(self.ids.numel(), self.expert_count, self.block_size)
        for name, least in ("pairs", blocks * self.block_size), ("block_experts", blocks):
            if (tensor := getattr(self, name)) is not None:
                check_tensor(name, tensor, INDICES, ["length"])
                require(tensor.shape[0] >= least, name, f"have at least {least} elements", tensor.shape[0])
        check_tensor("slots", self.slots, INDICES, self.ids.shape)
        check_tensor("total", self.total, INDICES, [1])
        for name in "offsets", "scale_offsets":
            check_tensor(name, getattr(self, name), INDICES, [self.expert_count + 1])
        for name in "gate_up_shapes", "down_shapes":
            check_tensor(name, getattr(self, name), INDICES, [self.expert_count, 3])
        for name in "hidden", "intermediate":
            require(0 <= getattr(self, name) < 2**30, name, "be 0 or more, and below 2^30", getattr(self, name))

    def bounds(self) -> Bounds:
        yield id_bound(self.ids, self.first_expert, self.expert_count)

    def reference(self, precision: torch.dtype) -> None:
        experts, pairs = local_experts(self.ids, self.first_expert, self.expert_count).flatten().sort(stable=True)
        experts, pairs = experts[experts >= 0], pairs[experts >= 0]
        counts = experts.bincount(minlength=self.expert_count)
        offsets = _running_sum(counts, self.block_size)
        slots = torch.arange(len(pairs), device=pairs.device) + (offsets - _running_sum(counts, 1))[experts]
        if self.padding is not None:
            self.pairs.fill_(self.padding)
        self.pairs[slots] = (pairs // self.ids.shape[1] if self.as_tokens else pairs).to(self.pairs.dtype)
        if self.slots is not None:
            self.slots.copy_(slots.new_full((self.ids.numel(),), -1).scatter_(0, pairs, slots).view_as(self.ids))
        if self.block_experts is not None:
            if self.clears_blocks:
                self.block_experts.fill_(-1)
            self.block_experts[slots // self.block_size] = experts.to(self.block_experts.dtype)
        sums = (
            (self.offsets, offsets),
            (self.total, offsets[-1]),
            (self.scale_offsets, _running_sum(counts, SWIZZLE_ROWS)),
        )
        for target, values in sums:
            if target is not None:
                target.copy_(values)
        if self.gate_up_shapes is not None:
            self.gate_up_shapes[:, 0], self.gate_up_shapes[:, 1] = counts, 2 * self.intermediate
            self.gate_up_shapes[:, 2] = self.hidden
        if self.down_shapes is not None:
            self.down_shapes[:, 0], self.down_shapes[:, 1] = counts, self.hidden
            self.down_shapes[:, 2] = self.intermediate

    def is_empty(self) -> bool:
        """Even with no pairs there are offsets and padding to write."""
        return False


run_sort = define_op("sort_by_expert", SortByExpert)
