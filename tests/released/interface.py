"""Describes what infernel offers as plain data, and finds where a later description breaks an earlier one.

A description maps a key such as `infernel:rms_norm` or `torch.ops.infernel.sample` to what a caller can rely on. It
holds no annotation and no place of definition. As a script, in a process that has imported nothing yet:

    python interface.py RELEASED.json TODAY.json
"""

import contextlib
import dataclasses
import inspect
import io
import json
import pkgutil
import re
import runpy
import sys
from enum import EnumMeta
from pathlib import Path
from typing import get_args, get_type_hints
from unittest import mock

import torch
import typer

LIBRARIES = "colossalai", "ixformer", "paged_attention", "sgl_kernel"


def describe_object(item):
    if isinstance(item, type(torch.ops.aten)):
        return {"namespace": item.name}
    if inspect.ismodule(item):
        return {"members": sorted(getattr(item, "__all__", []))}
    if isinstance(item, (int, float, str)):
        return {"value": item}
    if isinstance(item, type) and issubclass(item, Exception):
        return {"members": [base.__name__ for base in item.__mro__]}
    if isinstance(item, type) and issubclass(item, tuple):
        # Callers unpack these, so even one more field breaks them.
        return {"parameters": _parameters(item), "fields": list(item._fields)}
    if dataclasses.is_dataclass(item):
        return {"parameters": _parameters(item), "members": [field.name for field in dataclasses.fields(item)]}
    if isinstance(item, type) or inspect.isroutine(item):
        return {"parameters": _parameters(item)}
    return {}


def _parameters(function):
    """As Python writes them: `x`, `eps=1e-06`, `*`, `**options`."""
    signature = inspect.signature(function)
    written, is_positional = [], True
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and is_positional:
            written.append("*")
        is_positional = parameter.kind < parameter.VAR_POSITIONAL
        written.append(str(parameter.replace(annotation=parameter.empty)))
        if parameter.kind is parameter.POSITIONAL_ONLY:
            written[-1] = f"/{written[-1]}"
    return written


def describe_names(keys):
    """Leaves out those that do not resolve."""
    found = {}
    for key in keys:
        with contextlib.suppress(AttributeError, ImportError):
            item = pkgutil.resolve_name(key)
            found[key] = {} if key.endswith("__version__") else describe_object(item)
    return found


def describe_schema(schema):
    """The letters that name alias sets mean nothing to a caller."""
    arguments, returns = re.fullmatch(r"[^(]*\((.*)\) -> (.*)", re.sub(r"\((\w+|\$\d+)!", "(a!", str(schema))).groups()
    return {"arguments": re.split(r", (?![^\[]*\])", arguments) if arguments else [], "returns": returns}


def describe_ops(prefixes):
    names = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith(prefixes))
    paths = [f"torch.ops.{name.replace('::', '.')}" for name in names]
    packets = [pkgutil.resolve_name(path.replace(".", ":", 1)) for path in paths]
    return {path: describe_schema(getattr(op, "default", op)._schema) for path, op in zip(paths, packets, strict=True)}


def describe_command(name, command):
    """A flag is described under each of its spellings, and an argument under its place."""
    found, required, places = {}, [], 0
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            spellings, places = [f"argument {places}"], places + 1
        else:
            spellings = [*parameter.opts, *parameter.secondary_opts]
        for spelling in spellings:
            found[f"{name} {spelling}"] = {
                "default": getattr(parameter.default, "value", parameter.default),
                "values": 0 if getattr(parameter, "is_flag", False) else parameter.nargs,
                "repeats": parameter.multiple,
                "negates": spelling in parameter.secondary_opts,
                "members": _choices(get_type_hints(command.callback).get(parameter.name)),
                # Older releases of Typer keep it with the type.
                "range": [getattr(getattr(parameter, "type", parameter), end, None) for end in ("min", "max")],
            }
        required += spellings[:1] * parameter.required
    return {name: {"required": required}, **found}


def _choices(hint):
    if isinstance(hint, EnumMeta):
        return [choice.value for choice in hint]
    return [hint] if isinstance(hint, str) else [choice for part in get_args(hint) for choice in _choices(part)]


def describe_command_line():
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as start:
        runpy.run_module("infernel", run_name="__main__")
    group = typer.main.get_command(start.call_args.args[0])
    found = describe_command("infernel", group)
    for name, command in group.commands.items():
        found |= describe_command(f"infernel {name}", command)
    for name in "check", "bench":
        with contextlib.redirect_stderr(io.StringIO()) as error, contextlib.suppress(SystemExit):
            group.main([name, "?"])
        found[f"infernel {name} FAMILY"] = {"members": re.findall(r"\w+", error.getvalue().partition("choose from")[2])}
    return found


def describe_communicator():
    """Its attributes exist only on an instance."""
    import infernel

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    with infernel.Communicator(device="cpu") as communicator:
        members = [name for name in dir(communicator) if not name.startswith("_")]
    torch.distributed.destroy_process_group()
    return {"infernel.Communicator()": {"members": members}}


def describe_everything(list_names):
    """`list_names` is called once compat is installed."""
    import infernel

    # An exported program is loaded after nothing but this import.
    found = {"ops after import infernel": {"members": list(describe_ops("infernel::"))}}
    import infernel.compat

    for library in LIBRARIES:
        infernel.compat.install(library)
    found |= describe_names(list_names()) | describe_ops(("infernel", *LIBRARIES))
    return found | describe_command_line() | describe_communicator()


def _keeps(old, new):
    """One that had no default may gain one."""
    return old == new or ("=" not in old and new.startswith(f"{old}="))


def _keeps_parameters(old, new):
    def split(written):
        end = next((index for index, text in enumerate(written) if text.startswith("*")), len(written))
        return written[:end], {text for text in written[end:] if text != "*"}

    (old_places, old_rest), (new_places, new_rest) = split(old), split(new)
    added = [*new_places[len(old_places) :], *new_rest]
    takes_any_places = any(re.match(r"\*\w", text) for text in old_rest)
    return (
        (len(new_places) == len(old_places) if takes_any_places else len(new_places) >= len(old_places))
        and all(map(_keeps, old_places, new_places))
        and all(any(_keeps(before, after) for after in added) for before in old_rest)
        and all("=" in text or text.startswith("*") or text in old_rest for text in added)
    )


def _keeps_arguments(old, new):
    are_optional = all("=" in text or text == "*" for text in new[len(old) :])
    return len(new) >= len(old) and all(map(_keeps, old, new)) and are_optional


def _keeps_range(old, new):
    (old_low, old_high), (low, high) = old, new
    keeps_low = low is None or (old_low is not None and low <= old_low)
    return keeps_low and (high is None or (old_high is not None and high >= old_high))


# What may grow, and how. All else must stay equal.
_RULES = {
    "arguments": _keeps_arguments,
    "members": lambda old, new: set(old) <= set(new),
    "parameters": _keeps_parameters,
    "range": _keeps_range,
    "required": lambda old, new: set(old) >= set(new),
}


def breaks(released, today):
    """A line for each thing that a program written for the release would miss."""
    lines = [f"{key} is gone" for key in released if key not in today]
    for key in released.keys() & today.keys():
        for aspect, old in released[key].items():
            new = today[key].get(aspect)
            if aspect not in today[key] or not _RULES.get(aspect, lambda old, new: old == new)(old, new):
                lines.append(f"{key} had the {aspect} {old}, and has {new}")
    return sorted(lines)


if __name__ == "__main__":
    released, today = map(Path, sys.argv[1:])
    keys = [key for key in json.loads(released.read_text()) if ":" in key]
    today.write_text(json.dumps(describe_everything(lambda: keys)))
