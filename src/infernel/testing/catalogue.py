"""Every op, with its samples and benchmarks. The generic tests, `infernel check` and `infernel bench` run from it."""

import importlib
import pkgutil

from infernel.testing import ops
from infernel.testing.entry import Entry

CATALOGUE: list[Entry] = [
    entry
    for module in pkgutil.iter_modules(ops.__path__)
    for entry in getattr(importlib.import_module(f"{ops.__name__}.{module.name}"), "ENTRIES", [])
]


def find_entry(name: str) -> Entry:
    return {entry.name: entry for entry in CATALOGUE}[name]
