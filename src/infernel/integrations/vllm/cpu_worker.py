"""The worker of `cpu.py`."""

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

import infernel
from infernel.integrations.vllm.worker import InfernelWorker


def _quantize(out: torch.Tensor, x: torch.Tensor, scale: torch.Tensor, group_shape: None) -> None:
    infernel.quantize_per_tensor(x, scale, out=out)


# vLLM needs these to start, and its GPU wheel has them for no CPU: one binds memory to a NUMA node, and the other gives
# the matrices of a fused fp8 layer a common scale.
_LIBRARY = torch.library.Library("_C", "FRAGMENT")
_LIBRARY.define("init_cpu_memory_env(int[] nodes) -> ()")
_LIBRARY.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
_LIBRARY.define("static_scaled_fp8_quant(Tensor! out, Tensor x, Tensor scale, int[]? group_shape) -> ()")
_LIBRARY.impl("static_scaled_fp8_quant", _quantize, "CPU")


class InfernelCpuWorker(InfernelWorker, CPUWorker):
    pass
