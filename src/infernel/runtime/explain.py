"""Says how a call would run, and why."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from textwrap import indent
from typing import Any

from torch import Tensor

from infernel.runtime.backend import DryRun, Prepared, chosen_backend, kernel_target, use_backend
from infernel.runtime.call import Call
from infernel.runtime.target import Feature
from infernel.runtime.variants import Choice, choose


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` returns. Print it for all of this in a few lines. Names and reasons may change between releases.

    Args:
        op: The op's name.
        variant: The variant that would run: `"torch"` for the PyTorch implementation, and None if there is no work.
        config: Its tile sizes and the like, as a dataclass, or None if it has none.
        declined: For each variant before it, why not.
        steps: For a fused op, each of its steps.
    """

    op: str
    variant: str | None
    config: Any = None
    declined: dict[str, str] = field(default_factory=dict)
    steps: tuple["Explanation", ...] = ()
    _arguments: str = ""
    _launches: tuple[str, ...] = ()
    _notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        lines = [
            *(f"not {name}: {reason}" for name, reason in self.declined.items()),
            *([] if self.config is None else [repr(self.config)]),
            *self._launches,
            *self._notes,
            *map(repr, self.steps),
        ]
        heading = f"{self.op}({self._arguments}): {self.variant or 'nothing to do'}"
        return "\n".join([heading, *(indent(line, "  ") for line in lines)])


def explain(function: Callable[..., object], /, *arguments: Any, **options: Any) -> Explanation:
    """Says which variant `function(*arguments, **options)` would run, with which config, and why no better one would.

    The arguments are checked, but no op is compiled or run. `INFERNEL_LOG=1` logs the same for each distinct call.

    Args:
        function: An op. Or any function that calls ops, which are then the `steps`; PyTorch's own ops run as usual.
        arguments: Its arguments.
        options: Its keyword arguments.
    """
    if not callable(function):
        raise TypeError(f"function must be an op, got {type(function).__name__}")
    with use_backend(listener := _Listener()):
        function(*arguments, **options)
    if len(listener.found) == 1:
        return listener.found[0]
    name = getattr(function, "__name__", type(function).__name__)
    return Explanation(name, "steps" if listener.found else None, steps=tuple(listener.found))


def explain_call(call: Call) -> Explanation:
    if target := kernel_target(device := call.device()):
        explanation = _from_choice(choose(call, target))
        if target.has(Feature.WGMMA) and not target.has(Feature.EDITABLE_PTX):
            note = "without EDITABLE_PTX: this Triton's release is unknown, or TRITON_STORE_BINARY_ONLY is set"
            return replace(explanation, _notes=(note,))
        return explanation
    reason = "use_backend chose PyTorch" if chosen_backend() else f"the tensors are on {device}"
    return Explanation(call.op, "torch", declined={"triton": reason}, _arguments=_summary(call))


class _Listener(DryRun):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[Explanation] = []

    def prepare(self, call: Call) -> Prepared:
        found, explanation = self.found, explain_call(call)
        return Prepared(lambda *_: found.append(explanation))


def _from_choice(choice: Choice) -> Explanation:
    steps = tuple(_from_choice(step) for step in choice.steps if isinstance(step, Choice))
    launches = tuple(
        f"{step.kernel.__name__}: grid {list(step.grid)}, {step.num_warps} warps"
        for step in choice.steps
        if not isinstance(step, Choice) and all(step.grid)
    )
    name = choice.variant.name if choice.variant else None
    return Explanation(choice.call.op, name, choice.config, choice.declined, steps, _summary(choice.call), launches)


def _summary(call: Call) -> str:
    def text(value: Any) -> str:
        if isinstance(value, Tensor):
            strides = "" if value.is_contiguous() else f" strides {list(value.stride())}"
            return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{strides}"
        if isinstance(value, list) and value and isinstance(value[0], Tensor):
            return f"[{text(value[0])}, ...: {len(value)}]"
        return repr(value)

    return ", ".join(f"{name}={text(value)}" for name, value in vars(call).items() if value is not None)
