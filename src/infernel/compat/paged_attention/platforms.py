"""`paged_attention.platforms`: which kind of device this machine has."""

import platform
import random

import numpy as np
import torch

IS_ROCM = torch.version.hip is not None
IS_MPS = torch.backends.mps.is_available()


class Platform:
    """By itself, a machine with no GPU."""

    @classmethod
    def seed_everything(cls, seed: int) -> None:
        for seed_with in random.seed, np.random.seed, torch.manual_seed:
            seed_with(seed)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return torch.cuda.get_device_name(device_id) if torch.cuda.is_available() else platform.machine()

    def is_cuda(self) -> bool:
        return isinstance(self, CudaPlatform)

    def is_rocm(self) -> bool:
        return isinstance(self, RocmPlatform)

    def is_mps(self) -> bool:
        return isinstance(self, MpsPlatform)


class CudaPlatform(Platform):
    """An NVIDIA GPU."""


class RocmPlatform(Platform):
    """An AMD GPU."""


class MpsPlatform(Platform):
    """An Apple GPU."""


def _detect() -> Platform:
    # Unlike `is_available`, this starts no driver, so a program may still fork after importing us.
    if torch.cuda.device_count():
        return RocmPlatform() if IS_ROCM else CudaPlatform()
    return MpsPlatform() if IS_MPS else Platform()


current_platform = _detect()
