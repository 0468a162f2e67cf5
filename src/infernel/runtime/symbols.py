"""Sizes that record what is done with them, so that one check and plan can serve many token counts.

A `Symbol` behaves as its value. Arithmetic on it goes onto a `Tape`. Whatever lets the value decide anything else,
such as a comparison, `range` or a dictionary, makes that outcome a guard. A `Replay` redoes the arithmetic for other
sizes, and refuses those that fail a guard. This is the tracing of `torch.compile`'s dynamic shapes, without sympy.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from infernel.runtime.source import Source, tuple_of

Binary = Callable[[Any, Any], Any]
Replay = Callable[[Sequence[int]], tuple[Any, ...] | None]
"""Takes other values for a tape's inputs. It gives None if they fail a guard."""

# Quicker than a call of the function.
_INFIX: dict[Binary, str] = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.floordiv: "//",
    operator.mod: "%",
    operator.eq: "==",
    operator.lt: "<",
    operator.gt: ">",
}


class Tape:
    """Nodes are numbered in the order that they were made, so each follows its operands."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.inputs: list[int] = []
        self.constants: dict[tuple[type, Any], int] = {}
        self.operations: dict[tuple[Binary, int, int], int] = {}
        self.recipes: dict[int, tuple[Binary, int, int]] = {}
        """The inverse of `operations`."""
        self.guards: set[int] = set()
        """The nodes that must keep their values."""

    def input(self, value: int) -> Any:
        self.inputs.append(self._add(value))
        return Symbol(self, self.inputs[-1])

    def apply(self, function: Binary, left: Any, right: Any) -> "Symbol":
        key = function, self.node_of(left), self.node_of(right)
        if key not in self.operations:
            value = function(self.values[key[1]], self.values[key[2]])
            if type(value) is int and (same := self._simplified(*key)) is not None:
                return Symbol(self, same)
            self.operations[key] = self._add(value)
            self.recipes[self.operations[key]] = key
        return Symbol(self, self.operations[key])

    def _simplified(self, function: Binary, left: int, right: int) -> int | None:
        """An older node with this integer's value, for the patterns that counting rows and tiles leaves."""
        if type(self.values[left]) is not int or type(self.values[right]) is not int:
            return None
        zero, one = self.node_of(0), self.node_of(1)
        if function in (operator.mul, operator.floordiv) and right == one:
            return left
        if function is operator.mul and left == one:
            return right
        made_by, first, second = self.recipes.get(right if function is operator.sub else left, (None, -1, -1))
        if type(self.values[first]) is not int or type(self.values[second]) is not int:
            return None
        if function is made_by is operator.sub and left == first == zero:
            return second
        if function is operator.floordiv and made_by is operator.mul and right in (first, second):
            self.apply(operator.eq, Symbol(self, right), 0).fix()
            return first + second - right
        return None

    def known(self) -> set[int]:
        """The nodes that have the same value whenever the guards hold."""
        known, count = {*self.constants.values(), *self.guards}, 0
        inputs = set(self.inputs)
        while count < (count := len(known)):
            for (function, left, right), node in self.operations.items():
                if left in known and right in known:
                    known.add(node)
                elif function is operator.eq and node in self.guards and self.values[node] and known & {left, right}:
                    known |= inputs & {left, right}
        return known

    def node_of(self, value: Any) -> int:
        if type(value) is Symbol:
            return value.node
        if (key := (type(value), value)) not in self.constants:
            self.constants[key] = self._add(value)
        return self.constants[key]

    def _add(self, value: Any) -> int:
        self.values.append(value)
        return len(self.values) - 1


def replay_of(tape: Tape, outputs: Sequence[int]) -> Replay:
    """It computes the nodes in `outputs`, with only the steps that can differ."""
    known, needed, steps = tape.known(), set(outputs), []
    for (function, left, right), node in reversed(tape.operations.items()):
        if not (left in known and right in known) and (node in tape.guards or node in needed):
            steps.append((function, left, right, node))
            needed |= {left, right}
    source = Source("replay", "inputs")
    names = dict(zip(tape.inputs, source.unpack("inputs", "i", len(tape.inputs)), strict=True))
    if fixed := [node for node in tape.inputs if node in known]:
        values = source.name_of(tuple(tape.values[node] for node in fixed))
        source.add(f"if {tuple_of(names[node] for node in fixed)} != {values}: return None")

    def name_of(node: int) -> str:
        return names.get(node) or source.name_of(tape.values[node])

    source.add("try:")
    for index, (function, left, right, node) in enumerate(reversed(steps)):
        if function in _INFIX:
            result = f"({name_of(left)} {_INFIX[function]} {name_of(right)})"
        else:
            result = f"{source.name_of(function)}({name_of(left)}, {name_of(right)})"
        if node in known:
            source.add(f"    if {result} != {name_of(node)}: return None")
        else:
            source.add(f"    {names.setdefault(node, f'v{index}')} = {result}")
    # If the arithmetic fails, the call's own check says what is wrong.
    source.add(f"    return {tuple_of(map(name_of, outputs))}", "except (ArithmeticError, ValueError): return None")
    return source.function()


def _is_number(value: Any) -> bool:
    return type(value) in (Symbol, int, float, bool)


def _arithmetic(function: Binary) -> tuple[Binary, Binary]:
    """The method and its reflection."""
    return (
        lambda self, other: self.tape.apply(function, self, other) if _is_number(other) else NotImplemented,
        lambda self, other: self.tape.apply(function, other, self) if _is_number(other) else NotImplemented,
    )


def _comparison(function: Binary, holds: bool = True) -> Binary:
    return lambda self, other: (
        self.tape.apply(function, self, other).fix() == holds if _is_number(other) else NotImplemented
    )


def _unary(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def binary(value: Any, _: Any) -> Any:
        return function(value)

    return lambda self: self.tape.apply(binary, self, self)


class Symbol:
    """It is no subclass of `int`, whose value C code would read without a guard. Only its text escapes unguarded."""

    __slots__ = ("node", "tape")

    def __init__(self, tape: Tape, node: int) -> None:
        self.tape, self.node = tape, node

    @property
    def value(self) -> Any:
        return self.tape.values[self.node]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def fix(self) -> Any:
        """The value, which the plan then serves alone."""
        self.tape.guards.add(self.node)
        return self.value

    def __index__(self) -> int:
        return operator.index(self.fix())

    def __int__(self) -> int:
        return int(self.fix())

    def __float__(self) -> float:
        return float(self.fix())

    def __hash__(self) -> int:
        return hash(self.fix())

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> "Symbol":
        return self.tape.apply(operator.sub, 0, self)

    def __deepcopy__(self, _: Any) -> "Symbol":
        return self

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, specification: str) -> str:
        return format(self.value, specification)

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __pow__, __rpow__ = _arithmetic(operator.pow)
    __lshift__, __rlshift__ = _arithmetic(operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(operator.rshift)
    __and__, __rand__ = _arithmetic(operator.and_)
    __or__, __ror__ = _arithmetic(operator.or_)
    __xor__, __rxor__ = _arithmetic(operator.xor)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.eq, False)
    __lt__, __ge__ = _comparison(operator.lt), _comparison(operator.lt, False)
    __gt__, __le__ = _comparison(operator.gt), _comparison(operator.gt, False)
    __abs__, __ceil__, __floor__, __round__ = _unary(abs), _unary(math.ceil), _unary(math.floor), _unary(round)
    bit_length = _unary(int.bit_length)


def traced(function: Binary, left: Any, right: Any) -> Any:
    """`function` of two numbers, as one step of the tape if either is a symbol."""
    for operand in left, right:
        if type(operand) is Symbol:
            return operand.tape.apply(function, left, right)
    return function(left, right)


def gcd(*values: int) -> int:
    """Only the result is guarded, where `math.gcd` would fix every value."""
    return int(reduce(lambda left, right: traced(math.gcd, left, right), values))
