"""Runs a sample on a backend and on the float64 reference, and compares all the memory they could have touched."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from infernel.runtime.backend import Backend, use_backend
from infernel.testing.entry import Arguments, Entry, Sample, Tolerance
from infernel.testing.inputs import Inputs


@contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Makes `torch.empty` fill its result with NaN, as it does in deterministic mode."""
    before = torch.are_deterministic_algorithms_enabled()
    # The public setter also imports the whole compiler stack.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before)


def touched_memory(arguments: Arguments, result: Any) -> dict[str, Tensor]:
    """The result, and the whole storage of every tensor argument: guards and neighbouring columns included."""
    results = result if isinstance(result, tuple) else (result,)
    found = {f"result {index}": item for index, item in enumerate(results) if isinstance(item, Tensor)}
    for name, value in arguments.items():
        for index, item in enumerate(value if isinstance(value, list) else [value]):
            if isinstance(item, Tensor):
                storage = item.new_empty(0).set_(item.untyped_storage())
                found[f"{name}[{index}]" if isinstance(value, list) else name] = storage
    return found


def relative_error(actual: Tensor, expected: Tensor, tolerance: Tolerance | None) -> float:
    """The worst element's error over what is allowed it, so that 1 or less passes. NaN must meet NaN."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return float("inf")
    if not actual.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else float("inf")
    got, want = actual.double(), expected.double()
    same = (got == want) | (got.isnan() & want.isnan())
    if tolerance is None:
        return 0.0 if (same & ((got.signbit() == want.signbit()) | want.isnan())).all() else float("inf")
    error = (got - want).abs() / (tolerance.absolute + tolerance.relative * want.abs())
    return error.nan_to_num(torch.inf, torch.inf).masked_fill(same, 0).max().item() if error.numel() else 0.0


def worst_error(
    actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerances: Mapping[torch.dtype, Tolerance]
) -> tuple[float, str]:
    """The largest `relative_error`, and the name of the tensor it is in."""
    return max(
        (relative_error(actual[name], want, tolerances.get(want.dtype)), name) for name, want in expected.items()
    )


def run_sample(entry: Entry, sample: Sample, inputs: Inputs, backend: str | Backend) -> dict[str, Tensor]:
    arguments = sample.make(inputs)
    with use_backend(backend), poisoned_allocations():
        result = entry.function(**arguments)
    return touched_memory(arguments, result)


def check_sample(
    entry: Entry, sample: Sample, dtype: torch.dtype, device: torch.device | str, backend: str | Backend
) -> tuple[float, str]:
    """`worst_error` of `backend` against the float64 reference."""
    actual, expected = (run_sample(entry, sample, Inputs(device, dtype), name) for name in (backend, "float64"))
    return worst_error(actual, expected, entry.tolerances)
