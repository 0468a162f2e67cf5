"""`python -m infernel.compat sgl_kernel COMMAND...` runs a command with infernel in place of that library."""

import argparse
import os

from infernel.compat._install import STAND_IN


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m infernel.compat",
        description="Runs a command, and every Python process that it starts, with infernel in place of a library.",
    )
    parser.add_argument("library", choices=["sgl_kernel"])
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as: python -m sglang.launch_server ...")
    command = parser.parse_args().command
    if not command:
        parser.error("a command is required")
    for_sglang = os.path.join(os.path.dirname(STAND_IN), "_for_sglang")
    path = os.pathsep.join(filter(None, (STAND_IN, for_sglang, os.environ.get("PYTHONPATH"))))
    try:
        os.execvpe(command[0], command, os.environ | {"PYTHONPATH": path})
    except OSError as error:
        parser.exit(127, f"{parser.prog}: cannot run {command[0]}: {error.strerror}\n")


if __name__ == "__main__":
    main()
