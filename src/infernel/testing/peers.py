"""Loads the libraries that infernel is compared with. Each raises ImportError if it is not installed."""

import importlib
import importlib.util
from functools import cache
from pathlib import Path
from typing import Any

import torch


@cache
def vllm() -> Any:
    """`torch.ops`, with vLLM's compiled ops in it. Only its libraries are loaded, not its Python package."""
    spec = importlib.util.find_spec("vllm")
    if spec is None or not spec.submodule_search_locations:
        raise ImportError("vllm is not installed")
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
