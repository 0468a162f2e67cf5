"""A checkpoint's files, in a folder or on the Hugging Face Hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from infernel.models.errors import ModelError, refusing

# What other tools leave beside the weights to say that those are not the whole model.
_SIDE_FILES = {
    "adapter_config.json": "an adapter, such as LoRA, is not supported; merge it into the weights first",
    "hf_quant_config.json": "a quantized checkpoint (ModelOpt) is not supported",
    "quantize_config.json": "a quantized checkpoint (GPTQ) is not supported",
    "quant_config.json": "a quantized checkpoint (AWQ) is not supported",
    "quantization_config.json": "a quantized checkpoint is not supported",
}


def check_folder(model: str) -> None:
    """Transformers would take a missing folder for a malformed model id."""
    if os.path.isfile(model):
        raise OSError("it is a file; name the folder that holds config.json")
    if not os.path.isdir(model) and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise OSError("there is no such folder")


def find_file(model: str, name: str) -> Path | None:
    """Downloads it, if `model` is not a folder."""
    if os.path.isdir(model):
        # A broken link is a damaged file, and not an absent one.
        return Path(model, name) if os.path.lexists(Path(model, name)) else None
    from transformers.utils import cached_file

    # Offline, a file that is not in the cache counts as absent, so that a cached model still runs.
    found = cached_file(
        model, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    return Path(found) if found else None


def require_file(model: str, name: str) -> Path:
    if os.path.isabs(name) or ".." in Path(name).parts:
        raise OSError(f"it names a file outside its folder, {name}")
    if not os.path.isdir(model):
        from transformers.utils import cached_file

        return Path(cached_file(model, name))  # Its errors tell an absent file from a failed download.
    if (path := find_file(model, name)) is None:
        raise OSError(f"it has no {name}")
    return path


def check_side_files(model: str) -> None:
    for name, refusal in _SIDE_FILES.items():
        if find_file(model, name):
            raise ModelError(f"{model} has {name}: {refusal}")


def read_text(path: Path) -> str:
    """UTF-8, or what a byte-order mark says. Windows writes one, and Transformers reads none."""
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not {error.encoding.upper()} at byte {error.start}; save it as UTF-8") from None


def read_json(path: Path) -> dict[str, Any]:
    with refusing(f"{path} is not valid JSON"):
        content = json.loads(read_text(path))
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return content
