"""The direct launch must pass what Triton's own would. Here a recorder stands in for the driver."""

from functools import partial
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from batches import batches
from catalogue_cases import H100, calls_of

from infernel.runtime.call import tensors_in

triton = pytest.importorskip("triton")
from infernel.runtime.direct_launcher import DirectLauncher, padded_bytes  # noqa: E402
from infernel.runtime.template import Template, map_leaves  # noqa: E402


class Recorded(DirectLauncher):
    def load(self, tensors):
        self.started = []

        def launcher(*arguments):
            self.started.append(arguments)

        launcher.global_scratch_size = 1
        return [SimpleNamespace(run=launcher, function=0, packed_metadata=0) for _ in self.template.steps]


def as_passed(value):
    if hasattr(value, "block_shape"):
        return value.base.data_ptr(), value.shape, value.strides, value.block_shape
    return value.data_ptr() if hasattr(value, "data_ptr") else repr(value) if callable(value) else value


@batches()
def test_each_launch_gets_its_own_addresses_numbers_scratch_and_stream(batch, monkeypatch):
    streams = []
    driver = SimpleNamespace(get_current_stream=lambda index: streams[-1])
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr("infernel.runtime.direct_launcher.make_context_current", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for alike in zip(*(calls_of(partial(batch.function, **batch.arguments("cpu", 5))) for _ in range(2)), strict=True):
        template = Template(alike[0], H100)
        launcher = Recorded(template, torch.device("cpu"), tensors_in(vars(alike[0]).values()))
        doubled = tuple(2 * number for number in template.numbers)
        runners = {numbers: launcher.runner(numbers) for numbers in (template.numbers, doubled)}
        for numbers, call, stream in product(runners, alike, (0, 0, 0, 7)):
            tensors = tensors_in(vars(call).values())
            streams.append(stream)
            launcher.started.clear()
            sizes = [padded_bytes(numbers[size], dtype) for size, dtype in template.scratch]
            scratch = torch.empty(sum(sizes), dtype=torch.uint8)
            with monkeypatch.context() as patch:
                patch.setattr(torch, "empty", lambda size, whole=scratch, **_: whole.view(size))
                patch.setattr(launcher, "allocate_scratch", lambda _, whole=scratch, sizes=sizes: whole.split(sizes))
                runners[numbers]((), [tensor.data_ptr() for tensor in tensors])
                steps = launcher.bind(numbers, tensors)
            expected = [(*(*step.grid, 1, 1)[:3], stream, 0, 0, None, None, None, *step.arguments) for step in steps]
            assert as_text(launcher.started) == as_text(expected)


def untyped(value):
    return tuple(map(untyped, value)) if isinstance(value, tuple | list) else value


def as_text(launches):
    return repr(map_leaves(as_passed, untyped(launches)))
