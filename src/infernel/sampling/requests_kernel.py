"""Gathers each row's settings once, since an engine may keep them in host memory, where every read crosses PCIe."""

from collections.abc import Mapping
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from infernel.device.pdl import await_inputs
from infernel.device.strided import Vector, load_at, vector_of
from infernel.runtime.plan import Launch, ceil_div
from infernel.runtime.view import scratch_tensor

# One row for each thread of a warp.
ROWS = 32


@dataclass(frozen=True)
class Strides:
    each: tuple[int, ...]


@triton.jit(do_not_specialize=["row_count", "request_count"])
def gather_settings_kernel(
    settings: tl.tuple,
    gathered: tl.tuple,
    requests: Vector,
    row_count: tl.int64,
    request_count: tl.int64,
    STRIDES: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program copies every setting of ROWS rows. Latency limits it, so all loads come before the first store."""
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    request = load_at(requests, row, row < row_count, -1).to(tl.int64)
    exists = (request >= 0) & (request < request_count)
    values = ()
    for index in tl.static_range(len(settings)):
        values += (tl.load(settings[index] + request * STRIDES.each[index], exists, 0),)  # type: ignore[assignment]
    for index in tl.static_range(len(settings)):
        tl.store(gathered[index] + row, values[index], row < row_count)


def plan_gather(settings: Mapping[str, Tensor], requests: Tensor | None) -> tuple[list[Launch], dict[str, Tensor]]:
    """`requests.gather_by_request` for vectors: the launch if one is needed, and what it leaves in scratch."""
    if requests is None or not settings:
        return [], {}
    rows, vectors = requests.shape[0], tuple(settings.values())
    gathered = {name: scratch_tensor((rows,), setting.dtype) for name, setting in settings.items()}
    arguments = {
        "settings": vectors,
        "gathered": tuple(gathered.values()),
        "requests": vector_of(requests),
        "row_count": rows,
        "request_count": vectors[0].shape[0],
        "STRIDES": Strides(tuple(int(vector.stride(0)) for vector in vectors)),
        "ROWS": ROWS,
    }
    return [Launch(gather_settings_kernel, (ceil_div(rows, ROWS),), arguments, num_warps=1)], gathered
