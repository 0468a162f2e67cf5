"""Writes the steps of an eager call out as Python, since loops over its arguments cost as much as a launch."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any


class Source:
    """The text only names the values that it uses. So no argument becomes code, and alike functions compile once."""

    def __init__(self, name: str, *parameters: str) -> None:
        self.name, self.parameters = name, parameters
        self.lines: list[str] = []
        self.values: dict[str, Any] = {}

    def name_of(self, value: Any) -> str:
        if value is None:
            return "None"
        self.values[name := f"c{len(self.values)}"] = value
        return name

    def add(self, *lines: str) -> None:
        self.lines += lines

    def unpack(self, sequence: str, prefix: str, count: int) -> list[str]:
        """Gives each item a variable, and returns their names."""
        names = [f"{prefix}{index}" for index in range(count)]
        self.add(f"{tuple_of(names)} = {sequence}")
        return names

    def function(self) -> Callable[..., Any]:
        """The values are its globals. It has a copy of the code, which Python specialises to them."""
        code = _compile(self.name, self.parameters, tuple(self.lines)).replace()
        function = self.values[self.name] = FunctionType(code, self.values)
        return function


def tuple_of(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


@lru_cache(1024)
def _compile(name: str, parameters: tuple[str, ...], lines: tuple[str, ...]) -> CodeType:
    text = "\n    ".join([f"def {name}({', '.join(parameters)}):", *lines])
    exec(compile(text, f"<infernel's {name}>", "exec"), namespace := dict[str, Any]())
    return namespace[name].__code__
