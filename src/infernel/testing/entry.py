"""What the catalogue holds for one op."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from infernel.runtime.checks import FLOATS
from infernel.testing.inputs import Inputs

Arguments = dict[str, Any]
Peer = Callable[..., Callable[[], Any]]
"""Takes the op's arguments by name, and returns another library's call on the same data."""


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


@dataclass(frozen=True)
class Benchmark:
    """A production-sized call, for timing."""

    case: str
    make: Callable[[Inputs], Arguments]
    bytes: int
    """What must be read and written at the least."""
    flops: int = 0
    peers: Mapping[str, Peer] = field(default_factory=dict)
    dtype: torch.dtype = torch.bfloat16
    host_time: bool = False
    """Time the eager call on the host, not the work on the GPU."""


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
