"""Text in, text out."""

import os
import re
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from infernel.comm.communicator import Communicator
from infernel.models.checkpoint import ModelError, check_architecture, check_config, decoder_from
from infernel.models.decode_loop import DecodeLoop, Sampling, prefill
from infernel.models.decoder import Decoder
from infernel.models.parallel import shard_model, sum_outputs
from infernel.models.rehearsal import rehearse
from infernel.runtime.backend import describe_backend
from infernel.runtime.checks import FLOATS, require
from infernel.runtime.warm_up import warm_up

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Generation:
    """What `generate` returns.

    Attributes:
        texts: The new text of each prompt.
        token_ids: The new tokens of each prompt, with the one that ended it.
        tokens_per_second: Over all prompts, from the third token on: the first two hold the prefill, compiling and
            graph capture.
        backend: What ran the ops, and on which device.
    """

    texts: list[str]
    token_ids: list[list[int]]
    tokens_per_second: float
    backend: str


@dataclass(frozen=True)
class LanguageModel:
    decoder: Decoder
    tokenizer: Any
    stop_tokens: frozenset[int]

    def generate(
        self,
        prompts: str | Sequence[str],
        *,
        max_new_tokens: int = 128,
        chat: bool = True,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        on_text: Callable[[int, str, bool], None] | None = None,
    ) -> Generation:
        """Continues all prompts together: greedily, unless a temperature or a filter is given.

        Args:
            prompts: One or several.
            max_new_tokens: For each prompt. Fewer come if the model stops, or its context is full.
            chat: Put each prompt into the model's chat template, if it has one.
            temperature: 0 is greedy. By default it is 1 with a filter, and 0 without.
            top_k: Draw among this many of the likeliest tokens.
            top_p: Draw among the likeliest tokens that together reach this probability.
            min_p: Draw among the tokens at least this many times as likely as the likeliest.
            seed: The same seed and prompts give the same text. A new one for each call by default.
            on_text: Called as text appears, with the prompt's index, the new text and whether that is its last.
        """
        require(max_new_tokens > 0, "max_new_tokens", "be positive", max_new_tokens)
        sampling = _choose_sampling(temperature, top_k, top_p, min_p, seed)
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        check_prompts(prompts)
        prompt_ids = [self.encode(prompt, chat) for prompt in prompts]
        limits = [min(max_new_tokens, self.decoder.max_positions - len(ids)) for ids in prompt_ids]
        texts = [""] * len(prompt_ids)
        token_ids: list[list[int]] = [[] for _ in prompt_ids]
        running = list(range(len(prompt_ids)))
        marks = [(time.perf_counter(), 0)]
        for tokens in self._steps(prompt_ids, max(limits), sampling):
            for index in running.copy():
                token_ids[index].append(tokens[index])
                is_last = tokens[index] in self.stop_tokens or len(token_ids[index]) == limits[index]
                if is_last:
                    running.remove(index)
                if on_text or is_last:
                    shown, texts[index] = texts[index], self._decode(token_ids[index], is_last)
                    if on_text:
                        on_text(index, texts[index][len(shown) :], is_last)
            marks.append((time.perf_counter(), sum(map(len, token_ids))))
            if not running:
                break
        (start, before), (end, total) = marks[2 if len(marks) > 3 else 0], marks[-1]
        return Generation(texts, token_ids, (total - before) / (end - start), describe_backend(self.decoder.device))

    def warm_up(self, max_batch: int = 256) -> int:
        """Compiles every kernel that `generate` can need in the current modes, and returns how many that took.

        Args:
            max_batch: The most prompts of one call. They may have any lengths and sampling options.
        """
        require(max_batch > 0, "max_batch", "be positive", max_batch)
        return warm_up(partial(rehearse, self.decoder, max_batch))

    def encode(self, prompt: str, chat: bool = True) -> list[int]:
        if chat and self.tokenizer.chat_template:
            message = [{"role": "user", "content": prompt}]
            try:
                text = self.tokenizer.apply_chat_template(message, add_generation_prompt=True, tokenize=False)
            except Exception as error:  # A template can raise anything.
                raise ModelError(f"the model's chat template fails: {_first_line(error)}") from error
            ids = self.tokenizer.encode(text, add_special_tokens=False)
        else:
            ids = self.tokenizer.encode(prompt)
        if not ids:
            raise ModelError("the model's tokenizer finds no token in a prompt; are its files missing?")
        if max(ids) >= len(self.decoder.embedding):
            raise ModelError(f"a prompt has token {max(ids)}, and the model knows only {len(self.decoder.embedding)}")
        if len(ids) >= self.decoder.max_positions:
            raise ModelError(
                f"a prompt has {len(ids)} tokens, and the model's context holds {self.decoder.max_positions}"
            )
        return ids

    def _decode(self, ids: list[int], is_last: bool) -> str:
        kept = ids[:-1] if ids[-1] in self.stop_tokens else ids
        text = self.tokenizer.decode(kept, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        # A character may span tokens; until its last byte comes, it decodes to the replacement character.
        return text if is_last else text.rstrip("\ufffd")

    @torch.inference_mode()
    def _steps(self, prompt_ids: list[list[int]], count: int, sampling: Sampling) -> Iterator[list[int]]:
        lengths = [len(ids) for ids in prompt_ids]
        try:
            cache = self.decoder.allocate_cache([length + count for length in lengths])
        except RuntimeError as error:
            # A CPU's allocator has no exception class of its own.
            if not isinstance(error, torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
                raise
            raise ModelError(
                f"a cache of {sum(lengths) + count * len(lengths)} tokens does not fit the memory of "
                f"{self.decoder.device}; use fewer or shorter prompts, or fewer new tokens"
            ) from error
        loop = DecodeLoop(self.decoder, cache, lengths, prefill(self.decoder, cache, prompt_ids), sampling)
        yield loop.tokens.tolist()
        for _ in range(count - 1):
            loop.step()
            yield loop.tokens.tolist()


def check_prompts(prompts: Sequence[str]) -> None:
    """What can be told without a model."""
    require(prompts, "prompts", "hold at least one prompt", "none")
    for number, prompt in enumerate(prompts, 1):
        if not prompt.strip():
            raise ModelError(f"prompt {number} is empty")
        # Python passes on the bytes of an argument that it could not decode as lone surrogates.
        if re.search("[\ud800-\udfff]", prompt):
            raise ModelError(f"prompt {number} is not valid Unicode; set the terminal's encoding to UTF-8")


def _choose_sampling(
    temperature: float | None, top_k: int | None, top_p: float | None, min_p: float | None, seed: int | None
) -> Sampling:
    require(temperature is None or temperature >= 0, "temperature", "be 0 or more", temperature)
    require(top_k is None or top_k > 0, "top_k", "be positive", top_k)
    for name, share in ("top_p", top_p), ("min_p", min_p):
        require(share is None or 0 <= share <= 1, name, "be from 0 to 1", share)
    if temperature is None:
        temperature = 0.0 if top_k is None and top_p is None and min_p is None else 1.0
    if seed is None:
        seed = secrets.randbits(63) if temperature else 0
    return Sampling(temperature, top_k or -1, 1.0 if top_p is None else top_p, min_p or 0.0, seed)


def _first_line(error: Exception) -> str:
    """With the list that it opens, if it does."""
    first, _, rest = str(error).strip().partition("\n")
    return " ".join([*first.split(), *rest.split()]) if first.rstrip().endswith(":") else first or repr(error)


def _check_folder(model: str) -> None:
    """Transformers would take a missing folder for a malformed model id."""
    if os.path.isfile(model):
        raise OSError("it is a file; name the folder that holds config.json")
    if not os.path.isdir(model) and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise OSError("there is no such folder")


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
        dtype: fp16, bf16 or fp32. The checkpoint's by default.
        quantize: `"fp8"`, `"int8"` or `"int4"`: rounds the layers' weights to that as they load.
        communicator: Splits the model over its ranks, on its device. Every rank then makes the same calls.

    Raises:
        ModelError: Transformers is not installed, or the model is missing, incomplete or not supported.
    """
    require(dtype is None or dtype in FLOATS, "dtype", "be torch.float16, torch.bfloat16 or torch.float32", dtype)
    try:
        import transformers
    except ImportError:
        raise ModelError('running a model needs the models extra: pip install "transformers>=5.17"') from None
    part = "model"
    try:
        _check_folder(os.fspath(model))
        # Read as plain data first, so that an architecture which Transformers lacks is still refused by name.
        plain, _ = transformers.PreTrainedConfig.get_config_dict(model)
        if not plain:
            raise OSError("it has no config.json")
        check_architecture(plain.get("model_type"), plain.get("architectures"))
        check_config(transformers.AutoConfig.from_pretrained(model, trust_remote_code=False))
        loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
            model,
            dtype=dtype or "auto",
            trust_remote_code=False,
            attn_implementation="eager",  # It never runs, but the config could name a kernel to download.
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            output_loading_info=True,
        )
        part = "tokenizer of"
        tokenizer = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    except ModelError:
        raise
    except Exception as error:  # Each library that reads a damaged file has exceptions of its own.
        raise ModelError(f"cannot load the {part} {model}: {_first_line(error)}") from error
    if report["mismatched_keys"]:
        name, stored, expected = min(report["mismatched_keys"])
        raise ModelError(f"{name} in {model} has shape {list(stored)}, and config.json implies {list(expected)}")
    if report["missing_keys"]:
        raise ModelError(f"the checkpoint {model} lacks weights, such as {min(report['missing_keys'])}")
    stop = loaded.generation_config.eos_token_id
    stop_tokens = frozenset([stop] if isinstance(stop, int) else stop or [])
    target = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if communicator:
        target = communicator.device
        shard_model(loaded, communicator.rank, communicator.world_size)
    decoder = decoder_from(loaded, target, quantize=quantize)
    if communicator:
        sum_outputs(decoder, communicator)
    return LanguageModel(decoder, tokenizer, stop_tokens)
