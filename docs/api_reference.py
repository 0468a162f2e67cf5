"""api.md's reference, from the docstrings."""

import inspect
import re

import infernel
import infernel.models


def signature(name: str, item: object) -> str:
    """Without the annotations, which the docstring spells out and which Python versions print differently."""
    if isinstance(item, type) and issubclass(item, Exception):
        return name
    full = inspect.signature(item)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in full.parameters.values()]
    return f"{name}{full.replace(parameters=[p for p in bare if p.name != 'self'], return_annotation=full.empty)}"


def describe(name: str, item: object) -> str:
    text, *sections = re.split(r"\n\n(?=\w+:\n)", inspect.getdoc(item))
    for section in sections:
        heading, body = section.split(":\n", 1)
        entries = re.findall(r"^    (\w+): (.*(?:\n        .*)*)", body, re.MULTILINE)
        rows = "".join(f"\n| `{key}` | {' '.join(value.split())} |" for key, value in entries)
        text += f"\n\n| {'Argument' if heading == 'Args' else heading} | |\n|---|---|{rows}"
    return f"## {name}\n\n```text\n{signature(name, item)}\n```\n\n{text}\n"


def api_reference() -> str:
    items = {name: getattr(infernel, name) for name in sorted(infernel.__all__, key=str.lower)}
    packing = vars(items.pop("packing"))
    items |= {f"packing.{name}": packing[name] for name in packing["__all__"]}
    for method in "all_reduce", "all_reduce_rms_norm", "check", "close":
        items[f"Communicator.{method}"] = getattr(infernel.Communicator, method)
    items["models.load_model"] = infernel.models.load_model
    for method in "generate", "warm_up":
        items[f"models.LanguageModel.{method}"] = getattr(infernel.models.LanguageModel, method)
    items["models.Generation"] = infernel.models.Generation
    items["models.CachedSequence"] = infernel.models.CachedSequence
    for method in "append", "truncate", "score_tree", "keep_path":
        items[f"models.CachedSequence.{method}"] = getattr(infernel.models.CachedSequence, method)
    items["models.ModelError"] = infernel.models.ModelError
    return "\n".join(describe(name, item) for name, item in items.items())
