"""Turns an op's annotated fields into a PyTorch schema, and holds arguments to their annotations."""

from dataclasses import MISSING, fields
from numbers import Integral, Real
from typing import Any, get_args, get_origin, get_type_hints

from torch import Tensor

from infernel.runtime.call import Call

# A `Tensor | float` has no schema type, so it crosses the dispatcher as two arguments.
_DECLARATIONS: dict[Any, str] = {
    Tensor: "Tensor{write} {name}",
    Tensor | None: "Tensor{write}? {name}",
    Tensor | float: "Tensor? {name}, float {name}_value",
    list[Tensor]: "Tensor{write}[] {name}",
    list[int] | None: "int[]? {name}",
    bool: "bool {name}",
    int: "SymInt {name}",
    int | None: "SymInt? {name}",
    float: "float {name}",
    float | None: "float? {name}",
    str: "str {name}",
}
_NUMBERS: dict[Any, type] = {int: Integral, float: Real, bool: Integral}


class Schema:
    def __init__(self, kind: type[Call]) -> None:
        hints = get_type_hints(kind)
        self.kind = kind
        self.types = {field.name: hints[field.name] for field in fields(kind)}
        # An argument that is added to a released op needs one, or programs exported before would not load.
        self.defaults = {field.name: field.default for field in fields(kind) if field.default is not MISSING}
        self.is_integer = [annotation in (int, int | None) for annotation in self.types.values()]
        self.is_split = [annotation == Tensor | float for annotation in self.types.values()]

    def __str__(self) -> str:
        declarations = [
            _DECLARATIONS[annotation].format(name=name, write=f"(a{index}!)" if name in self.kind.writes else "")
            + (f"={self.defaults[name]!r}" if name in self.defaults else "")
            for index, (name, annotation) in enumerate(self.types.items())
        ]
        return f"({', '.join(declarations)}) -> ()"

    def bind(self, arguments: tuple[Any, ...]) -> Call:
        """The call, with numbers as their annotated type and each tensor as an object of its own.

        A plan finds tensors by identity, and a later call may pass two where this one passes one twice.
        """
        pairs = zip(self.types.items(), arguments, strict=True)
        return self.kind(*(_conform(name, value, annotation) for (name, annotation), value in pairs))

    def from_dispatcher(self, arguments: tuple[Any, ...]) -> list[Any]:
        """The dispatcher leaves out trailing arguments that have their default."""
        rest = iter(arguments)
        joined = []
        for name, is_split in zip(self.types, self.is_split, strict=True):
            value = next(rest, self.defaults.get(name))
            number = next(rest) if is_split else None
            joined.append(number if value is None else value)
        return joined


def to_dispatcher(is_split: list[bool], arguments: tuple[Any, ...]) -> list[Any]:
    flat: list[Any] = []
    for split, value in zip(is_split, arguments, strict=True):
        if split:
            flat += [value, 0.0] if isinstance(value, Tensor) else [None, value]
        else:
            flat.append(value)
    return flat


def _conform(name: str, value: Any, annotation: Any) -> Any:
    options = [annotation] if get_origin(annotation) is list else get_args(annotation) or [annotation]
    for option in options:
        if get_origin(option) is list:
            if isinstance(value, list):
                return [_conform(f"{name}[{index}]", item, get_args(option)[0]) for index, item in enumerate(value)]
        elif isinstance(value, _NUMBERS.get(option, option)):
            return value.detach() if option is Tensor else option(value) if option in _NUMBERS else value
    expected = " or ".join(option.__name__.replace("NoneType", "None") for option in options)
    raise TypeError(f"{name} must be {expected}, got {type(value).__name__}")
