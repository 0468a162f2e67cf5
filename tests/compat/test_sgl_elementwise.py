import pytest
import torch
import torch.nn.functional as F
from drop_in import normalised, rotated
from torch.testing import assert_close

from infernel.compat import sgl_kernel
from infernel.testing.inputs import Inputs

ACTIVATIONS = {
    "silu_and_mul": F.silu,
    "gelu_and_mul": F.gelu,
    "gelu_tanh_and_mul": lambda gate: F.gelu(gate, approximate="tanh"),
}


@pytest.mark.parametrize(("name", "offset"), [("rmsnorm", 0), ("gemma_rmsnorm", 1)])
def test_norms(name, offset, device):
    inputs = Inputs(device, torch.float32)
    x, weight, (out, raw_out) = inputs.normal(3, 120)[:, 4:115], inputs.normal(111), inputs.poisoned(2, 3, 111)
    assert_close(getattr(sgl_kernel, name)(x, weight), normalised(x, weight + offset, 1e-6))
    assert getattr(sgl_kernel, name)(x, weight, 0.5, out, True) is out
    getattr(sgl_kernel.ops, name)(raw_out, x, weight, 0.5, False)
    assert_close((out, raw_out), (normalised(x, weight + offset, 0.5),) * 2)


@pytest.mark.parametrize(
    ("function", "offset"),
    [
        (sgl_kernel.fused_add_rmsnorm, 0),
        (sgl_kernel.sgl_fused_add_rmsnorm, 0),
        (sgl_kernel.ops.fused_add_rmsnorm, 0),
        (sgl_kernel.gemma_fused_add_rmsnorm, 1),
        (sgl_kernel.ops.gemma_fused_add_rmsnorm, 1),
    ],
)
def test_fused_norms(function, offset, device):
    inputs = Inputs(device, torch.float32)
    (x, residual), weight = inputs.normal(2, 3, 111), inputs.normal(111)
    total = x + residual
    assert function(x, residual, weight, 0.5, False) is None
    assert_close((x, residual), (normalised(total, weight + offset, 0.5), total))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name, device):
    inputs = Inputs(device, torch.float32)
    x, (out, raw_out) = inputs.normal(2, 3, 74), inputs.poisoned(2, 2, 3, 37)
    assert getattr(sgl_kernel, name)(x, out) is out
    getattr(sgl_kernel.ops, name)(raw_out, x, 0)
    assert_close((getattr(sgl_kernel, name)(x), out, raw_out), (ACTIVATIONS[name](x[..., :37]) * x[..., 37:],) * 3)


def rope(inputs, neox):
    heads, table, positions = inputs.normal(5, 6, 64), inputs.normal(9, 32, dtype=torch.float32), inputs.permutation(5)
    return heads, table, positions, rotated(heads, *table[positions].chunk(2, 1), neox)


@pytest.mark.parametrize("neox", [True, False])
@pytest.mark.parametrize("name", ["apply_rope_with_cos_sin_cache_inplace", "rotary_embedding"])
def test_rope_in_place(name, neox, device):
    heads, table, positions, expected = rope(Inputs(device, torch.bfloat16), neox)
    getattr(sgl_kernel, name)(positions, heads[:, :4].flatten(1), heads[:, 4:], 64, table, is_neox=neox)
    assert_close(heads, expected)


@pytest.mark.parametrize(("interleave", "in_place"), [(False, False), (True, False), (False, True)])
def test_the_raw_rope_fills_whole_outputs(interleave, in_place, device):
    inputs = Inputs(device, torch.bfloat16)
    heads, table, positions, expected = rope(inputs, not interleave)
    before, out = heads.clone(), heads if in_place else inputs.poisoned(5, 6, 64)
    sgl_kernel.ops.apply_rope_pos_ids_cos_sin_cache(
        *heads.split(4, 1), *out.split(4, 1), table, positions, interleave, 0
    )
    assert_close(out, expected)
    assert in_place or torch.equal(heads, before)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, ((3, 8), (3, 8), (8,), 0.1, False)) for name in ("rmsnorm", "gemma_rmsnorm")),
        *((name, ((3, 8), (3, 8), (8,), 0.1, False)) for name in ("fused_add_rmsnorm", "gemma_fused_add_rmsnorm")),
        *((name, ((3, 4), (3, 8), 0)) for name in ACTIVATIONS),
        ("apply_rope_pos_ids_cos_sin_cache", (*[(2, 1, 8)] * 4, (3, 8), torch.tensor([2, 0]), True, 0)),
    ],
)
def test_the_raw_op_passes_opcheck(name, arguments):
    tensors = tuple(torch.randn(value) if isinstance(value, tuple) else value for value in arguments)
    torch.library.opcheck(getattr(sgl_kernel.ops, name).default, tensors)
