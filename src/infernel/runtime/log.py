"""The `infernel` logger, which `INFERNEL_LOG=1` turns on."""

import logging

from infernel.runtime.mode import current_mode

_logger = logging.getLogger("infernel")


def log(message: str) -> None:
    """At the level INFO: to the program's own handlers, or to stderr if it has none."""
    if not current_mode().log:
        return
    if _logger.level == logging.NOTSET:
        _logger.setLevel(logging.INFO)
    if not _logger.hasHandlers():
        _logger.addHandler(logging.StreamHandler())
    _logger.info("%s", message)
