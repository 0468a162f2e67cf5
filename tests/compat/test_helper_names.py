"""The replaced packages' names that launch no kernel."""

import random

import numpy as np
import pytest
import torch

from infernel.compat import paged_attention
from infernel.compat.paged_attention.platforms import current_platform
from infernel.compat.sgl_kernel import utils

HAS_GPU = torch.cuda.is_available()
SM_COUNT = 16


def test_the_platform_is_this_machines():
    is_amd = torch.version.hip is not None
    assert (current_platform.is_cuda(), current_platform.is_rocm()) == (HAS_GPU and not is_amd, HAS_GPU and is_amd)
    assert current_platform.is_mps() == torch.backends.mps.is_available()
    assert current_platform.get_device_name()


def test_one_seed_repeats_every_generator():
    def draw(seed):
        current_platform.seed_everything(seed)
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert draw(1) == draw(1)
    assert set(draw(1)).isdisjoint(draw(2))


def test_a_gpu_that_is_not_there_is_named():
    missing = torch.cuda.device_count()
    with pytest.raises(ValueError, match="device_id must"):
        paged_attention.ops.get_device_attribute(SM_COUNT, missing)
    with pytest.raises(ValueError, match="device_id must"):
        paged_attention.ops.get_max_shared_memory_per_block_device_attribute(missing)


@pytest.mark.gpu
@pytest.mark.skipif(torch.version.hip is not None, reason="HIP numbers its attributes differently")
def test_the_gpus_attributes():
    facts, ops = torch.cuda.get_device_properties(0), paged_attention.ops
    assert (
        ops.get_device_attribute(SM_COUNT, 0) == ops.get_device_attribute(SM_COUNT, -1) == facts.multi_processor_count
    )
    assert ops.get_max_shared_memory_per_block_device_attribute(0) == ops.get_device_attribute(97, 0) >= 48 * 1024
    with pytest.raises(ValueError, match="attribute must"):
        ops.get_device_attribute(100_000, 0)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert utils.get_cuda_stream() == stream.cuda_stream
    assert utils.is_hopper_arch() == (facts.major == 9)


def test_sglangs_helpers():
    x = torch.arange(24).view(4, 6)
    for same in None, x, x[::2, :3]:
        assert utils.maybe_contiguous(same) is same
    assert utils.maybe_contiguous(x.T).is_contiguous()
    assert utils.maybe_contiguous(x.T).equal(x.T)
    assert HAS_GPU or (utils.get_cuda_stream(), utils.is_hopper_arch()) == (0, False)
