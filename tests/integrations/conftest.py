import os

import pytest


@pytest.fixture
def without_torchvision():
    """vLLM's Qwen models import image processors that need it, even for text alone."""
    from vllm_engines import WITH_PLUGIN
    from vllm_images import do_without_torchvision

    os.environ.update(WITH_PLUGIN)
    do_without_torchvision()
