"""Messages of mixed sizes with their exact sums, and the kernels that they need."""

import random
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from infernel import rms_norm, use_backend
from infernel.comm.reduce import MAX_RANKS, run_all_reduce
from infernel.runtime.checks import FLOATS
from infernel.testing.compare import relative_error
from infernel.testing.entry import ONE_ROUNDING

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
# The interpreter takes messages this much smaller, with `SMALL_TILES` to send them down the same paths.
SHRINK = 1 if ON_GPU else 256
SMALL_TILES = {"step_bytes": 2048, "total_programs": 8, "two_shot_bytes": 2048}
MAX_BYTES = 8 * 2**20 // SHRINK
SIZES = [16, *(size // SHRINK // 16 * 16 for size in (5120, 3 * 2**20 + 4112, 8192, 2**19, 200_000, 2**20, 40_960))]
RAGGED_SIZES = [2, 2**20 // SHRINK + 6]
WIDTH = 7168 if ON_GPU else 176
ROW_COUNTS = [3, 75 if ON_GPU else 9]
EPS = 0.25


def ordered_sum(inputs):
    total = inputs[0].float()
    for item in inputs[1:]:
        total = total + item
    return total.to(inputs.dtype)


@cache
def _pool(ranks, dtype):
    """The same on every rank. Magnitudes vary, so that another order of adding shows even after rounding."""
    generator = torch.Generator(DEVICE).manual_seed(ranks)
    values, powers = torch.randn(2, ranks, MAX_BYTES // dtype.itemsize + 4096, generator=generator, device=DEVICE)
    inputs = (values * 4**powers).to(dtype)
    return inputs, ordered_sum(inputs)


@dataclass
class Message:
    inputs: Tensor
    """`[ranks, length]`."""
    total: Tensor

    def blank(self):
        return torch.full_like(self.total, torch.nan)

    def check(self, out, what):
        wrong = (out.flatten() != self.total).nonzero().flatten()
        assert not len(wrong), (
            f"{what}, {len(self.total)} of {out.dtype}: {len(wrong)} wrong of which {int(out.isnan().sum())} NaN, from "
            f"index {int(wrong[0])} to {int(wrong[-1])}; {out.flatten()[wrong[0]]} should be {self.total[wrong[0]]}"
        )


def message(ranks, size, dtype=torch.bfloat16, seed=0):
    inputs, total = _pool(ranks, dtype)
    start = seed % 512 * 8
    part = slice(start, start + size // dtype.itemsize)
    return Message(inputs[:, part], total[part])


def mixed_messages(ranks, count, seed=0):
    """Every size and dtype in turn, then at random."""
    kinds = [(size, FLOATS[index % 3]) for index, size in enumerate(SIZES)]
    kinds += [*((size, torch.bfloat16) for size in RAGGED_SIZES), (MAX_BYTES if ON_GPU else 16, torch.float16)]
    pick = random.Random(ranks).choice
    kinds += [(pick(SIZES), pick(FLOATS)) for _ in range(count - len(kinds))]
    return [message(ranks, *kind, seed + index) for index, kind in enumerate(kinds[:count])]


class NormCase:
    """One rank's arguments for an all-reduce with a norm."""

    def __init__(self, ranks, rank, rows):
        self.message = message(ranks, rows * WIDTH * 2, seed=rows)
        self.x = self.message.inputs[rank].view(rows, WIDTH)
        self.weight = message(ranks, WIDTH * 2, seed=100).total
        self.before = message(ranks, rows * WIDTH * 2, seed=200).total.view(rows, WIDTH)
        self.residual, self.out = self.before.clone(), self.message.blank().view(rows, WIDTH)

    def check(self, what):
        residual = self.before.clone()
        with use_backend("float64"):
            total = self.message.total.view_as(residual)
            expected = rms_norm(total, self.weight, EPS, residual=residual, weight_offset=1.0)
        for name, got, want in ("out", self.out, expected), ("residual", self.residual, residual):
            error = relative_error(got, want, ONE_ROUNDING[want.dtype])
            assert error <= 1, f"{what}, {len(got)} rows: {name} is off by {error:.3g} times its tolerance"


def compile_kernel(gpu, ranks, shape, dtype, with_norm):
    from infernel.testing.cross_compile import compile_for

    table, x = (
        torch.empty(MAX_RANKS + 1, dtype=torch.int64, device="meta"),
        torch.empty(shape, dtype=dtype, device="meta"),
    )
    norm = (x[0], x, EPS, 1.0) if with_norm else (None, None, 0.0, 0.0)
    (kernel,) = compile_for(gpu, lambda: run_all_reduce(table, table, x, x, 0, ranks, True, 1.0, *norm, None))
    return kernel
