"""Answering to the replaced libraries' module names."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

import torch

from infernel.compat._modules import submodules
from infernel.compat._raw import RawOps
from infernel.runtime.checks import check_choice

# What a program imports, by library.
_IMPORT_NAMES = {
    "colossalai": "inference_ops_cuda",
    "ixformer": "ixformer",
    "paged_attention": "paged_attention",
    "sgl_kernel": "sgl_kernel",
}
# On a process's path, it answers for `sgl_kernel` and for that package's metadata.
STAND_IN = str(Path(__file__).with_name("_stand_in"))
_installed: dict[str, dict[str, ModuleType]] = {}


def install(library: str) -> None:
    """Makes a library's own imports give infernel's calls, for the rest of the process. A second call does nothing.

    Args:
        library: `"sgl_kernel"` provides that package, its submodules, its metadata and `torch.ops.sgl_kernel`, also
            in the workers that `multiprocessing` spawns. `"ixformer"` provides `ixformer.inference.functions` and its
            `vllm` submodule. `"paged_attention"` provides that package and its `platforms`. `"colossalai"` provides
            `inference_ops_cuda`, and leaves the `colossalai` package alone.

    Raises:
        RuntimeError: The real library is already loaded, so part of the program would keep using it.
    """
    check_choice("library", library, _IMPORT_NAMES)
    root, ours = _IMPORT_NAMES[library], _installed.get(library, {})
    if ours and sys.modules.get(root) is ours[root]:
        return
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == root and module is not None and module is not ours.get(name):
            raise RuntimeError(f"{name} is already loaded; call install({library!r}) before anything imports it")
    if not ours:
        ours = _installed[library] = _modules_of(library)
    sys.modules.update(ours)
    if library == "sgl_kernel" and STAND_IN not in sys.path:
        sys.path.insert(0, STAND_IN)  # A spawned worker starts with its parent's path.


def _modules_of(library: str) -> dict[str, ModuleType]:
    module = importlib.import_module(f"infernel.compat.{library}")
    if library == "ixformer":
        return _ixformer_tree(module)
    root = _IMPORT_NAMES[library]
    parts = submodules(module.__name__) if hasattr(module, "__path__") else {}
    if library == "sgl_kernel":
        _publish_raw_ops(module.RAW)
    return {root: module} | {f"{root}.{name}": part for name, part in parts.items()}


def _publish_raw_ops(raw: RawOps) -> None:
    if hasattr(torch.ops.sgl_kernel, "rmsnorm"):
        raise RuntimeError("torch.ops.sgl_kernel is already loaded; call install('sgl_kernel') in place of loading it")
    raw.publish("sgl_kernel")


def _ixformer_tree(calls: ModuleType) -> dict[str, ModuleType]:
    packages = "ixformer", "ixformer.inference", "ixformer.inference.functions"
    tree = {name: module_from_spec(ModuleSpec(name, None, is_package=True)) for name in packages}
    vars(tree[packages[-1]]).update({name: getattr(calls, name) for name in calls.__all__})
    tree[f"{packages[-1]}.vllm"] = calls
    for name, module in tree.items():
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(tree[parent], child, module)
    return tree
