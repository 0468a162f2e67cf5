"""The cache of checked and planned calls, where a missed difference would be a silent wrong answer."""

import gc
import random
import threading
import weakref
from itertools import combinations
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from infernel import rms_norm, use_backend
from infernel.runtime.backend import Prepared, forced_backend
from infernel.runtime.call_cache import MAX_CALLS
from infernel.runtime.fingerprint import fingerprint
from infernel.runtime.mode import forget_calls
from infernel.runtime.op import CACHES
from infernel.runtime.shortcut import MISSED, no_shortcut, shortcut_for


def expected_norm(x, weight):
    return torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)


def test_the_fingerprint_tells_apart_all_that_a_plan_may_depend_on():
    buffer = torch.zeros(64)
    x = buffer[:16].view(4, 4)
    tensors = [x, x.T, x.view(2, 8), x.int(), x.to("meta"), buffer[1:17].view(4, 4), buffer[2:18].view(4, 4)]
    calls = [[value] for value in [*tensors, None, 1, 1.0, True, 2, "1", [x], [x, x]]] + [[[x], [x, x]], [[x, x], [x]]]

    def key_of(call):
        return fingerprint(call, [True] * len(call), numbers := [], []), *numbers

    keys = [*map(key_of, calls)]
    assert len(set(keys)) == len(keys)
    assert key_of([buffer[4:20].view(4, 4)]) == keys[0]


@pytest.mark.parametrize("in_place", [False, True])
def test_only_an_alike_call_is_recognised_without_a_fingerprint(in_place, monkeypatch):
    x, weight, out = torch.zeros(4, 4), torch.ones(4), torch.zeros(4, 4)
    base = {"x": x, "weight": weight, "out": x if in_place else out, "eps": 1.0}
    shifted = torch.zeros(17)[1:].view(4, 4)
    tensors = [x.T, x.view(2, 8), x.int(), x.to("meta"), shifted, torch.ones(()), 1.0, [x]]
    changes = [{name: value} for name in ("x", "weight", "out", "residual") for value in tensors]
    changes += [{"eps": value} for value in (2.0, None, "1", torch.ones(()), [1.0])] + [{"residual": out}]

    def is_recognised(change):
        forget_calls()
        rms_norm(**base)
        rms_norm(**base)
        with monkeypatch.context() as patch:
            patch.setattr("infernel.runtime.op.fingerprint", Mock(side_effect=LookupError))
            try:
                rms_norm(**base | change)
            except LookupError:
                return False
        return True

    assert all(map(is_recognised, [{}, {"x": x.clone()}, {"out": x}, {"out": out}]))
    assert not any(map(is_recognised, changes))


@pytest.mark.parametrize("others", [(), (1,), (None, 2.0, "x'\n")])
@pytest.mark.parametrize("count", [1, 2])
def test_a_shortcut_passes_on_the_numbers_and_addresses_of_a_fingerprint(count, others):
    """Each choice of free numbers in turn, with one number changed in each way that a call can change it."""

    def call(integer=1, rows=3, pitch=8):
        tensors = (torch.zeros(rows, pitch)[:, :4] for _ in range(count))
        return (*(integer if type(value) is int else value for value in others), *tensors)

    def numbers_and_addresses(arguments):
        fingerprint(arguments, is_integer, numbers := [], pointers := [])
        return tuple(numbers), tuple(pointers)

    def runner_for(numbers, arguments):
        return lambda _, *pointers: runs.append((numbers, pointers))

    is_integer, runs = [True] * len(first := call()), []
    own = numbers_and_addresses(first)[0]
    for free in (set(places) for size in range(4) for places in combinations(range(len(own)), size)):
        shortcut = shortcut_for(first, is_integer, free, runner_for(own, first), runner_for)
        for arguments in call(), call(integer=2), call(rows=5), call(rows=5), call(rows=0), call(pitch=12), call():
            expected = numbers_and_addresses(arguments)
            is_alike = all(number == own[place] for place, number in enumerate(expected[0]) if place not in free)
            runs.clear()
            assert shortcut(arguments) is (None if is_alike else MISSED)
            assert runs == [expected] * is_alike


@pytest.mark.parametrize("free", [set(), {2}])
def test_a_shortcut_tells_an_integer_from_an_equal_number(free):
    shortcut = shortcut_for((x := torch.zeros(3), 1), [False, True], free, Mock(), Mock())
    values = 1, 1.0, True, np.int64(1), torch.ones(2)
    assert [shortcut((x, value)) for value in values] == [None] + [MISSED] * 4


@pytest.mark.parametrize(
    "view",
    [
        lambda x, size: x[:size],
        lambda x, size: x[:, :size].contiguous(),
        lambda x, size: x[:size, :, :4],
        lambda x, size: x[:size].transpose(0, 1),
        lambda x, size: x[0, :size].expand(3, -1, -1),
    ],
)
def test_a_result_that_a_shortcut_allocates_is_like_pytorchs(view, device):
    whole = torch.randn(6, 6, 8, device=device)
    for size in 1, 1, 1, 3, 3, 3, 5, 0, 2, 1:
        out, like = rms_norm(x := view(whole, size), None), torch.empty_like(x)
        assert (out.shape, out.stride(), out.dtype, out.device) == (like.shape, like.stride(), like.dtype, like.device)
        torch.testing.assert_close(out, torch.nn.functional.rms_norm(x, x.shape[-1:], None, 1e-6))


def test_the_dispatchers_op_allocates_no_result_whatever_came_before():
    x, weight = torch.ones(2, 8), torch.ones(8)
    # Here the dispatcher leaves a thread's keys as they are, so the shortcut's guards would hold.
    with torch.inference_mode():
        for _ in range(3):
            rms_norm(x, weight)
        with pytest.raises(TypeError, match=r"^out must"):
            torch.ops.infernel.rms_norm(x, weight, None, None, 1e-6, 0.0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda work, *inputs: torch.jit.trace(work, inputs, check_trace=False),
        lambda work, *inputs: make_fx(work)(*inputs),
        lambda work, *inputs: make_fx(work, pre_dispatch=True)(*inputs),
    ],
)
def test_a_tracer_records_a_call_that_has_a_shortcut(trace):
    x, other, weight = torch.randn(3, 8), torch.randn(3, 8), torch.randn(8)
    forget_calls()
    for _ in range(3):
        rms_norm(x, weight)
    assert CACHES["rms_norm"].shortcut is not no_shortcut
    traced = trace(lambda x, weight: rms_norm(x, weight), x, weight)
    assert torch.equal(traced(other, weight), rms_norm(other, weight))


def test_calls_that_no_one_shortcut_serves_do_not_each_make_one(monkeypatch):
    """A parameter and a plain tensor have one fingerprint, but fail each other's guards."""
    monkeypatch.setattr("infernel.runtime.call_cache.shortcut_for", making := Mock(wraps=shortcut_for))
    x, weights = torch.zeros(2, 8), (torch.ones(8), torch.nn.Parameter(torch.ones(8)))
    with use_backend(backend := Sizes()):
        for weight in weights * 500:
            rms_norm(x, weight)
    assert len(backend.runs) == 1000
    assert 0 < making.call_count <= 11


def test_ever_new_floats_keep_a_bounded_number_of_forms():
    x = torch.zeros(1, 4)
    with use_backend(Sizes()):
        for eps in range(MAX_CALLS + 50):
            rms_norm(x, None, float(eps))
    assert max(len(CACHES["rms_norm"].forms), len(CACHES["rms_norm"].calls)) <= MAX_CALLS


def test_a_repeated_call_follows_a_change_of_backend():
    x, weight = torch.full((1, 4), 1e30), torch.ones(4)
    assert not rms_norm(x, weight).any()
    with use_backend("float64"):
        assert rms_norm(x, weight).tolist() == [[1] * 4]


def test_a_call_that_passed_one_tensor_twice_serves_one_that_passes_two(device):
    x, other, weight = (
        torch.randn(3, 40, device=device),
        torch.randn(3, 40, device=device),
        torch.randn(40, device=device),
    )
    rms_norm(x, weight, out=x)
    before = other.clone()
    torch.testing.assert_close(rms_norm(other, weight, out=x), expected_norm(before, weight))
    assert torch.equal(other, before)


def test_a_misaligned_view_after_an_aligned_one(device):
    buffer, weight = torch.randn(4 * 256 + 8, device=device), torch.randn(256, device=device)
    for start in 0, 1, 4, 2:
        x = buffer[start : start + 4 * 256].view(4, 256)
        torch.testing.assert_close(rms_norm(x, weight), expected_norm(x, weight))


def test_no_tensor_is_kept_alive(device):
    x = torch.randn(3, 41, device=device)
    storage = weakref.ref(x.untyped_storage())
    rms_norm(x, torch.ones(41, device=device))
    del x
    gc.collect()
    assert storage() is None


def test_parameters_numpy_numbers_and_subclasses_are_accepted(device):
    class Weight(torch.nn.Parameter):
        pass

    x, weight = torch.randn(3, 40, device=device), torch.randn(40, device=device)
    for wrapped, eps in (torch.nn.Parameter(weight), 1e-6), (weight, np.float32(1e-6)), (Weight(weight), 1e-6):
        out = rms_norm(x, wrapped, eps)
        torch.testing.assert_close(out, expected_norm(x, weight))
        assert not out.requires_grad


def test_fake_tensors_pass_through():
    with FakeTensorMode():
        assert rms_norm(torch.empty(3, 40), torch.empty(40)).shape == (3, 40)


def test_a_forced_backend_belongs_to_its_thread():
    seen = []
    with use_backend("float64"):
        thread = threading.Thread(target=lambda: seen.append(forced_backend.get()))
        thread.start()
        thread.join()
    assert seen == [None]
    with pytest.raises(ValueError, match="backend must"), use_backend("cuda"):
        pass


@pytest.mark.gpu
def test_a_cached_launch_follows_the_current_stream():
    x, weight = torch.zeros(3, 40, device="cuda"), torch.ones(40, device="cuda")
    rms_norm(x, weight)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        out = rms_norm(x.fill_(2), weight)
    torch.cuda.synchronize()
    torch.testing.assert_close(out, torch.ones_like(x))


@pytest.mark.gpu
def test_pdl_launches_wait_for_each_other():
    x, weight = torch.randn(64, 4096, device="cuda"), torch.rand(4096, device="cuda") + 0.5

    def chain(between):
        out, residual = x.clone(), torch.zeros_like(x)
        for _ in range(100):
            # The transpose makes each program read what another one wrote.
            out = rms_norm(out.view(4096, 64).T, weight, residual=residual, out=torch.empty_like(x))
            between()
        return out

    expected = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(lambda: None)
    graph.replay()
    assert torch.equal(out, expected)


class Sizes:
    """Notes the layouts that each runner was prepared for, and those that it then gets."""

    def __init__(self):
        self.runs = []

    def prepare(self, call):
        def layouts(arguments):
            return [(x.shape, x.stride(), x.dtype) if isinstance(x, torch.Tensor) else x for x in arguments]

        planned = layouts(vars(call).values())
        return Prepared(lambda arguments, *_: self.runs.append((planned, layouts(arguments))))


def test_a_resized_call_gets_the_runner_of_its_own_layout():
    """Once a size has been seen to change, guards that leave it free stand in for the fingerprint."""
    draw = random.Random(0)
    with use_backend(backend := Sizes()):
        for step in range(600):
            tokens = draw.choice([1, 2, 3, 7])
            width, pitch = (16, 16) if step < 100 else draw.choice([(16, 16), (16, 32), (32, 32)])
            dtype = torch.float16 if step > 200 and draw.random() < 0.1 else torch.float32
            x = torch.empty(tokens, pitch, dtype=dtype)[:, :width]
            rms_norm(x, torch.empty(width), 1e-5 if step % 50 else 1e-6, out=x if step // 20 % 2 else None)
    assert len(backend.runs) == 600
    assert all(planned == given for planned, given in backend.runs)
    assert any(form.free for form in CACHES["rms_norm"].forms.values())
