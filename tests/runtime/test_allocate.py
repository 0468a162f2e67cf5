"""An allocation that skips the dispatcher must give the tensor that PyTorch would."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from infernel.runtime.allocate import empty_like, new_empty

pytestmark = pytest.mark.gpu
SHAPES = [(), (0,), (5,), (3, 8), (1, 8), (3, 1), (2, 0, 4), (0, 3, 0), (2, 3, 4)]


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


@pytest.mark.parametrize("in_inference_mode", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_result_is_pytorchs(shape, in_inference_mode):
    dense = torch.zeros(shape, dtype=torch.bfloat16, device="cuda")
    flipped, spaced = dense.permute([*reversed(range(dense.ndim))]), torch.stack([dense, dense], -1)[..., 0]
    with torch.inference_mode(in_inference_mode):
        for x in dense, flipped, spaced, dense.cpu(), torch.nn.Parameter(dense):
            assert facts(empty_like(x)) == facts(torch.empty_like(x))
            assert facts(new_empty(x, shape, torch.int8)) == facts(x.new_empty(shape, dtype=torch.int8))


def test_a_tracer_sees_the_allocation():
    graph = make_fx(lambda x: (empty_like(x), new_empty(x, (2, 3), x.dtype)))(torch.zeros(4, device="cuda")).graph
    calls = [node.target for node in graph.nodes if node.op == "call_function"]
    assert calls == [torch.ops.aten.empty_like.default, torch.ops.aten.new_empty.default]
