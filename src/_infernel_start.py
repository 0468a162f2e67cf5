"""Starts the `infernel` command. It lies outside the package, whose import takes seconds that Ctrl-C may fall in."""

import os
import signal


def _stop(*_: object) -> None:
    # An exception inside PyTorch's import can abort the process, and there is nothing to clean up yet.
    os.write(2, b"infernel: interrupted\n")
    os._exit(130)


def main() -> None:
    usual = signal.getsignal(signal.SIGINT)
    if usual is signal.default_int_handler:
        signal.signal(signal.SIGINT, _stop)
    from infernel import cli

    signal.signal(signal.SIGINT, usual)
    cli.main()
