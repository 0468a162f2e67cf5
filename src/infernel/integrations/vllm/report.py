"""The start-up table."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from infernel.integrations.vllm.families import FAMILIES, VARIABLE, chosen_families, hooks


def coverage_table(modules: Iterable[Any]) -> str:
    chosen, modules = chosen_families(), [*modules]
    counts = Counter(
        (family, found.kind, found.why_stock if family in chosen else f"{VARIABLE} leaves it out")
        for family, describe in hooks("describe", FAMILIES).items()
        for module in modules
        if (found := describe(module))
    )
    rows = [("Family", "Layer", "Count", "Served by")]
    rows += [
        (family, kind, str(n), f"stock: {why}" if why else "infernel") for (family, kind, why), n in counts.items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
