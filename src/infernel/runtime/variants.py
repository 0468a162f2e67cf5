"""The ways to run an op, and the choice among them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from pkgutil import resolve_name
from typing import Any, Generic, TypeVar

from infernel.runtime.call import Call
from infernel.runtime.plan import Launch, Plan
from infernel.runtime.target import Feature, Target

Row = TypeVar("Row")
Objection = Callable[[Any, Target], str | None]


class Table(Generic[Row]):
    """Tuned numbers, in a row for each architecture. One with no row takes `other`, or else the H100's."""

    def __init__(self, *, sm_90: Row, other: Row | None = None, **rows: Row) -> None:
        self.rows, self.other = {"sm_90": sm_90, **rows}, sm_90 if other is None else other

    def __getitem__(self, target: Target) -> Row:
        return self.rows.get(target.arch, self.other)

    def __call__(self, call: Call, target: Target) -> Row:
        """So that a table can be a variant's `configure`, where its row is the whole config."""
        return self[target]


def _nothing(call: Call, target: Target) -> None:
    return None


def _itself(call: Call, target: Target) -> Call:
    return call


@dataclass(frozen=True, kw_only=True)
class Variant:
    """One way to run an op. Its functions take the call and the target, and read nothing else."""

    name: str
    plan: Callable[[Any, Target, Any], Plan]
    """It also takes the config."""
    configure: Callable[[Any, Target], Any] = _nothing
    """Gives the config: a frozen dataclass of tile sizes, warps and the like."""
    needs: Feature = Feature.NONE
    batch_invariant: bool = True
    declines: Objection = _nothing
    """Why it cannot serve the call, if so."""
    defers: Objection = _nothing
    """Why a later variant would be faster, if so. An override is deaf to this."""
    lower: Callable[[Any, Target], Any] = _itself
    """Gives what the other functions take in place of the call, so that it is worked out once."""

    def obstacle(self, target: Target) -> str | None:
        """Why it can serve no call there, if so."""
        if not target.has(self.needs):
            lacking = [feature.name or "" for feature in Feature if feature in self.needs and not target.has(feature)]
            return f"it needs {' and '.join(lacking)}, which {target.arch} lacks"
        return "it is not batch-invariant" if target.batch_invariant and not self.batch_invariant else None


@dataclass(frozen=True)
class Choice:
    call: Call
    variant: Variant | None
    """None if the call is empty."""
    config: Any
    declined: dict[str, str]
    steps: "list[Launch | Choice]"

    def launches(self) -> Iterator[Launch]:
        for step in self.steps:
            if isinstance(step, Choice):
                yield from step.launches()
            elif all(step.grid):
                yield step


def variants_of(kind: type[Call]) -> list[Variant]:
    return [*map(resolve_name, kind.variants)]


def choose(call: Call, target: Target) -> Choice:
    """Plans the call with its first willing variant, and likewise each call that is a step of that plan."""
    if call.is_empty():
        return Choice(call, None, None, {}, [])
    overrides = [item for item in target.overrides if item.op == call.op]
    forced = next((item.variant for item in reversed(overrides) if item.variant), None)
    declined = {}
    for variant in variants_of(type(call)):
        if reason := variant.obstacle(target) if forced in (None, variant.name) else f"{forced} is forced":
            declined[variant.name] = reason
            continue
        work = variant.lower(call, target)
        if reason := variant.declines(work, target) or (None if forced else variant.defers(work, target)):
            declined[variant.name] = reason
            continue
        config = _changed(variant.configure(work, target), dict(pair for item in overrides for pair in item.config))
        plan = variant.plan(work, target, config)
        steps = [choose(step, target) if isinstance(step, Call) else step for step in plan]
        return Choice(call, variant, config, declined, steps)
    if forced in declined:
        raise ValueError(f"variant {forced} cannot serve this call of {call.op}: {declined[forced]}")
    raise ValueError(f"variant must be one of {', '.join(declined)} for {call.op}, got {forced!r}")


def _changed(config: Any, changes: dict[str, Any]) -> Any:
    names = [field.name for field in fields(config)] if is_dataclass(config) else []
    if unknown := [name for name in changes if name not in names]:
        raise ValueError(f"a config's field must be one of {', '.join(names) or 'none'}, got {unknown[0]!r}")
    return replace(config, **changes) if changes else config
