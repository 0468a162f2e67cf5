"""What the generic tests over the catalogue share."""

from dataclasses import dataclass, field

import pytest

from infernel import use_backend
from infernel.testing.catalogue import CATALOGUE
from infernel.testing.compare import worst_error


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
