"""Loads a checkpoint's tensors into Transformers' model, and accounts for every one of them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from infernel.models.config import ARCHITECTURES
from infernel.models.errors import ModelError, refusing
from infernel.models.files import find_file, read_json, require_file
from infernel.runtime.checks import FLOATS

# In Transformers' order of preference.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# Buffers that follow from the config, and the value head that training by PPO leaves.
_HARMLESS = re.compile(r"rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)$|(^|\.)position_ids$|^v_head\.")
_QUANTIZED = re.compile(r"qweight|qzeros|g_idx|scale|zero_point|packed|absmax|amax|quant|\.SCB$|\.W_q$")
_ADAPTER = re.compile(r"lora_|ia3_|adapter|base_layer")
# Mistral's copy of the model under its own tensor names, and a trainer's state.
_UNRELATED_FILES = ("consolidated", "optimizer")
_STORED_DTYPES = (*FLOATS, torch.float64)
BF16_ADVICE = "use bfloat16 (--dtype bfloat16), which has float32's range"


def load_weights(model: str, plain: dict[str, Any], config: Any, dtype: torch.dtype | None) -> Any:
    """Transformers' model on the CPU. `plain` is the content of config.json."""
    import transformers

    dtype = dtype or _declared_dtype(plain)
    tensors = _read_tensors(model, plain.get("transformers_weights"))
    _check_formats(model, tensors)
    _check_experts(model, tensors, getattr(config, "num_local_experts", 0))
    dtype = dtype or next(iter(tensors.values())).dtype
    loaded, report = getattr(transformers, ARCHITECTURES[config.model_type]).from_pretrained(
        None,
        config=config,
        state_dict=dict(tensors),
        dtype=torch.float32 if dtype == torch.float64 else dtype,
        # It never runs, but the config could name kernels to download.
        attn_implementation="eager",
        experts_implementation="eager",
        use_kernels=False,
        ignore_mismatched_sizes=True,  # They are refused below, by name.
        output_loading_info=True,
    )
    _check_all_used(model, tensors, loaded, report)
    _check_finite(model, tensors, loaded)
    return loaded


def _declared_dtype(plain: dict[str, Any]) -> torch.dtype | None:
    name = plain.get("dtype") or plain.get("torch_dtype")
    if isinstance(name, dict):  # By module.
        name = name.get("", "float32")
    if name in (None, "auto"):
        return None
    dtype = getattr(torch, str(name).removeprefix("torch."), None)
    if dtype not in _STORED_DTYPES:
        raise ModelError(f"the dtype {name} in config.json is not supported; ask for float16, bfloat16 or float32")
    return dtype


def _weight_files(model: str, named: str | None) -> list[Path]:
    name = named or next((name for name in _WEIGHT_FILES if find_file(model, name)), None)
    if name is None and any(Path(model).glob("*.gguf")):
        raise OSError("GGUF weights are not supported")
    path = require_file(model, name or _WEIGHT_FILES[0])
    if path.suffix != ".json":
        return [path]
    shards = read_json(path).get("weight_map")
    if not shards or not isinstance(shards, dict):
        raise OSError(f"{path.name} has no weight_map")
    return [require_file(model, shard) for shard in sorted(set(shards.values()))]


def _read_file(path: Path) -> dict[str, Tensor]:
    """Maps it into memory. A pickle may hold only plain data."""
    from transformers.modeling_utils import load_state_dict

    with refusing(f"cannot load the model's file {path}"):
        with path.open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise OSError("it is a Git LFS pointer; run git lfs pull")
        tensors = load_state_dict(str(path))
        if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
            raise OSError("it is not a table of named tensors")
    return {name: tensor for name, tensor in tensors.items() if not _HARMLESS.search(name)}


def _read_tensors(model: str, named: str | None) -> dict[str, Tensor]:
    paths = _weight_files(model, named)
    tensors: dict[str, Tensor] = {}
    for path in paths:
        for name, tensor in _read_file(path).items():
            # Transformers takes a name with or without this prefix, and would keep either tensor.
            twin = next((key for key in (name, f"model.{name}", name.removeprefix("model.")) if key in tensors), name)
            if twin in tensors and not torch.equal(tensors[twin], tensor):
                raise ModelError(f"the checkpoint {model} holds {name} twice, with different values")
            tensors[twin] = tensor
    folder = paths[0].parent
    for path in sorted({*folder.glob("[!.]*.safetensors"), *folder.glob("adapter_model.bin")} - {*paths}):
        # A file with no new name is another copy of the model.
        if not path.name.startswith(_UNRELATED_FILES) and (
            new := _read_file(path).keys() - {*tensors, "lm_head.weight"}
        ):
            raise ModelError(f"{path} is not among the model's weight files, and holds {_described(new)}")
    return tensors


def _described(names: Iterable[str]) -> str:
    """Tensors that have no place in the model, by their likeliest cause."""
    names = sorted(names)
    for pattern, kind in (_ADAPTER, "an adapter"), (_QUANTIZED, "a quantized checkpoint"):
        if name := next(filter(pattern.search, names), None):
            return f"tensors of {kind}, which is not supported, such as {name}"
    return f"tensors that the model of config.json would not use, such as {names[0]}"


def _check_formats(model: str, tensors: dict[str, Tensor]) -> None:
    if foreign := [name for name in tensors if _ADAPTER.search(name) or _QUANTIZED.search(name)]:
        raise ModelError(f"{model} has {_described(foreign)}")
    for name, tensor in tensors.items():
        if tensor.dtype not in _STORED_DTYPES:
            raise ModelError(f"{name} in {model} has dtype {tensor.dtype}: a quantized checkpoint is not supported")


def _check_experts(model: str, tensors: dict[str, Tensor], count: int) -> None:
    """Transformers stacks whichever experts it finds, and names none if that fails."""
    stacks = defaultdict(set)
    for name in tensors:
        if match := re.fullmatch(r"(.*\.experts)\.\d+\.(.*)", name):
            stacks[match.groups()].add(name)
    for (prefix, suffix), names in stacks.items():
        expected = [f"{prefix}.{expert}.{suffix}" for expert in range(count)]
        if unused := names - {*expected} if suffix.endswith(".weight") else names:
            raise ModelError(f"{model} has {_described(unused)}")
        for name in expected:
            if name not in names:
                raise ModelError(f"the checkpoint {model} lacks weights, such as {name}")
            if (shape := tensors[name].shape) != (first := tensors[expected[0]].shape):
                raise ModelError(f"{name} in {model} has shape {list(shape)}, and expert 0 has {list(first)}")


def _check_all_used(model: str, tensors: dict[str, Tensor], loaded: Any, report: dict[str, Any]) -> None:
    if report["mismatched_keys"]:
        name, stored, expected = min(report["mismatched_keys"])
        raise ModelError(f"{name} in {model} has shape {list(stored)}, and config.json implies {list(expected)}")
    unused = set(report["unexpected_keys"])
    zero_biases = {name for name in unused & tensors.keys() if name.endswith(".bias") and not tensors[name].any()}
    causes = [f"lacks weights, such as {min(report['missing_keys'])}"] if report["missing_keys"] else []
    if unused - zero_biases:
        causes.append(f"has {_described(unused - zero_biases)}")
    if causes:
        raise ModelError(f"the checkpoint {model} {', and '.join(causes)}")
    # Transformers renames and joins tensors as it loads, and reports none that another has overwritten.
    spare = sum(tensor.numel() for name, tensor in tensors.items() if name not in zero_biases)
    spare -= sum(parameter.numel() for parameter in loaded.parameters())
    if loaded.lm_head.weight is loaded.model.embed_tokens.weight:
        copies = sum(name.endswith(("lm_head.weight", "embed_tokens.weight")) for name in tensors)
        spare -= (copies - 1) * loaded.lm_head.weight.numel()
    if spare:
        raise ModelError(f"the checkpoint {model} holds a weight under two names: {spare} values would not be used")


def _is_finite(tensor: Tensor) -> bool:
    """In one pass, with no mask of the tensor's size."""
    return not tensor.numel() or all(end.isfinite() for end in tensor.detach().aminmax())


def _check_finite(model: str, tensors: dict[str, Tensor], loaded: Any) -> None:
    """Routing and quantizing can hide a NaN, so the logits alone would not tell."""
    faulty = [name for name, weight in loaded.named_parameters(remove_duplicate=False) if not _is_finite(weight)]
    if not faulty:
        return
    damaged = [name for name, tensor in tensors.items() if not _is_finite(tensor)]
    if not damaged:
        advice = f"; {BF16_ADVICE}" if loaded.dtype == torch.float16 else ""
        raise ModelError(f"{faulty[0]} in {model} overflows {loaded.dtype}, so the logits are not finite{advice}")
    # A row of an untied embedding matters only once its token comes.
    if faulty != ["model.embed_tokens.weight"]:
        raise ModelError(f"{damaged[-1]} in {model} holds NaN or infinity, so the logits are not finite")
