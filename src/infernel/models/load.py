"""From a checkpoint's name to a `LanguageModel`."""

import os
from importlib import import_module

import torch

from infernel.comm.communicator import Communicator
from infernel.models.checkpoint import decoder_from
from infernel.models.config import build_config, read_generation_config
from infernel.models.errors import ModelError, refusing
from infernel.models.files import check_folder, check_side_files, read_json, require_file
from infernel.models.language_model import LanguageModel
from infernel.models.parallel import check_sharding, shard_model, sum_outputs
from infernel.models.quantize import QUANTIZERS
from infernel.models.tokenizer import load_tokenizer
from infernel.models.weights import load_weights
from infernel.runtime.checks import FLOATS, check_choice, require

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_model(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    quantize: str | None = None,
    communicator: Communicator | None = None,
) -> LanguageModel:
    """Loads a checkpoint. It never runs code that comes with one.

    Args:
        model: A Hugging Face model id, or a folder.
        device: The GPU if there is one, by default.
        dtype: fp16, bf16 or fp32. The checkpoint's by default, or fp32 for one in fp64.
        quantize: `"fp8"`, `"int8"` or `"int4"`: rounds the layers' weights to that as they load.
        communicator: Splits the model over its ranks, on its device. Every rank then makes the same calls.

    Raises:
        ModelError: Transformers is not installed, or the model is missing, damaged or not supported. That
            includes any tensor, side file or config key that would change the result and go unused.
    """
    require(dtype is None or dtype in FLOATS, "dtype", "be torch.float16, torch.bfloat16 or torch.float32", dtype)
    if quantize is not None:
        check_choice("quantize", quantize, QUANTIZERS)
    try:
        import_module("transformers")
    except ImportError:
        raise ModelError('running a model needs the models extra: pip install "transformers>=5.17"') from None
    name = os.fspath(model)
    # What is quick to read comes first, so that a refusal does not wait for the weights.
    with refusing(f"cannot load the model {name}"), torch.device("cpu"), torch._C._DisableAutocast():
        check_folder(name)
        check_side_files(name)
        plain = read_json(require_file(name, "config.json"))
        config = build_config(name, plain)
        if communicator:
            check_sharding(config, communicator.world_size)
        stops, penalty = read_generation_config(name, plain)
        tokenizer = load_tokenizer(name, config)
        loaded = load_weights(name, plain, config, dtype)
    # A chat model's end of turn is often only its tokenizer's.
    stop_tokens = frozenset([*stops, tokenizer.eos_token_id]) - {None}
    target = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if communicator:
        target = communicator.device
        shard_model(loaded, communicator.rank, communicator.world_size)
    decoder = decoder_from(loaded, target, quantize=quantize)
    if communicator:
        sum_outputs(decoder, communicator)
    return LanguageModel(decoder, tokenizer, stop_tokens, penalty)
