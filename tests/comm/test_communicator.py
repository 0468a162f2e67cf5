"""The communicator on CPUs, where every message goes over gloo."""

import pytest
import torch
from ranks import run_checks

from infernel import rms_norm
from infernel.comm.communicator import Communicator
from infernel.runtime.checks import FLOATS


def inputs_of(ranks, *shape, dtype=torch.float32):
    return torch.randn(ranks, *shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def sums(rank):
    with Communicator(rank.group, "cpu") as communicator:
        assert (communicator.rank, communicator.world_size, communicator.max_bytes) == (rank.rank, rank.size, 0)
        for dtype in FLOATS:
            for shape in (), (0, 3), (7,), (33, 4099):
                inputs = inputs_of(rank.size, *shape, dtype=dtype)
                x = inputs[rank.rank].clone()
                total = communicator.all_reduce(x)
                assert torch.equal(x, inputs[rank.rank])
                # Rounding after every rank would miss this.
                torch.testing.assert_close(
                    total.double(), inputs.double().sum(0), atol=2e-6, rtol=torch.finfo(dtype).eps
                )
                assert all(torch.equal(total, other) for other in rank.gather(total))
                assert communicator.all_reduce(x, out=x) is x
                assert torch.equal(x, total)
        inputs = inputs_of(rank.size, 5, 6, 7)
        total = communicator.all_reduce(inputs[rank.rank].permute(2, 0, 1))
        torch.testing.assert_close(total, inputs.sum(0).permute(2, 0, 1))


def sums_with_a_norm(rank):
    inputs, (weight, *_) = inputs_of(rank.size, 5, 96), inputs_of(2, 48)
    residual, expected_residual = (torch.linspace(-3, 3, 240).view(5, 48) for _ in range(2))
    expected = rms_norm(inputs.sum(0)[:, ::2], weight, 0.5, residual=expected_residual, weight_offset=1.0)
    with Communicator(rank.group, "cpu") as communicator:
        x = inputs[rank.rank, :, ::2]
        out = communicator.all_reduce_rms_norm(x, weight, 0.5, residual=residual, weight_offset=1.0)
    torch.testing.assert_close((out, residual), (expected, expected_residual))


def under_pytorchs_settings(rank):
    x = torch.full((5,), 2049.0 + rank.rank)
    with torch.inference_mode():
        out = torch.empty_like(x)
    torch.set_default_dtype(torch.float16)
    try:
        for setting in torch.inference_mode(), torch.device("meta"), torch.autocast("cpu"):
            with setting, Communicator(rank.group, "cpu") as communicator:
                totals = communicator.all_reduce(x), communicator.all_reduce(x, out=out)
            assert totals[0].tolist() == totals[1].tolist() == [4099.0] * 5
    finally:
        torch.set_default_dtype(torch.float32)


def refuses_bad_input(rank):
    x, out = torch.ones(4, 6), torch.zeros(4, 6)
    with pytest.raises(ValueError, match="max_bytes must be the same on all ranks"):
        Communicator(rank.group, "cpu", max_bytes=rank.rank)
    communicator = Communicator(rank.group, "cpu")
    refusals = {
        "x must be Tensor": lambda: communicator.all_reduce([1.0]),
        "x must have dtype": lambda: communicator.all_reduce(x.long()),
        "x must be on cpu": lambda: communicator.all_reduce(x.to("meta")),
        "x must have no gaps": lambda: communicator.all_reduce(x[:, :3]),
        "out must have 6 elements": lambda: communicator.all_reduce(x[0], out=out),
        "out must be laid out": lambda: communicator.all_reduce(x.T, out=out.view(6, 4)),
        "weight must have shape": lambda: communicator.all_reduce_rms_norm(x, x[0, :5], out=out),
        "residual must have dtype": lambda: communicator.all_reduce_rms_norm(x, x[0], residual=x.half(), out=out),
        "timeout must be": lambda: Communicator(rank.group, timeout=float("nan")),
        "timeout must be a positive number of seconds, got '5'": lambda: Communicator(rank.group, timeout="5"),
        "max_bytes must be 0 or more, got None": lambda: Communicator(rank.group, max_bytes=None),
        "max_bytes must be": lambda: Communicator(rank.group, max_bytes=-1),
    }
    for text, call in refusals.items():
        with pytest.raises((TypeError, ValueError), match=text):
            call()
    assert not out.any()
    communicator.close()
    with pytest.raises(RuntimeError, match="closed"):
        communicator.all_reduce(x)


def test_sums_over_gloo_on_2_and_4_ranks(tmp_path):
    checks = [(check, size) for check in (sums, sums_with_a_norm) for size in (2, 4)]
    run_checks([*checks, (sums, 1), (under_pytorchs_settings, 2), (refuses_bad_input, 2)], tmp_path, 120)


def test_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        Communicator()
