"""Loads the libraries that infernel is compared with. Each raises ModuleNotFoundError if it is not installed."""

import importlib
import importlib.util
import os
import shutil
from collections.abc import Callable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch


@cache
def vllm() -> Any:
    """`torch.ops`, with vLLM's compiled ops in it. Only its libraries are loaded, not its Python package."""
    spec = importlib.util.find_spec("vllm")
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError("vllm is not installed")
    folder = Path(next(iter(spec.submodule_search_locations)))
    for library in sorted([*folder.glob("_C*.so"), *folder.glob("_moe_C*.so")]):
        torch.ops.load_library(library)
    return torch.ops


def sglang() -> Any:
    return importlib.import_module("sgl_kernel")


def sglang_ops() -> Any:
    sglang()
    return torch.ops.sgl_kernel


def flash_attention_3() -> Any:
    """vLLM's build."""
    return importlib.import_module("vllm.vllm_flash_attn.flash_attn_interface")


def flashinfer() -> Any:
    return importlib.import_module("flashinfer")


def deep_gemm() -> Any:
    """vLLM's build."""
    return importlib.import_module("vllm.third_party.deep_gemm")


def vllm_attention(module: str) -> Any:
    """A module of vLLM's attention, which needs its whole Python package."""
    return importlib.import_module(f"vllm.v1.attention.{module}")


def vllm_fla(module: str) -> Any:
    """A module of vLLM's copy of flash-linear-attention."""
    return importlib.import_module(f"vllm.third_party.flash_linear_attention.ops.{module}")


def vllm_moe(module: str) -> Any:
    """A module of vLLM's Triton MoE, which needs its whole Python package."""
    _lend_h200_tuning()
    return importlib.import_module(f"vllm.model_executor.layers.fused_moe.{module}")


@cache
def _lend_h200_tuning() -> TemporaryDirectory[str]:
    """vLLM has tuned more shapes on an H200 than on an H100, which differs only in memory. The cache keeps the copy."""
    tuned = Path(str(importlib.import_module("vllm.model_executor.layers.fused_moe").__file__)).with_name("configs")
    folder, gpu = TemporaryDirectory(), torch.cuda.get_device_name().replace(" ", "_")
    if "H100" in gpu:
        for path in tuned.glob("*=NVIDIA_H200[,.]*"):
            name = path.name.replace("NVIDIA_H200", gpu)
            if not (tuned / name).exists():
                shutil.copy(path, Path(folder.name, name))
        os.environ.setdefault("VLLM_TUNED_CONFIG_FOLDER", folder.name)
    return folder


def chain(*calls: Callable[[], object]) -> Callable[[], None]:
    def run() -> None:
        for call in calls:
            call()

    return run
