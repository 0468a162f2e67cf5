"""Python in a process of its own. Triton decides on import whether it interprets, so compiling needs one."""

import os
import subprocess
import sys


def without_interpreter():
    """This process's environment, less what `conftest.py` added."""
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}


def run_python(*arguments, timeout=None):
    command = [sys.executable, *arguments]
    run = subprocess.run(command, env=without_interpreter(), capture_output=True, text=True, timeout=timeout)
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr[-4000:]
    return run.stdout
