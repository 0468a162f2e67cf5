"""The families of layers that the plugin serves.

Each is a module of this package with these functions, of which only `describe` is required:

- `register()` plugs it into vLLM.
- `describe(module)` gives the `Coverage` of one of a model's modules, or None if that is of another family.
- `rehearse(module, tokens)` makes the calls that vLLM's dummy run of so many tokens would miss.
- `rehearse_once(module)` makes those that do not follow a step's tokens.
"""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

FAMILIES = (
    "attention",
    "mla",
    "recurrent",
    "vision",
    "norm",
    "rope",
    "activation",
    "linear",
    "routing",
    "moe",
    "sampler",
)
VARIABLE = "INFERNEL_VLLM_FAMILIES"


class Coverage(NamedTuple):
    kind: str
    why_stock: str | None = None
    """None if infernel serves it."""


def chosen_families() -> list[str]:
    names = os.environ.get(VARIABLE, "").replace(",", " ").split() or FAMILIES
    if unknown := [name for name in names if name not in FAMILIES]:
        raise ValueError(f"{VARIABLE} must list some of {', '.join(FAMILIES)}, got {unknown[0]!r}")
    return [name for name in FAMILIES if name in names]


def hooks(name: str, families: list[str] | tuple[str, ...]) -> dict[str, Callable[..., Any]]:
    """The function of that name, for each of those families that has one."""
    modules = {family: import_module(f"{__package__}.{family}") for family in families}
    return {family: getattr(module, name) for family, module in modules.items() if hasattr(module, name)}
