"""The platform for NVIDIA GPUs."""

from vllm.platforms.cuda import CudaPlatform

from infernel.integrations.vllm.platform import InfernelPlatform


class InfernelCudaPlatform(InfernelPlatform, CudaPlatform):
    worker_cls = "infernel.integrations.vllm.worker.InfernelWorker"
