"""Prompts from files, however an editor saved them."""

import codecs
import re
import sys
from pathlib import Path

from infernel.cli.common import fail

# UTF-32's mark begins with UTF-16's, so it comes first.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}


def read_prompts(path: Path, each_line: bool) -> list[str]:
    """The file's text without the blank space around it, or each line that is not blank. `-` is standard input."""
    name = "standard input" if str(path) == "-" else str(path)
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    except OSError as error:
        fail(f"cannot read {name}: {error.strerror}")
    # Joined files have a byte-order mark at the start of a line, and DOS ends a file with Ctrl-Z.
    lines = [line.lstrip("\ufeff") for line in re.split(r"\r*\n|\r", _decode(data, name).removesuffix("\x1a"))]
    prompts = [text.strip() for text in (lines if each_line else ["\n".join(lines)]) if text.strip()]
    if not prompts:
        fail(f"{name} holds no prompt")
    return prompts


def _decode(data: bytes, name: str) -> str:
    encoding = next((encoding for mark, encoding in _ENCODINGS.items() if data.startswith(mark)), "UTF-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        fail(f"line {line} of {name} is not {encoding} (byte {data[error.start]:#04x}); save the file as UTF-8")
    if "\0" in text:
        fail(f"{name} is binary, or UTF-16 without a byte-order mark; save the file as UTF-8")
    return text
