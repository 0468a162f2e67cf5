import math

import pytest
import torch

from infernel.attention.sparse.op import sparse_attention
from infernel.compat.sgl_kernel import attention, sparse_flash_attn
from infernel.compat.sgl_kernel._ops import RAW
from infernel.testing.inputs import Inputs
from infernel.testing.ops.mla import mla_batch
from infernel.testing.ops.sparse_attention import lines, sparse_batch


@pytest.mark.parametrize(
    ("name", "sides", "expected"),
    [
        ("merge_state", (1, 0, 4, 1), (3.0, 1.584963)),
        ("merge_state_v2", (1, 0, 4, 1), (3.193176, 1.313262)),
        ("merge_state_v2", (0, math.log(2), 10, math.log(8)), (8, math.log(10))),
        ("merge_state_v2", (math.nan, math.inf, 4, 1), (4, 1)),
        ("merge_state", (math.nan, -math.inf, 4, math.inf), (0, -math.inf)),
    ],
)
def test_a_worked_merge(name, sides, expected, device):
    shapes = (1, 1, 1), (1, 1), (1, 1, 1), (1, 1)
    tensors = [torch.full(shape, float(number), device=device) for shape, number in zip(shapes, sides, strict=True)]
    assert [result.item() for result in getattr(attention, name)(*tensors)] == pytest.approx(expected, abs=1e-5)
    getattr(RAW.ops, name)(*tensors, *tensors[:2])
    assert [result.item() for result in tensors[:2]] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("decode", [attention.lightning_attention_decode, RAW.ops.lightning_attention_decode])
def test_lightning_attention_rounds_the_outer_product(decode, device):
    inputs = Inputs(device, torch.bfloat16)
    q, k, v, output = (inputs.normal(2, 3, 1, size) for size in (32, 32, 64, 64))
    past, slope = inputs.normal(2, 3, 32, 64, dtype=torch.float32), inputs.normal(3, 1, 1, dtype=torch.float32)
    expected = past * torch.exp(-slope) + k.mT * v
    decode(q, k, v, past, slope, output, past)
    torch.testing.assert_close(past, expected)
    torch.testing.assert_close(output, (q.float() @ expected).bfloat16())


@pytest.mark.parametrize("size", [2.0**9, 2.0**-14])
def test_lightning_attentions_outer_product_may_leave_fp16s_range(size, device):
    k = torch.full((1, 1, 1, 32), size, dtype=torch.float16, device=device)
    state, slope = torch.zeros(1, 1, 32, 32, device=device), torch.zeros(1, 1, 1, device=device)
    attention.lightning_attention_decode(1 / k, k, k, state, slope, output := torch.empty_like(k), state)
    assert state.eq(size**2).all()
    assert output.eq(32 * size).all()


def test_every_form_of_mla_decode(device):
    batch = mla_batch(Inputs(device, torch.bfloat16), [40], heads=2)
    q_nope, q_pe, cache = batch["query"] * 100, batch["rope_query"] * 100, batch["cache"]
    joined, rows = torch.cat([q_nope, q_pe], 2), cache[batch["block_table"][0, 0], :40].double()
    workspace = torch.empty(attention.cutlass_mla_get_workspace_size(40, 1), dtype=torch.uint8, device=device)
    rest = cache, batch["seq_lens"], batch["block_table"], workspace
    raw, raw_joined = torch.empty_like(q_nope), torch.empty_like(q_nope)
    RAW.ops.cutlass_mla_decode.default(raw, q_nope, q_pe, *rest, 0.002, 1)
    RAW.ops.cutlass_mla_decode.default(raw_joined, joined, *rest)
    for scale, out in (
        (0.002, raw),
        (0.002, attention.cutlass_mla_decode(q_nope, q_pe, *rest, 0.002)),
        (0.002, attention.cutlass_mla_decode(q_nope, q_pe, *rest, sm_scale=0.002, num_kv_splits=4)),
        (0.0721687836, raw_joined),
        (0.0721687836, attention.cutlass_mla_decode(joined, *rest, -1)),
    ):
        expected = (joined.double() @ rows.T * scale).softmax(-1) @ rows[:, :512]
        torch.testing.assert_close(out.double(), expected, atol=1e-2, rtol=1e-2)


def test_the_workspace_size_needs_no_gpu():
    assert RAW.ops.cutlass_mla_get_workspace_size(128, 2, 0, 1) == RAW.ops.cutlass_mla_get_workspace_size(128, 2, 0) > 0
    with pytest.raises(ValueError, match=r"^num_batches must"):
        attention.cutlass_mla_get_workspace_size(128, 0)


def test_the_raw_converters_leave_the_rest_of_their_lists_alone():
    inputs = Inputs("cpu", torch.float32)
    verticals, slashes, queries, lengths, _ = lines(inputs, [300], [100], 2, (20, 4, 1)).values()
    counts = inputs.tensor([20, 3]), inputs.tensor([5, 1])
    results = []
    for name, extra in ("convert_vertical_slash_indexes", ()), ("convert_vertical_slash_indexes_mergehead", counts):
        arguments = queries, lengths, verticals, slashes, *extra, 192, 64, 64, True
        results.append(getattr(sparse_flash_attn, name)(*arguments))
        buffers = [torch.full_like(tensor, -1) for tensor in results[-1]]
        getattr(RAW.ops, name)(*buffers, *arguments)
        assert all(
            torch.equal(buffer.clamp(min=0), tensor) for buffer, tensor in zip(buffers, results[-1], strict=True)
        )
        assert (buffers[0][..., 2] == -1).all()
        assert (buffers[3] >= 0).sum() == results[-1].column_counts.sum()
    assert all(torch.equal(every[0, 0], some[0, 0]) for every, some in zip(*results, strict=True))
    assert results[1].block_counts[0, 1].tolist() == [1, 1, 0]
    with pytest.raises(ValueError, match=r"^block_size_N must"):
        sparse_flash_attn.convert_vertical_slash_indexes(queries, lengths, verticals, slashes, 128, 64, 32)


@pytest.mark.parametrize("packed", [False, True])
def test_sparse_attention_and_its_raw_ops(packed):
    batch = sparse_batch(Inputs("cpu", torch.float32), [90, 90], [70, 70], packed=packed, slopes=[4], softcap=3.0)
    sparse_attention(**batch, scale=0.2)
    tensors, slopes = (batch["query"], batch["key"], batch["value"], *batch["index"]), batch["alibi_slopes"]
    out = torch.empty_like(batch["out"])
    if packed:
        starts = batch["query_starts"], batch["key_starts"]
        wrapper, arguments = sparse_flash_attn.sparse_attn_varlen_func, (*tensors, *starts, 70, 90)
        raw = RAW.ops.varlen_fwd_sparse(
            *tensors, out, *starts, None, slopes, 70, 90, 0, 0.2, True, True, 3, False, None
        )
    else:
        wrapper, arguments = sparse_flash_attn.sparse_attn_func, tensors
        raw = RAW.ops.fwd_sparse(*tensors, out, slopes, 0, 0.2, True, 3, False, None)
    assert raw[0] is out
    for result, lse in raw, wrapper(*arguments, 0.0, 0.2, True, 3.0, slopes, return_softmax_lse=True):
        assert torch.equal(result, batch["out"])
        assert torch.equal(lse, batch["lse"].mT)
    with pytest.raises(NotImplementedError, match="dropout"):
        wrapper(*arguments, dropout_p=0.1)
