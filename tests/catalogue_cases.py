"""What the generic tests over the catalogue share."""

from dataclasses import dataclass, field

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from infernel import use_backend
from infernel.runtime.backend import NOT_RUN, planning_for
from infernel.runtime.target import target_for
from infernel.runtime.variants import choose
from infernel.runtime.view import Scratch
from infernel.testing.catalogue import CATALOGUE, find_entry
from infernel.testing.compare import check_sample, worst_error
from infernel.testing.entry import Sample

H100 = target_for("sm_90", 132, 227 * 1024)
BEST_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def cases(dtypes_of):
    """Parametrizes a test by each sample, in the dtypes that `dtypes_of(index, sample)` picks."""
    chosen = [
        pytest.param(entry, sample, dtype, id=f"{entry.name}-{sample.name}-{str(dtype)[6:]}")
        for entry in CATALOGUE
        for index, sample in enumerate(entry.samples)
        for dtype in dtypes_of(index, sample)
    ]
    return pytest.mark.parametrize(("entry", "sample", "dtype"), chosen)


def in_rotation(index, sample):
    return [sample.dtypes[index % len(sample.dtypes)]]


every_entry = pytest.mark.parametrize("entry", CATALOGUE, ids=lambda entry: entry.name)
every_op = cases(lambda index, sample: sample.dtypes[:1] if index == 0 else [])


def _assert_tolerated(error, where):
    assert error <= 1, f"{where} is off by {error:.3g} times its tolerance"


def assert_within(actual, expected, tolerances):
    _assert_tolerated(*worst_error(actual, expected, tolerances))


def assert_entry_matches(entry, make, dtype, device, backend="triton"):
    """The entry's function, on the arguments that `make` gives, against its float64 reference."""
    _assert_tolerated(*check_sample(entry, Sample(entry.name, make), dtype, device, backend))


def assert_op_matches(op, make, dtype, device, backend="triton"):
    """`assert_entry_matches` for the catalogue's op of that name."""
    assert_entry_matches(find_entry(op), make, dtype, device, backend)


def assert_identical(actual, expected):
    error, where = worst_error(actual, expected, {})
    assert error == 0, f"{where} differs"


@dataclass(eq=False)
class _Recorder:
    calls: list = field(default_factory=list)

    def prepare(self, call):
        self.calls.append(call)
        return NOT_RUN


def calls_of(work):
    """The distinct `Call`s that `work` makes. None of them runs."""
    with use_backend(recorder := _Recorder()):
        work()
    return recorder.calls


class _RecordOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "infernel":
            self.calls.append((op, args))
            return None
        return op(*args, **kwargs or {})


def dispatched_by(work):
    """The PyTorch ops that a trace of `work` holds, each with its arguments. None of them runs."""
    with _RecordOps() as recorder:
        work()
    assert recorder.calls
    return recorder.calls


def choices_of(work, target):
    """What each distinct call of `work` would run on `target`, in the modes and overrides in force."""
    target = planning_for(target).target_for(torch.device("meta"))
    return [choose(call, target) for call in calls_of(work)]


def launches_of(work, target):
    return [launch for choice in choices_of(work, target) for launch in choice.launches()]


def templates_of(work, target):
    template = pytest.importorskip("infernel.runtime.template").Template
    target = planning_for(target).target_for(torch.device("meta"))
    return [template(call, target) for call in calls_of(work)]


def scratch_of(work, target):
    """The buffers that `work` would allocate on `target`."""
    return [Scratch(item.numbers[size], dtype) for item in templates_of(work, target) for size, dtype in item.scratch]
