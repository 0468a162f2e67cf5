"""What the catalogue holds for one op."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from infernel.runtime.checks import FLOATS
from infernel.testing.agreement import Agreement, close
from infernel.testing.inputs import Inputs

Arguments = dict[str, Any]
Peer = Callable[..., Callable[[], Any]]
"""Takes the op's arguments by name, and returns another library's call on the same data.

That call writes to the op's outputs and returns None, or returns them in the order of the benchmark's `agreement`.
"""
SERVING = "serving:"
"""Begins the case of a benchmark whose shape is one that servers produce."""
DRAWN = "drawn:"
"""Begins the case of one that was drawn at random after the kernels had been tuned."""
HOST = "host:"
"""Begins the case of one that times a run of eager calls on the host."""


# For a sample's `dtypes`. They can be added up.
BF16, FP16, FP32 = (torch.bfloat16,), (torch.float16,), (torch.float32,)


class Tolerance(NamedTuple):
    absolute: float
    relative: float


EXACT: Mapping[torch.dtype, Tolerance] = {}
# One unit in the last place for the 16-bit types: what fp32 arithmetic and a single rounding allow.
ONE_ROUNDING: Mapping[torch.dtype, Tolerance] = {
    torch.float16: Tolerance(2e-6, 2**-10),
    torch.bfloat16: Tolerance(2e-6, 2**-7),
    torch.float32: Tolerance(2e-6, 2e-6),
}


@dataclass(frozen=True)
class Sample:
    """A small, awkward call, for checking results."""

    name: str
    make: Callable[[Inputs], Arguments]
    dtypes: Sequence[torch.dtype] = FLOATS
    every_target: bool = False
    """Cross-compile it for every GPU, not just one: it takes a path or a tile size that depends on the GPU."""


class EagerCalls(NamedTuple):
    """A call for each of some token counts, to be timed on the host after those for some others."""

    cut: Callable[[Arguments, int], Arguments]
    """Gives the benchmark's arguments for so many tokens."""
    earlier: Sequence[int]
    timed: Sequence[int]


@dataclass(frozen=True)
class Benchmark:
    """A production-sized call, for timing."""

    case: str
    make: Callable[[Inputs], Arguments]
    bytes: int
    """What must be read and written at the least."""
    flops: int = 0
    """Those of 8-bit operands count half, since they run at twice the 16-bit peak."""
    peers: Mapping[str, Peer] = field(default_factory=dict)
    """What an engine would call."""
    dtype: torch.dtype = torch.bfloat16
    eager: EagerCalls | None = None
    """Time these on the host, and not the work on the GPU."""
    stand_ins: Mapping[str, Peer] = field(default_factory=dict)
    """Plain PyTorch, or chains of calls. A row that has only these stays out of the means."""
    agreement: Agreement = field(default_factory=lambda: close("out"))
    batch_invariant: bool = False
    crosses_host_link: bool = False
    """The bytes go between the GPU and the host's memory."""
    function: Callable[..., Any] | None = None
    """Takes the op's place, in a row that times it together with the ops around it."""


@dataclass(frozen=True)
class Entry:
    family: str
    function: Callable[..., Any]
    tolerances: Mapping[torch.dtype, Tolerance]
    """By the dtype of the result. Any other dtype must match exactly."""
    samples: Sequence[Sample]
    benchmarks: Sequence[Benchmark] = ()
    """The catalogue fills these in from `testing/benchmarks`."""

    @property
    def name(self) -> str:
        return self.function.__name__
