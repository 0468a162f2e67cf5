"""What an op remembers of its calls, so that few are checked and planned."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from infernel.runtime.backend import Adapter, backend_for, forced_backend, is_dry_run
from infernel.runtime.bounds import check_bounds
from infernel.runtime.call import Call, Runner
from infernel.runtime.explain import explain_call
from infernel.runtime.log import log
from infernel.runtime.mode import current_mode
from infernel.runtime.schema import Schema

# These bound the memory that ever-changing shapes can take. Forgetting costs a new plan, not a new compilation.
MAX_CALLS = 4096
MAX_TEMPLATES = 512


@dataclass(slots=True)
class Known:
    form: Any
    numbers: tuple[int, ...]
    runner: Runner
    shortcut: tuple[Any, ...] | None = None
    """See `op.define_op`."""


class CallCache:
    """Runners by fingerprint, and behind them templates by form. Threads may race: at worst a call is planned twice."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.calls: dict[Hashable, Known] = {}
        self.templates: dict[Hashable, tuple[Adapter, ...]] = {}
        self.template_count = 0
        self.resizers: dict[Hashable, tuple[set[int], tuple[Any, ...]]] = {}
        """By form, the numbers that have been seen to change, and a shortcut that leaves them free."""

    def clear(self) -> None:
        self.calls.clear()
        self.templates.clear()
        self.resizers.clear()
        self.template_count = 0

    def add(self, form: Hashable, numbers: tuple[int, ...], arguments: tuple[Any, ...]) -> Known:
        runner, mode = self._adapt(form, numbers) or self._prepare(form, arguments), current_mode()
        is_dry = is_dry_run()
        if mode.log and not is_dry:
            log(str(explain_call(self.schema.bind(arguments))))
        if mode.check and not is_dry:
            runner = partial(self._check_and_run, runner)
        if len(self.calls) >= MAX_CALLS:
            self.calls.clear()
            self.resizers.clear()
        known = self.calls[form, numbers] = Known(form, numbers, runner)
        return known

    def _adapt(self, form: Hashable, numbers: Sequence[int]) -> Runner | None:
        """The template that serves moves to the front, since the next token count is likely of its size class."""
        adapters = self.templates.get(form, ())
        for place, adapt in enumerate(adapters):
            if runner := adapt(numbers):
                if place:
                    self.templates[form] = (adapt, *adapters[:place], *adapters[place + 1 :])
                return runner
        return None

    def _prepare(self, form: Hashable, arguments: tuple[Any, ...]) -> Runner:
        call = self.schema.bind(arguments)
        call.check()
        call.check_memory()
        runner, adapt = (forced_backend.get() or backend_for(call.device())).prepare(call)
        if adapt:
            if self.template_count >= MAX_TEMPLATES:
                self.clear()
            self.templates[form] = (adapt, *self.templates.get(form, ()))
            self.template_count += 1
        return runner

    def _check_and_run(self, runner: Runner, arguments: tuple[Any, ...], pointers: list[Any]) -> None:
        check_values(self.schema.bind(arguments))
        runner(arguments, pointers)


def check_values(call: Call) -> None:
    """Checked mode's part of a call. No value can be read while a graph is captured."""
    device = call.device()
    if not (device.type == "meta" or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())):
        check_bounds(call.op, call.bounds())
