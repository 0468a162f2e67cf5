"""Two threads, each on a stream of its own, share nothing that an op writes."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from batches import batches, tensors_by_name
from catalogue_cases import BEST_DEVICE, H100, assert_identical, calls_of

from infernel.runtime.call import tensors_in

ROUNDS = 4


@pytest.fixture
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


@batches()
def test_two_threads_get_what_one_would(batch, frequent_switches):
    """The rounds alternate between one shape for both threads, which share its launcher, and a shape each."""

    def calls(thread):
        return [batch.arguments(BEST_DEVICE, 5 + thread * (turn % 2), 2 * turn + thread) for turn in range(ROUNDS)]

    def run(all_arguments):
        return [tensors_by_name(arguments, batch.function(**arguments)) for arguments in all_arguments]

    def run_on_a_stream(all_arguments):
        with torch.cuda.stream(torch.cuda.Stream() if BEST_DEVICE == "cuda" else None):
            start.wait()
            if BEST_DEVICE == "cuda":  # The launches queue up behind this, and then run side by side.
                torch.cuda._sleep(20_000_000)
            return run(all_arguments)

    start, work, synchronize = threading.Barrier(2), [calls(0), calls(1)], getattr(torch, BEST_DEVICE).synchronize
    expected = run(calls(0) + calls(1))
    synchronize()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run_on_a_stream, work)
    synchronize()
    for actual, wanted in zip(first + second, expected, strict=True):
        assert_identical(actual, wanted)


@batches()
def test_two_calls_share_no_buffer(batch):
    pytest.importorskip("triton")
    from infernel.runtime.launcher import Launcher
    from infernel.runtime.template import Template, map_leaves

    first, second = (calls_of(partial(batch.function, **batch.arguments("cpu", 5))) for _ in range(2))
    seen = []

    def record(*arguments, **options):
        map_leaves(lambda value: seen[-1].append(getattr(value, "base", value)), arguments)

    for call, alike in zip(first, second, strict=True):
        template = Template(call, H100)
        template.steps = [step._replace(kernel=SimpleNamespace(run=record)) for step in template.steps]
        template.has_descriptors = False  # They would ask for a GPU.
        run = Launcher(template, call.device()).runner(template.numbers)
        for each in call, alike:
            seen.append([])
            run(tuple(vars(each).values()), [])
        mine, theirs = ({buffer.data_ptr() for buffer in tensors_in(values) if buffer.numel()} for values in seen[-2:])
        assert mine
        assert not mine & theirs


def test_a_kernel_that_is_being_loaded_is_waited_for(monkeypatch):
    compiling = pytest.importorskip("infernel.runtime.compiling")
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    has_begun, was_used = threading.Event(), threading.Event()

    class Kernel:
        """Like Triton's, it counts as loaded from the start of its loading."""

        hash, function = "slow to load", None

        @property
        def run(self):
            if not has_begun.is_set():
                has_begun.set()
                was_used.wait(0.2)
                self.function = "loaded"

    load = partial(compiling.load_kernel, kernel := Kernel(), torch.device("cuda", 0))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(load)
        has_begun.wait()
        load()
        function = kernel.function
        was_used.set()
    assert function == "loaded"


def test_a_kernel_whose_load_failed_is_loaded_again(monkeypatch):
    compiling = pytest.importorskip("infernel.runtime.compiling")
    from triton.compiler import compiler

    answers = iter([RuntimeError("out of memory"), ("module", "function", 32, 0, 1024)])

    def load_binary(*arguments):
        if isinstance(answer := next(answers), Exception):
            raise answer
        return answer

    gpu = SimpleNamespace(get_current_device=int, launcher_cls=lambda *_: print, get_current_target=lambda: metadata)
    gpu.utils, metadata = SimpleNamespace(load_binary=load_binary), SimpleNamespace(shared=0, num_warps=4, warp_size=32)
    monkeypatch.setattr(compiler, "driver", SimpleNamespace(active=gpu))
    monkeypatch.setattr(compiler, "max_shared_mem", lambda device: 1024)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    kernel = object.__new__(compiler.CompiledKernel)
    vars(kernel).update(
        dict.fromkeys(["src", "kernel", "name", "hash", "metadata_group", "module", "function", "_run"])
    )
    kernel.metadata = metadata
    with pytest.raises(RuntimeError, match="out of memory"):
        compiling.load_kernel(kernel, torch.device("cuda", 0))
    compiling.load_kernel(kernel, torch.device("cuda", 0))
    assert kernel.function == "function"
    kernel.module = None  # Triton would unload it.
