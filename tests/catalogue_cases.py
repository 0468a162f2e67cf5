"""What the generic tests over the catalogue share."""

from dataclasses import dataclass, field
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from infernel import use_backend
from infernel.runtime.gpu import Gpu
from infernel.testing.catalogue import CATALOGUE
from infernel.testing.compare import worst_error

H100 = Gpu("sm_90", 132, 227 * 1024)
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


def assert_identical(actual, expected):
    error, where = worst_error(actual, expected, {})
    assert error == 0, f"{where} differs"


@dataclass(eq=False)
class _Recorder:
    calls: list = field(default_factory=list)

    def prepare(self, call):
        self.calls.append(call)
        return lambda *_: None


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
    with patch("infernel.runtime.op.is_compiling", lambda: True), _RecordOps() as recorder:
        work()
    assert recorder.calls
    return recorder.calls


def launches_of(work, gpu):
    """What `work` would launch on `gpu`."""
    return [launch for call in calls_of(work) for launch in call.plan(gpu) if all(launch.grid)]
