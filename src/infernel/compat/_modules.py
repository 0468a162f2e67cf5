"""Finding what a compatibility package holds."""

import importlib
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Any


def submodules(package: str) -> dict[str, ModuleType]:
    """Imports the public submodules, which also defines their raw ops."""
    names = [module.name for module in pkgutil.iter_modules(importlib.import_module(package).__path__)]
    return {name: importlib.import_module(f"{package}.{name}") for name in names if not name.startswith("_")}


def lend(package: str, function: Callable[..., Any], *borrowers: str) -> None:
    """Makes a helper importable from the submodules in which the original defines or imports it."""
    for name in borrowers:
        setattr(importlib.import_module(f"{package}.{name}"), function.__name__, function)


def exported_names(package: str) -> list[str]:
    """The names in the submodules' `__all__` that the package has imported."""
    imported = vars(importlib.import_module(package))
    return sorted({name for module in submodules(package).values() for name in module.__all__ if name in imported})
