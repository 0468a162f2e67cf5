"""Each page under docs/compat lists exactly its library's names, with native ops that the code really uses."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch

import infernel
from infernel.compat._modules import submodules

DOCS = Path(__file__).parents[2] / "docs" / "compat"
LIBRARIES = pytest.mark.parametrize("library", ["colossalai", "ixformer", "paged_attention", "sgl_kernel"])


def rows(library):
    """The name, the native ops and the difference in each row of the page's table."""
    found = re.findall(r"^\| `(\w+)` \|(.*?)\|(.*)\|$", (DOCS / f"{library}.md").read_text(), re.MULTILINE)
    return [(name, re.findall(r"`(\w+)[^`]*`", native), difference.strip()) for name, native, difference in found]


def modules_of(library):
    module = importlib.import_module(f"infernel.compat.{library}")
    return list(submodules(module.__name__).values()) if library in ("ixformer", "sgl_kernel") else [module]


def functions_of(library):
    """What the submodules list, and what the package imports besides."""
    package = importlib.import_module(f"infernel.compat.{library}")
    listed = {name: getattr(module, name) for module in modules_of(library) for name in module.__all__}
    extra = {
        name: value
        for name, value in vars(package).items()
        if inspect.isfunction(value) and value.__module__.startswith(package.__name__) and not name.startswith("_")
    }
    return {name: value for name, value in (listed | extra).items() if name != "ops"}


def raw_ops_of(library):
    modules_of(library)
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    return {name for namespace, _, name in names if namespace == f"infernel_{library}"}


@LIBRARIES
def test_lists_each_name_once(library):
    assert sorted(name for name, _, _ in rows(library)) == sorted({*functions_of(library), *raw_ops_of(library)})
    assert all(difference for _, _, difference in rows(library))


@LIBRARIES
def test_the_native_ops_exist_and_are_used(library):
    functions = functions_of(library)
    for name, ops, _ in rows(library):
        homes = [inspect.getmodule(functions[name])] if name in functions else modules_of(library)
        source = "".join(map(inspect.getsource, homes))
        for op in ops:
            assert op in infernel.__all__, f"{name}: infernel has no {op}"
            assert re.search(rf"\b{op}\b", source), f"{name}: its module does not use {op}"


@LIBRARIES
def test_holds_no_kernels(library):
    assert not [
        module for module in modules_of(library) if re.search(r"(import|from) triton", inspect.getsource(module))
    ]
