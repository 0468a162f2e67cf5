"""With a GPU the kernels run on it. Without one they run on CPU tensors, under Triton's interpreter."""

import os
from importlib.util import find_spec

import pytest
import torch
from hypothesis import settings

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = find_spec("triton") is not None

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=12)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

if HAS_TRITON and not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    from infernel.testing.interpreter import repair_interpreter

    repair_interpreter()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("cross_compile") and not HAS_TRITON:
        pytest.skip("needs Triton")
    if item.get_closest_marker("vllm") and (HAS_GPU or not find_spec("vllm")):
        pytest.skip("needs vLLM and no GPU")


@pytest.fixture
def kernel_device():
    """Where the kernels run, with ops routed to them."""
    from infernel import use_backend

    if not HAS_TRITON:
        pytest.skip("needs Triton")
    with use_backend("triton"):
        yield torch.device("cuda" if HAS_GPU else "cpu")


@pytest.fixture
def hopper():
    """Skips a test unless the GPU has WGMMA."""
    from infernel.runtime.target import Feature, describe_gpu

    if not (HAS_GPU and describe_gpu(torch.device("cuda")).has(Feature.WGMMA)):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(params=["torch", "triton"])
def device(request):
    """Runs a test twice: on the PyTorch implementations, and on the kernels."""
    return torch.device("cpu") if request.param == "torch" else request.getfixturevalue("kernel_device")
