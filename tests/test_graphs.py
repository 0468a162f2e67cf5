"""Every op is a sound PyTorch op, traces as one graph for any batch size, and replays in a CUDA graph."""

from functools import partial

import pytest
import torch
from batches import batches, tensors_by_name
from catalogue_cases import BEST_DEVICE, assert_identical, dispatched_by, every_op

from infernel.testing.compare import touched_memory
from infernel.testing.inputs import Inputs


@batches()
def test_passes_opcheck(batch, monkeypatch):
    # opcheck looks for writes with `allclose`, which PyTorch lacks for fp8.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **options: allclose(a.double(), b.double(), **options))
    for op, args in dispatched_by(partial(batch.function, **batch.arguments(BEST_DEVICE, 3))):
        torch.library.opcheck(op, args)


@every_op
def test_traces_as_one_graph(entry, sample, dtype):
    eager, traced = (sample.make(Inputs(BEST_DEVICE, dtype)) for _ in range(2))
    expected = touched_memory(eager, entry.function(**eager))
    torch.compiler.reset()
    result = torch.compile(entry.function, fullgraph=True, backend="aot_eager")(**traced)
    assert_identical(touched_memory(traced, result), expected)


@batches()
def test_one_trace_serves_other_batch_sizes(batch):
    torch.compiler.reset()
    compiled = torch.compile(batch.function, fullgraph=True, dynamic=True, backend="aot_eager")
    # PyTorch takes equal sizes for one symbol, so the first count equals no other size.
    for count, stance in (19, "default"), (7, "fail_on_recompile"):
        eager, traced = (batch.arguments(BEST_DEVICE, count) for _ in range(2))
        with torch.compiler.set_stance(stance):
            result = compiled(**traced)
        assert_identical(tensors_by_name(traced, result), tensors_by_name(eager, batch.function(**eager)))


@pytest.mark.gpu
@batches()
def test_a_graph_replays_on_new_values_and_lengths(batch):
    captured, fresh = (batch.arguments("cuda", 5, seed) for seed in (0, 1))
    batch.function(**captured)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = batch.function(**captured)
    for name, tensor in tensors_by_name(fresh).items():
        tensors_by_name(captured)[name].copy_(tensor)
    graph.replay()
    assert_identical(tensors_by_name(captured, result), tensors_by_name(fresh, batch.function(**fresh)))
