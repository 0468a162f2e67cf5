"""Every op, with its samples and benchmarks. The generic tests, `infernel check` and `infernel bench` run from it."""

import importlib
import pkgutil
from dataclasses import replace
from types import ModuleType
from typing import Any

from infernel.testing import benchmarks, ops
from infernel.testing.entry import Entry


def _collect(package: ModuleType, name: str) -> list[Any]:
    """What each of the package's modules calls `name`."""
    modules = (importlib.import_module(f"{package.__name__}.{m.name}") for m in pkgutil.iter_modules(package.__path__))
    return [getattr(module, name) for module in modules if hasattr(module, name)]


_BENCHMARKS = _collect(benchmarks, "BENCHMARKS")

CATALOGUE: list[Entry] = [
    replace(entry, benchmarks=[item for by_op in _BENCHMARKS for item in by_op.get(entry.name, [])])
    for entries in _collect(ops, "ENTRIES")
    for entry in entries
]


def find_entry(name: str) -> Entry:
    return {entry.name: entry for entry in CATALOGUE}[name]
