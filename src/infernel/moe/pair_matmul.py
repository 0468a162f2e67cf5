"""The experts' GEMM on rows that stay in the order of their pairs. Blocks of sorted pairs say which are whose."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.activation.gated import ACTIVATIONS
from infernel.moe.grouped import ExpertMatmul
from infernel.moe.weights import ExpertWeights
from infernel.runtime.bounds import Bound, Bounds
from infernel.runtime.checks import FLOATS, INDICES, check_tensor, require
from infernel.runtime.op import define_op

SWIGLU_OAI = "swiglu_oai"


@dataclass
class PairMatmul(ExpertMatmul):
    """`out` is `[tokens, top_k, width]`. `x` and `x_scales` each have a row for each token, or one for each pair.

    A pair that is in no block in use keeps its row of `out`. One whose block names no expert gets zeros.
    """

    pair_weights: Tensor | None
    """`[tokens, top_k]` factors of the result."""
    pairs: Tensor
    block_experts: Tensor
    total: Tensor
    """The number of slots in use. What the others hold does not matter."""
    block_size: int
    activation: str
    """Unless empty, makes the result `activation(gate) * up`, of the GEMM's two halves before they are rounded."""
    group_size: int | None = None
    bias: Tensor | None = None
    """`[experts, N]`, added before the activation."""
    limit: float | None = None
    interleaved: bool = False
    """Both as in `fused_moe`."""

    variants = (
        "infernel.moe.sm90_pair_kernel:HOPPER",
        "infernel.moe.sm90_packed_kernel:HOPPER_PACKED",
        "infernel.moe.grouped_kernel:LARGE_TILES",
        "infernel.moe.grouped_kernel:PORTABLE",
    )

    def weights(self) -> ExpertWeights:
        return ExpertWeights(self.weight, self.weight_scales, self.weight_zeros, self.group_size)

    def pair_count(self) -> int:
        return self.out.shape[:2].numel()

    def block_count(self) -> int:
        return min(self.block_experts.shape[0], self.pairs.shape[0] // self.block_size)

    def scale_count(self) -> int:
        """The rows that `x_scales` has, or would have."""
        if self.x_scales is None:
            return self.x.shape[0]
        return self.x_scales.shape[0] if self.weights().has_block_scales else self.x_scales.numel()

    def pairs_per_row(self, row_count: int) -> int:
        return 1 if row_count == self.pair_count() else self.out.shape[1]

    def check(self) -> None:
        weights = self.weights()
        weights.check("weight")
        check_tensor("out", self.out, FLOATS, ["tokens", "top_k", weights.n // (2 if self.activation else 1)])
        tokens, pairs = self.out.shape[0], self.pair_count()
        per_token = self.x_scales is not None and self.x_scales.numel() == tokens
        weights.check_activations(self.x, self.x_scales, tokens if per_token else pairs)
        require(self.x.shape[0] in (tokens, pairs), "x", f"have {tokens} or {pairs} rows", self.x.shape[0])
        check_tensor("pair_weights", self.pair_weights, FLOATS, self.out.shape[:2])
        check_tensor("bias", self.bias, FLOATS, [self.weight.shape[0], weights.n])
        check_tensor("pairs", self.pairs, INDICES, ["slots"])
        check_tensor("block_experts", self.block_experts, INDICES, ["blocks"])
        check_tensor("total", self.total, INDICES, [1])
        require(0 < self.block_size < 2**30, "block_size", "be positive, and below 2^30", self.block_size)

    def bounds(self) -> Bounds:
        yield Bound("total", self.total, 0, self.block_count() * self.block_size, "there are no more slots")
        used = int(self.total)
        yield Bound("pairs", self.pairs[:used], -1, self.pair_count(), "a pair, or one place outside them for padding")
        blocks = self.block_experts[: used // self.block_size]
        yield Bound("block_experts", blocks, -1, self.weight.shape[0] - 1, "an expert, or -1 for none")

    def reference(self, precision: torch.dtype) -> None:
        weights, scales, top_k = self.weights(), self.scale_rows(), self.out.shape[1]
        slots = torch.arange(self.block_count() * self.block_size, device=self.pairs.device)
        pairs, blocks = self.pairs[slots], slots // self.block_size
        is_pair = (blocks * self.block_size < self.total) & (pairs >= 0) & (pairs < self.pair_count())
        pairs, experts = pairs[is_pair], self.block_experts[blocks[is_pair]]
        for expert in experts.unique().tolist():
            own = pairs[experts == expert]
            place = own // top_k, own % top_k
            if not 0 <= expert < self.weight.shape[0]:
                self.out[place] = 0
                continue
            x = self.x[own // self.pairs_per_row(self.x.shape[0])]
            x_scales = None if scales is None else scales[own // self.pairs_per_row(self.scale_count())]
            acc = weights.times(expert, x, x_scales, precision)
            if self.bias is not None:
                acc += self.bias[expert]
            if self.activation:
                acc = self._glu(*(acc.unflatten(1, (-1, 2)).unbind(2) if self.interleaved else acc.tensor_split(2, 1)))
            if self.pair_weights is not None:
                acc *= self.pair_weights[place][:, None]
            self.out[place] = acc.to(self.out.dtype)

    def _glu(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        if self.activation == SWIGLU_OAI:
            return gate * torch.sigmoid(1.702 * gate) * (up + 1)
        return ACTIVATIONS[self.activation](gate) * up


run_pair_matmul = define_op("pair_matmul", PairMatmul)
