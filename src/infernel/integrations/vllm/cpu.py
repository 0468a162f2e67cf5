"""Runs vLLM's GPU wheel on a machine with no GPU, to try the plugin and to test it. It is slow.

Our ops take their PyTorch path, and the Triton kernels of vLLM's own model runner are interpreted.
"""

import os
from typing import Any

from vllm.logger import init_logger
from vllm.platforms.cpu import CpuPlatform

from infernel.integrations.vllm.platform import InfernelPlatform
from infernel.integrations.vllm.start import logger

# The workers are spawned, and inherit these. vLLM keeps Triton without a driver only if no device is visible.
os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


class InfernelCpuPlatform(InfernelPlatform, CpuPlatform):
    worker_cls = "infernel.integrations.vllm.cpu_worker.InfernelCpuWorker"

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel has none for CPUs."""

    @classmethod
    def get_pass_manager_cls(cls) -> str:
        super().get_pass_manager_cls()  # It registers the fusions.
        return f"{__package__}.passes.CpuPassManager"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        init_logger(logger.name).warning_once("vLLM found no GPU, so infernel runs it on the CPU. That is very slow.")
        compilation = vllm_config.compilation_config
        as_on_a_gpu = compilation.mode, compilation.ir_enable_torch_wrap
        super().check_and_update_config(vllm_config)
        compilation.mode, compilation.ir_enable_torch_wrap = as_on_a_gpu
        compilation.compile_sizes = compilation.compile_sizes or []  # vLLM does so only where it has CUDA graphs.

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        super().apply_config_platform_defaults(vllm_config)
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
