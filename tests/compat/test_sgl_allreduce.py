"""What one rank can show of SGLang's all-reduce calls. `tests/comm` runs them between several."""

import weakref

import pytest
import torch

from infernel.compat.sgl_kernel import allreduce as sgl
from infernel.compat.sgl_kernel._ops import RAW

STAGING_BYTES = 1024


class LoneRank:
    def __init__(self, device, rows=2):
        self.meta = torch.zeros(sgl.meta_size() + STAGING_BYTES, dtype=torch.uint8, device=device)
        self.staging = torch.empty(STAGING_BYTES, dtype=torch.uint8, device=device)
        self.table = torch.empty(64 * rows, dtype=torch.uint8, device=device)
        self.fa = sgl.init_custom_ar([self.meta.data_ptr()], self.table, 0, True)
        sgl.register_buffer(self.fa, [self.staging.data_ptr()])

    def staged(self, inp, out):
        sgl.all_reduce(self.fa, inp, out, self.staging.data_ptr(), STAGING_BYTES)


@pytest.fixture
def rank(kernel_device):
    return LoneRank(kernel_device)


def test_every_name_has_a_raw_op():
    assert len(sgl.__all__) == 14
    assert all(hasattr(RAW.ops, name) for name in sgl.__all__)
    assert RAW.ops.meta_size() == sgl.meta_size()
    assert sgl.meta_size() % 128 == 0


def test_takes_a_transposed_tensor_and_an_empty_one(rank, kernel_device):
    x = torch.randn(8, 12, device=kernel_device).T
    out = torch.empty_like(x)
    RAW.ops.all_reduce_unreg(rank.fa, x, rank.staging, out)
    assert torch.equal(out, x)
    sgl.all_reduce_reg(rank.fa, x[:0], out[:0])


def test_refuses_a_bad_message_before_writing(rank, kernel_device):
    x, out = torch.ones(4, 80, device=kernel_device), torch.zeros(4, 80, device=kernel_device)
    staged = rank.staging.view(torch.float32)
    refusals = {
        "inp must fit the 1024 bytes": lambda: rank.staged(x, out),
        "inp must have dtype": lambda: rank.staged(x[0].int(), out[0].int()),
        "inp must have no gaps": lambda: rank.staged(x[:, :8], out[:, :8]),
        "inp must be Tensor": lambda: rank.staged(None, out),
        "out must have dtype": lambda: rank.staged(x[0].half(), out[0]),
        "out must have 80 elements": lambda: rank.staged(x[0], out),
        "out must not overlap": lambda: sgl.all_reduce_reg(rank.fa, staged[:8], staged[4:12]),
        "must be registered": lambda: sgl.all_reduce_reg(rank.fa, x, out),
    }
    for text, call in refusals.items():
        with pytest.raises((TypeError, ValueError), match=text):
            call()
    assert not out.any()


def test_refuses_a_bad_set_up(rank):
    address = rank.meta.data_ptr()
    refusals = {
        "number of ranks must be from 1 to 8": lambda: sgl.init_custom_ar([address] * 9, rank.table, 0, True),
        "rank must be from 0 to 1": lambda: sgl.init_custom_ar([address] * 2, rank.table, 2, True),
        "multiple of 16": lambda: sgl.init_custom_ar([address + 8], rank.table, 0, True),
        "rank_data must": lambda: sgl.init_custom_ar([address], rank.table[:8], 0, True),
        "addresses must be 1": lambda: sgl.register_buffer(rank.fa, [address] * 2),
        "numbers of captured buffers": lambda: sgl.register_graph_buffers(rank.fa, [[0] * 64], [[0]]),
        "handles must be 1": lambda: sgl.register_graph_buffers(rank.fa, [[]], [[0]]),
        "size must be positive": lambda: sgl.allocate_meta_buffer(0),
    }
    for text, call in refusals.items():
        with pytest.raises(ValueError, match=text):
            call()
    sgl.register_buffer(rank.fa, [address])
    with pytest.raises(RuntimeError, match="table is full"):
        sgl.register_buffer(rank.fa, [address])


def test_a_context_made_in_inference_mode_works_outside_it(kernel_device, monkeypatch):
    monkeypatch.setattr(sgl, "TIMEOUT", float("inf"))
    with torch.inference_mode():
        rank = LoneRank(kernel_device)
    x, out = torch.randn(2, 16, device=kernel_device)
    sgl.register_buffer(rank.fa, [x.data_ptr()])
    sgl.all_reduce_reg(rank.fa, x, out)
    assert torch.equal(out, x)
    sgl.dispose(sgl.init_custom_ar([rank.meta.data_ptr()], rank.table, 0, True))


def test_a_context_keeps_the_tensors_that_it_was_given(kernel_device):
    meta, buffer, table = (torch.zeros(sgl.meta_size(), dtype=torch.uint8, device=kernel_device) for _ in range(3))
    fa = sgl._rocm_init_custom_ar(meta, table, [bytes(64)], [0], 0, True)
    sgl._rocm_register_buffer(fa, buffer, [bytes(64)], [0])
    references = weakref.ref(meta), weakref.ref(buffer)
    del meta, buffer
    assert all(reference() is not None for reference in references)
    sgl.dispose(fa)
    assert all(reference() is None for reference in references)


def test_a_disposed_context_raises(rank, kernel_device):
    assert rank.fa
    RAW.ops.dispose(rank.fa)
    x = torch.ones(8, device=kernel_device)
    for call in (
        lambda: rank.staged(x, x),
        lambda: sgl.dispose(rank.fa),
        lambda: sgl.get_graph_buffer_ipc_meta(rank.fa),
    ):
        with pytest.raises(ValueError, match="has not been disposed"):
            call()


def test_mscclpp_says_what_it_lacks():
    unique_id, x = RAW.ops.mscclpp_generate_unique_id(), torch.ones(8)
    assert (unique_id.dtype, unique_id.shape) == (torch.uint8, (128,))
    assert not torch.equal(unique_id, sgl.mscclpp_generate_unique_id())
    with pytest.raises(ValueError, match="context_selection must be 1 or 2"):
        sgl.mscclpp_init_context(unique_id, 0, 2, x, x, 2, [0, 0], [0, 0], 3)
    with pytest.raises(ValueError, match="rank_to_node must name one node"):
        sgl.mscclpp_init_context(unique_id, 0, 2, x, x, 1, [0, 1], [0, 0], 1)
    with pytest.raises(RuntimeError, match="init_process_group"):
        sgl.mscclpp_init_context(unique_id, 0, 2, x, x, 2, [0, 0], [0, 0], 1)
    with pytest.raises(ValueError, match="context must come from"):
        sgl.mscclpp_allreduce(0, x, x, 512, 21)
