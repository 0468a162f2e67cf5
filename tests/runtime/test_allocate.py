"""An allocation that skips the dispatcher must give the tensor that PyTorch would."""

from unittest.mock import Mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from infernel.runtime import allocate
from infernel.runtime.allocate import allocator_in, new_empty
from infernel.runtime.source import Source
from infernel.testing.compare import poisoned_allocations

SHAPES = [(), (0,), (5,), (3, 8), (1, 8), (3, 1), (2, 0, 4), (0, 3, 0), (2, 3, 4)]


def allocator_for(device):
    source = Source("allocate", "shape", "strides", "dtype")
    source.add(f"return {allocator_in(source, device)}(shape, strides, dtype)")
    return source.function()


def facts(x):
    return (
        type(x),
        x.shape,
        x.stride(),
        x.dtype,
        x.device,
        x.requires_grad,
        x.is_inference(),
        x.untyped_storage().size(),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("in_inference_mode", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_result_is_pytorchs(shape, in_inference_mode):
    on_gpu = torch.zeros(2, device="cuda")
    with torch.inference_mode(in_inference_mode):
        for x in on_gpu, on_gpu.cpu(), torch.nn.Parameter(on_gpu):
            assert facts(new_empty(x, shape, torch.int8)) == facts(x.new_empty(shape, dtype=torch.int8))


@pytest.mark.gpu
@pytest.mark.parametrize("is_current", [False, True])
def test_among_several_gpus_only_the_current_one_skips_the_dispatcher(is_current, monkeypatch):
    x = torch.zeros(2, 3, device="cuda:0")
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 2)
        patch.setattr(torch._C, "_cuda_getDevice", lambda: 0 if is_current else 1)
        patch.setattr(allocate, "_on_current_gpu", quick := Mock(wraps=allocate._on_current_gpu))
        results = allocator_for(x.device)((2, 3), (3, 1), x.dtype), new_empty(x, (2, 3), x.dtype)
    assert quick.call_count == 2 * is_current
    assert [*map(facts, results)] == [facts(x)] * 2


@pytest.mark.gpu
def test_deterministic_mode_fills_it_with_nan():
    """The tests of the kernels rely on that to see memory that was never written."""
    x = torch.zeros(2, 3, device="cuda")
    allocator = allocator_for(x.device)
    for make in lambda: allocator((2, 3), (3, 1), x.dtype), lambda: new_empty(x, (2, 3), x.dtype):
        make().zero_()  # The next one gets this memory.
        with poisoned_allocations():
            assert make().isnan().all()


@pytest.mark.gpu
def test_a_tracer_sees_the_allocation():
    graph = make_fx(lambda x: new_empty(x, (2, 3), x.dtype))(torch.zeros(4, device="cuda")).graph
    assert [node.target for node in graph.nodes if node.op == "call_function"] == [torch.ops.aten.new_empty.default]


@pytest.mark.parametrize("gpus", [1, 2])
def test_each_call_asks_for_the_mode_and_the_current_gpu(gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", current := Mock(return_value=0), raising=False)
    monkeypatch.setattr(allocate, "_on_current_gpu", lambda *_: "quick")
    monkeypatch.setattr(allocate, "_empty_strided", lambda *_: "plain")
    allocator, layout = allocator_for(torch.device("cuda", 0)), ((2,), (1,), torch.uint8)
    assert allocator(*layout) == "quick"
    with poisoned_allocations():
        assert allocator(*layout) == "plain"
    current.return_value = gpus - 1
    assert allocator(*layout) == ("plain" if gpus > 1 else "quick")
