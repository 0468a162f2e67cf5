"""Text in, text out."""

import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from infernel.models.decode_loop import DecodeLoop, RepetitionPenalty, Sampling, prefill
from infernel.models.decoder import Decoder
from infernel.models.errors import ModelError, refusing
from infernel.models.rehearsal import rehearse
from infernel.models.tokenizer import TextStream, decode
from infernel.models.weights import BF16_ADVICE
from infernel.runtime.backend import describe_backend
from infernel.runtime.checks import require
from infernel.runtime.warm_up import warm_up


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
    repetition_penalty: float = 1.0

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
            prompts: One string or several.
            max_new_tokens: For each prompt. Fewer come if the model stops, or its context is full.
            chat: Put each prompt into the model's chat template, if it has one.
            temperature: 0 is greedy. By default it is 1 with a filter, and 0 without.
            top_k: Draw among this many of the likeliest tokens.
            top_p: Draw among the likeliest tokens that together reach this probability.
            min_p: Draw among the tokens at least this many times as likely as the likeliest.
            seed: The same seed and prompts give the same text. A new one for each call by default.
            on_text: Called as text appears, with the prompt's index, the new text and whether that is its last.

        Raises:
            ModelError: A prompt is empty or too long, or the logits are not finite.
        """
        require(max_new_tokens > 0, "max_new_tokens", "be positive", max_new_tokens)
        sampling = _choose_sampling(temperature, top_k, top_p, min_p, seed)
        prompts = _listed(prompts)
        check_prompts(prompts)
        prompt_ids = [self.encode(prompt, chat) for prompt in prompts]
        limits = [min(max_new_tokens, self.decoder.max_positions - len(ids)) for ids in prompt_ids]
        texts = [""] * len(prompt_ids)
        token_ids: list[list[int]] = [[] for _ in prompt_ids]
        streams = [TextStream(self.tokenizer) for _ in prompt_ids] if on_text else []
        running = list(range(len(prompt_ids)))
        marks = [(time.perf_counter(), 0)]
        for tokens in self._steps(prompt_ids, max(limits), sampling):
            for index in running.copy():
                token, ids = tokens[index], token_ids[index]
                if token < 0:
                    raise self._not_finite(index, len(ids))
                ids.append(token)
                is_last = token in self.stop_tokens or len(ids) >= limits[index]
                if is_last:
                    running.remove(index)
                    texts[index] = decode(self.tokenizer, ids[:-1] if token in self.stop_tokens else ids)
                if on_text:
                    stream = streams[index]
                    on_text(index, texts[index][stream.length :] if is_last else stream.add(token), is_last)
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
        return warm_up(partial(rehearse, self.decoder, max_batch, self.repetition_penalty != 1))

    def encode(self, prompt: str, chat: bool = True) -> list[int]:
        _check_text("prompt", prompt)
        if chat and self.tokenizer.chat_template:
            message = [{"role": "user", "content": prompt}]
            with refusing("the model's chat template fails"):
                text = self.tokenizer.apply_chat_template(message, add_generation_prompt=True, tokenize=False)
            tokenize = partial(self.tokenizer.encode, text, add_special_tokens=False)
        else:
            tokenize = partial(self.tokenizer.encode, prompt)
        with refusing("the model's tokenizer fails on a prompt"):
            ids = tokenize()
        if not ids:
            raise ModelError("the model's tokenizer finds no token in a prompt")
        if max(ids) >= len(self.decoder.embedding):
            raise ModelError(f"a prompt has token {max(ids)}, and the model knows only {len(self.decoder.embedding)}")
        if len(ids) >= self.decoder.max_positions:
            raise ModelError(
                f"a prompt has {len(ids)} tokens, and the model's context holds {self.decoder.max_positions}"
            )
        return ids

    def _not_finite(self, index: int, done: int) -> ModelError:
        message = f"the logits are not finite for token {done + 1} of answer {index + 1}"
        if not self.decoder.embedding.isfinite().all():  # The other weights were checked as they loaded.
            return ModelError(f"{message}: the model's embedding holds NaN or infinity")
        if self.decoder.embedding.dtype == torch.float16:
            return ModelError(f"{message}: activations can outgrow float16; {BF16_ADVICE}")
        return ModelError(f"{message}: the model's weights or config are damaged")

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
        logits = prefill(self.decoder, cache, prompt_ids)
        strength = self.repetition_penalty
        penalty = None if strength == 1 else RepetitionPenalty(strength, prompt_ids, logits)
        loop = DecodeLoop(self.decoder, cache, lengths, logits, sampling, penalty=penalty)
        yield loop.read_tokens()
        for _ in range(count - 1):
            loop.step()
            yield loop.read_tokens()


def _listed(prompts: str | Sequence[str]) -> list[str]:
    is_several = isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes | Mapping)
    listed: list[Any] = list(prompts) if is_several else [prompts]
    for prompt in listed:
        _check_text("prompts", prompt)
    return listed


def _check_text(name: str, prompt: object) -> None:
    if not isinstance(prompt, str):
        raise TypeError(
            f"{name} must be text, got {type(prompt).__name__}; for chat messages or token ids, "
            "pass the text of tokenizer.apply_chat_template or tokenizer.decode, with chat=False"
        )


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
    # No vocabulary is as large as this limit, which the sampler can hold.
    return Sampling(temperature, min(top_k or -1, 2**31 - 1), 1.0 if top_p is None else top_p, min_p or 0.0, seed)
