"""Runs tasks in another process, since a segfault or a sticky CUDA error leaves nothing of the one that it hits."""

import signal
from collections.abc import Callable
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any, TypeVar

Result = TypeVar("Result")
Announce = Callable[[str | None], None]
"""A task says which of its stages it is entering, or None, so that a crash can be laid to one."""


class Crash(Exception):
    def __init__(self, stage: str | None, reason: str) -> None:
        super().__init__(reason)
        self.stage = stage


class Worker:
    """The process starts with the first task, and again after one that raises, dies or is silent for `patience` s."""

    def __init__(self, patience: float = 900, start_method: str = "spawn") -> None:
        self._patience = patience
        self._context: Any = get_context(start_method)
        self._process: Any = None

    def run(self, task: Callable[[Announce], Result]) -> Result:
        if self._process is None or not self._process.is_alive():
            self.close()
            self._pipe, far_end = self._context.Pipe()
            self._process = self._context.Process(target=_serve, args=(far_end,), daemon=True)
            self._process.start()
            far_end.close()
        self._pipe.send(task)
        stage = None
        while (message := self._receive())[0] == "stage":
            stage = message[1]
        kind, value = message
        if kind == "result":
            return value
        self.close()
        raise Crash(stage, value)

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None

    def _receive(self) -> tuple[str, Any]:
        if not self._pipe.poll(self._patience):
            return "crash", f"no answer in {self._patience:g} s"
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionResetError):
            self._process.join()
            return "crash", f"the process ended with status {self._process.exitcode}"


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    try:
        while True:
            pipe.send(("result", pipe.recv()(lambda stage: pipe.send(("stage", stage)))))
    except Exception as error:
        pipe.send(("crash", describe_error(error)))
