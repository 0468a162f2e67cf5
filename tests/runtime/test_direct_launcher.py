"""The direct launch must pass what Triton's own would. Here a recorder stands in for the driver."""

from functools import partial
from itertools import product
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from batches import batches
from catalogue_cases import H100, calls_of

import infernel
from infernel.runtime.call import tensors_in
from infernel.runtime.plan import ceil_div

triton = pytest.importorskip("triton")
from triton.backends.nvidia.driver import CudaLauncher, wrap_handle_tensordesc  # noqa: E402

from infernel.runtime.direct_launcher import CACHE_LINE, DirectLauncher  # noqa: E402
from infernel.runtime.template import DescriptorSlot, Template, map_leaves  # noqa: E402


class Recorded(DirectLauncher):
    """Its kernels have the Python half of Triton's launcher, and `started` gets what the C half would."""

    def load(self, tensors):
        self.started = []
        return [*map(self.kernel_for, self.template.steps)]

    def kernel_for(self, step):
        types = ["tensordesc<i8[8,8]>" if isinstance(slot, DescriptorSlot) else "i32" for slot in step.arguments]
        encodings = [
            {"swizzle": place, "elem_size": 1, "elem_type": 0, "block_size": [8, 8], "fp4_padded": False}
            for place, name in enumerate(types)
            if name != "i32"
        ]
        run = CudaLauncher.__new__(CudaLauncher)
        run.launch = wrap_handle_tensordesc(
            lambda *values: self.started.append(values), dict(enumerate(types)), encodings
        )
        run.launch_cooperative_grid, run.launch_pdl, run.arg_annotations, run.kernel_signature = "abcd"
        run.global_scratch_size = run.global_scratch_align = run.profile_scratch_size = run.profile_scratch_align = 0
        run.num_ctas, run.gsan_enabled = 1, False
        return SimpleNamespace(
            run=run, function=3, packed_metadata=(5,), metadata=SimpleNamespace(tensordesc_meta=encodings)
        )


class RecordedWithScratch(Recorded):
    """Kernels that need scratch of Triton's own, and so the Python half too."""

    def kernel_for(self, step):
        def run(*values):
            kernel.run(*values)

        kernel, run.global_scratch_size = super().kernel_for(step), 1
        return SimpleNamespace(**vars(kernel) | {"run": run})


@pytest.fixture
def streams(monkeypatch):
    """The last of them is the current one."""
    streams = [0]
    utils = SimpleNamespace(fill_tma_descriptor=lambda *parts: parts, fill_tma_descriptor_tiled=lambda *parts: parts)
    driver = SimpleNamespace(get_current_stream=lambda index: streams[-1], utils=utils)
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr("infernel.runtime.direct_launcher.make_context_current", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    return streams


@pytest.mark.parametrize("kind", [Recorded, RecordedWithScratch])
@batches()
def test_each_launch_gets_its_own_addresses_numbers_scratch_and_stream(batch, kind, streams, monkeypatch):
    def allocate(shape, strides, dtype):
        assert (shape, strides, dtype) == (scratch.shape, (1,), torch.uint8)
        return scratch

    monkeypatch.setattr("infernel.runtime.direct_launcher.allocator_in", lambda source, _: source.name_of(allocate))
    for alike in zip(*(calls_of(partial(batch.function, **batch.arguments("cpu", 5))) for _ in range(2)), strict=True):
        template = Template(alike[0], H100)
        launcher = kind(template, torch.device("cpu"), tensors_in(vars(alike[0]).values()))
        doubled = tuple(2 * number for number in template.numbers)
        runners = {numbers: launcher.runner(numbers) for numbers in (template.numbers, doubled)}
        for numbers, call, stream in product(runners, alike, (0, 0, 7)):
            tensors = tensors_in(vars(call).values())
            streams.append(stream)
            sizes = [
                ceil_div(numbers[size] * dtype.itemsize, CACHE_LINE) * CACHE_LINE for size, dtype in template.scratch
            ]
            scratch = torch.empty(sum(sizes), dtype=torch.uint8)
            runners[numbers]((), *(tensor.data_ptr() for tensor in tensors))
            started = as_text(launcher.started)
            launcher.started.clear()
            buffers = [
                part.view(dtype) for part, (_, dtype) in zip(scratch.split(sizes), template.scratch, strict=False)
            ]
            with monkeypatch.context() as patch:
                patch.setattr(torch, "empty", lambda *_, rest=iter(buffers), **__: next(rest))  # noqa: B008
                steps = launcher.bind(numbers, tensors)
            for kernel, step in zip(launcher.kernels, steps, strict=True):
                kernel.run(*(*step.grid, 1, 1)[:3], stream, 3, (5,), None, None, None, *step.arguments)
            assert started == as_text(launcher.started)
            launcher.started.clear()


def test_a_launch_makes_its_own_gpu_the_current_one(streams, monkeypatch):
    x, current, seen = torch.zeros(2, 8), [1], []
    (call,) = calls_of(partial(infernel.rms_norm, x, None))
    switch = MagicMock()
    switch.return_value.__enter__.side_effect = lambda: current.append(0)
    switch.return_value.__exit__.side_effect = lambda *_: current.pop()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "device", switch)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: current[-1], raising=False)
    launcher = Recorded(template := Template(call, H100), torch.device("cpu", 0), tensors_in(vars(call).values()))
    launcher.started = SimpleNamespace(append=lambda values: seen.append(current[-1]))
    launcher.runner(template.numbers)((), 16, 32, 48)
    switch.assert_called_once_with(0)
    assert (seen, current) == ([0], [1])


def as_passed(value):
    return value.data_ptr() if hasattr(value, "data_ptr") else repr(value) if callable(value) else value


def untyped(value):
    return tuple(map(untyped, value)) if isinstance(value, tuple | list) else value


def as_text(launches):
    return repr(map_leaves(as_passed, untyped(launches)))
