"""Finding what a compatibility package holds."""

import importlib
import pkgutil
from types import ModuleType


def submodules(package: str) -> dict[str, ModuleType]:
    """Imports the public submodules, which also defines their raw ops."""
    names = [module.name for module in pkgutil.iter_modules(importlib.import_module(package).__path__)]
    return {name: importlib.import_module(f"{package}.{name}") for name in names if not name.startswith("_")}


def exported_names(package: str) -> list[str]:
    """The names in the submodules' `__all__` that the package has imported."""
    imported = vars(importlib.import_module(package))
    return sorted({name for module in submodules(package).values() for name in module.__all__ if name in imported})
