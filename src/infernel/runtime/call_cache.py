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
from infernel.runtime.shortcut import Result, Shortcut, no_shortcut, shortcut_for

# These bound the memory that ever-changing shapes can take. Forgetting costs a new plan, not a new compilation.
MAX_CALLS = 4096
MAX_TEMPLATES = 512


@dataclass(slots=True, eq=False)
class Form:
    """What is known of the calls on one backend whose fingerprints differ only in their numbers."""

    first_numbers: tuple[int, ...]
    allocates: bool
    """Whether they leave their `Result` to the op."""
    free: frozenset[int] = frozenset()
    """The places of the numbers that have been seen to change."""
    shortcut: Shortcut = no_shortcut
    misses: int = 0
    """How many of its calls the shortcut has not recognised since `free` last grew."""


class CallCache:
    """Runners by fingerprint, and behind them templates by form. Threads may race: at worst a call is planned twice."""

    def __init__(self, schema: Schema, result: Result | None) -> None:
        self.schema, self.result = schema, result
        self.forms: dict[Any, Form] = {}
        self.calls: dict[tuple[Form, tuple[int, ...]], Runner] = {}
        self.templates: dict[Form, tuple[Adapter, ...]] = {}
        self.template_count = 0
        self.latest: Form | None = None
        self.shortcut: Shortcut = no_shortcut
        """The latest form's. A model repeats one call layer after layer, and then with another token count."""

    def clear(self) -> None:
        self.latest, self.shortcut = None, no_shortcut
        self.forms.clear()
        self.calls.clear()
        self.templates.clear()
        self.template_count = 0

    def look_up(
        self, outline: Hashable, allocates: bool, numbers: tuple[int, ...], arguments: tuple[Any, ...]
    ) -> Runner:
        """For a call that the shortcut did not recognise. `outline` is its fingerprint without the numbers."""
        if (form := self.forms.get(key := (forced_backend.get(), allocates, outline))) is None:
            if len(self.forms) >= MAX_CALLS:
                self.clear()
            form = self.forms[key] = Form(numbers, allocates)
        runner = self._runner_for(form, numbers, arguments)
        if form is self.latest:
            form.misses += 1
            # A shortcut takes many launches' time to make. And none may serve: its guards tell apart more than forms.
            if form.misses.bit_count() == 1:
                self._renew_shortcut(form, numbers, arguments, runner)
        self.latest, self.shortcut = form, form.shortcut
        return runner

    def _renew_shortcut(self, form: Form, numbers: tuple[int, ...], arguments: tuple[Any, ...], runner: Runner) -> None:
        free = form.free | {place for place, number in enumerate(numbers) if number != form.first_numbers[place]}
        if free != form.free:
            form.free, form.misses = free, 0
        runners = runner, partial(self._runner_for, form)
        form.shortcut = shortcut_for(arguments, self.schema.is_integer, free, *runners, self.result, form.allocates)

    def _runner_for(self, form: Form, numbers: tuple[int, ...], arguments: tuple[Any, ...]) -> Runner:
        if runner := self.calls.get(key := (form, numbers)):
            return runner
        runner, mode = self._adapt(form, numbers) or self._prepare(form, arguments), current_mode()
        if mode.log and not is_dry_run():
            log(str(explain_call(self.schema.bind(arguments))))
        if mode.check and not is_dry_run():
            runner = partial(self._check_and_run, runner)
        if len(self.calls) >= MAX_CALLS:
            self.calls.clear()
        self.calls[key] = runner
        return runner

    def _adapt(self, form: Form, numbers: Sequence[int]) -> Runner | None:
        """The template that serves moves to the front, since the next token count is likely of its size class."""
        adapters = self.templates.get(form, ())
        for place, adapt in enumerate(adapters):
            if runner := adapt(numbers):
                if place:
                    self.templates[form] = (adapt, *adapters[:place], *adapters[place + 1 :])
                return runner
        return None

    def _prepare(self, form: Form, arguments: tuple[Any, ...]) -> Runner:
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

    def _check_and_run(self, runner: Runner, arguments: tuple[Any, ...], *pointers: int) -> None:
        check_values(self.schema.bind(arguments))
        runner(arguments, *pointers)


def check_values(call: Call) -> None:
    """Checked mode's part of a call. No value can be read while a graph is captured."""
    device = call.device()
    if not (device.type == "meta" or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())):
        check_bounds(call.op, call.bounds())
