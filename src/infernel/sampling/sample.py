"""Drawing tokens from logits or from probabilities."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.compiler import is_compiling

from infernel.runtime.bounds import Bound, Bounds
from infernel.runtime.call import Call
from infernel.runtime.checks import INDICES, check_tensor, require, require_tensor
from infernel.runtime.op import define_op
from infernel.sampling.bitmask import check_vocab_size, forbidden_tokens
from infernel.sampling.draw import draw, philox_uniforms
from infernel.sampling.filters import (
    TEMPERATURE_RANGE,
    as_column,
    check_rows,
    check_setting,
    kept_by_rank,
    possible_logits,
    traced_settings,
)
from infernel.sampling.requests import by_request, count_requests, gather_by_request, request_bounds


def sample(
    logits: Tensor,
    *,
    temperature: Tensor | float = 1.0,
    top_k: Tensor | int = -1,
    top_p: Tensor | float = 1.0,
    min_p: Tensor | float = 0.0,
    bitmask: Tensor | None = None,
    vocab_size: int | None = None,
    seed: Tensor | int | torch.Generator | None = None,
    offset: Tensor | None = None,
    requests: Tensor | None = None,
    logprobs: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Draws a token from each row of `softmax(logits / temperature)`, after the mask, top-k, top-p and min-p in turn.

    A filter keeps or drops equal logits together, and always keeps the largest. NaN counts as `-inf`, and a row with
    nothing else gives token 0. Each setting is a number, or a tensor of shape `[rows]` or of one element.

    Args:
        logits: `[rows, vocabulary]`, fp16, bf16 or fp32.
        temperature: 0 makes a row greedy: it gives the first of its largest logits.
        top_k: Keeps a token if fewer than this many are likelier. Off if negative.
        top_p: Keeps a token if the likelier ones hold less than this share of what top-k kept. Off from 1 up.
        min_p: Keeps a token if it is at least this many times as likely as the likeliest.
        bitmask: int32 `[rows, words]`, as in `apply_token_bitmask`. `logits` stay as they are.
        vocab_size: The true vocabulary, if `logits` are padded. Columns from there on are not read, and never drawn.
        seed: With an integer or a scalar tensor, a row's random number depends on the seed, `offset` and
            the row's index. With a `[rows]` tensor it depends on the row's seed and offset alone. With a generator,
            or None for the default one, it comes from PyTorch, and is new on each call and each graph replay. A
            generator must be registered with a CUDA graph, and breaks the graph of `torch.compile`.
        offset: Integers, `[rows]` or one element; 0 if absent. It is only read: pass what changes from one step to
            the next, such as the sequences' lengths.
        requests: int32 or int64 `[rows]`, each row's request. The settings and `seed` then have an entry for each
            request, unless they are numbers or scalar tensors. Such an entry reads as 0 in a row whose request is
            negative or past the tensors.
        logprobs: fp32 `[rows]`. Receives each token's log-probability after the mask and the temperature (1 in a
            greedy row), and before the filters.
        out: int32 or int64 `[rows]`. Allocated as int64 if absent.
    """
    require_tensor("logits", logits)
    if out is None:
        out = logits.new_empty(logits.shape[:1], dtype=torch.int64)
    if vocab_size is not None:
        check_vocab_size(vocab_size)
        if logits.ndim == 2 and vocab_size < logits.shape[1]:
            logits = logits[:, :vocab_size]
    if is_compiling():
        top_k, top_p, min_p, temperature = traced_settings(
            logits, top_k=top_k, top_p=top_p, min_p=min_p, temperature=temperature
        )
    randomness = _randomness(seed, logits)
    _sample(logits, out, top_k, top_p, min_p, *randomness, offset, temperature, bitmask, logprobs, requests)
    return out


def sample_probs(
    probs: Tensor,
    *,
    top_k: Tensor | int = -1,
    top_p: Tensor | float = 1.0,
    min_p: Tensor | float = 0.0,
    joint: bool = False,
    rows: Tensor | None = None,
    seed: Tensor | int | torch.Generator | None = None,
    offset: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Draws among the tokens that the filters keep, in proportion to their probabilities.

    The filters, `seed`, `offset` and `out` are those of `sample`, with one value for each draw. Without top-k,
    `top_p` is an absolute mass, which matters if a row does not sum to 1. NaN counts as 0, and a row with nothing
    else gives token 0.

    Args:
        probs: `[rows, vocabulary]`, fp16, bf16 or fp32.
        joint: Top-p judges the original row, not what top-k kept.
        rows: int32 or int64 `[draws]`, the row of each draw; one draw a row if absent. A row that does not exist
            gives token 0.
    """
    require_tensor("probs", probs)
    draws = probs if rows is None else rows
    require_tensor("rows", draws)
    if out is None:
        out = probs.new_empty(draws.shape[:1], dtype=torch.int64)
    if is_compiling():
        top_k, top_p, min_p = traced_settings(probs, top_k=top_k, top_p=top_p, min_p=min_p)
    _sample_probs(probs, out, top_k, top_p, min_p, *_randomness(seed, draws), offset, joint, rows)
    return out


def _randomness(seed: Tensor | int | torch.Generator | None, draws: Tensor) -> tuple[Tensor | None, Tensor | None, int]:
    """The fields `uniforms`, `seeds` and `seed`."""
    if seed is None:
        return torch.rand(draws.shape[:1], dtype=torch.float32, device=draws.device), None, 0
    if isinstance(seed, torch.Generator):
        return _uniforms_from(seed, draws), None, 0
    return (None, seed, 0) if isinstance(seed, Tensor) else (None, None, seed)


def _uniforms_from(generator: torch.Generator, draws: Tensor) -> Tensor:
    device = draws.device
    if is_compiling():
        torch._dynamo.graph_break(msg="seed must be None, an integer or a tensor to be traced, got a generator")
    try:
        return torch.rand(draws.shape[:1], dtype=torch.float32, device=device, generator=generator)
    except RuntimeError as error:
        require(generator.device.type == device.type, "seed", f"be for {device.type}", f"one for {generator.device}")
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            advice = "be registered before a capture, with `graph.register_generator_state(generator)`"
            raise RuntimeError(f"seed must {advice}") from error
        raise


@dataclass
class Draws(Call):
    """What the two samplers share."""

    values: Tensor
    out: Tensor
    top_k: Tensor | float
    top_p: Tensor | float
    min_p: Tensor | float
    uniforms: Tensor | None
    seeds: Tensor | None
    seed: int
    offset: Tensor | None

    unbounded = ("top_k", "seeds", "offset", "bitmask")

    def check_draws(self, count: int, request_count: int) -> None:
        check_tensor("out", self.out, INDICES, (count,))
        check_setting("top_k", self.top_k, request_count, whole=True)
        check_setting("top_p", self.top_p, request_count)
        check_setting("min_p", self.min_p, request_count)
        check_tensor("uniforms", self.uniforms, torch.float32, (count,))
        check_setting("seed", self.seeds, request_count, whole=True)
        require(-(2**63) <= self.seed < 2**63, "seed", "fit in int64", self.seed)
        check_setting("offset", self.offset, count, whole=True)
        require(
            self.offset is None or self.uniforms is None, "offset", "come with an integer seed", "None or a generator"
        )

    def is_empty(self) -> bool:
        return not self.out.shape[0]

    @property
    def seeds_each_draw(self) -> bool:
        return self.seeds is not None and self.seeds.shape == self.out.shape

    def random_numbers(self) -> Tensor:
        if self.uniforms is not None:
            return self.uniforms
        index = torch.arange(self.out.shape[0], device=self.out.device)
        seed = index.new_tensor(self.seed) if self.seeds is None else self.seeds.long()
        offset = index.new_tensor(0) if self.offset is None else self.offset.long()
        return philox_uniforms(seed, offset, index * (not self.seeds_each_draw))


@dataclass
class Sample(Draws):
    temperature: Tensor | float
    bitmask: Tensor | None
    logprobs: Tensor | None
    requests: Tensor | None = None

    variants = ("infernel.sampling.sample_kernel:PORTABLE_LOGITS",)
    writes = ("out", "logprobs")

    def request_tensors(self) -> dict[str, Tensor]:
        filters = {"top_k": self.top_k, "top_p": self.top_p, "min_p": self.min_p}
        return by_request(temperature=self.temperature, **filters, seeds=self.seeds)

    def check(self) -> None:
        check_rows("logits", self.values)
        count, tensors = self.values.shape[0], self.request_tensors()
        check_tensor("requests", self.requests, INDICES, (count,))
        request_count = count_requests(tensors, self.requests, count)
        if self.requests is not None:
            for name, tensor in tensors.items():
                check_tensor("seed" if name == "seeds" else name, tensor, None, (request_count,))
        self.check_draws(count, request_count)
        check_setting("temperature", self.temperature, request_count)
        if not isinstance(self.temperature, Tensor):
            require(self.temperature >= 0, "temperature", "be 0 or more", self.temperature)
        check_tensor("bitmask", self.bitmask, torch.int32, (count, "words"))
        check_tensor("logprobs", self.logprobs, torch.float32, (count,))

    def bounds(self) -> Bounds:
        return request_bounds(self.request_tensors(), self.requests)

    def reference(self, precision: torch.dtype) -> None:
        if self.requests is not None:
            gathered = gather_by_request(self.request_tensors(), self.requests)
            return replace(self, **gathered, requests=None).reference(precision)  # type: ignore[arg-type]
        logits = possible_logits(self.values, precision)
        if self.bitmask is not None:
            logits.masked_fill_(forbidden_tokens(self.bitmask, logits.shape[1]), -torch.inf)
        temperature = as_column(self.temperature, logits)
        is_random = temperature > 0
        row_max, tokens = logits.max(1, keepdim=True)
        scaled = (logits - row_max) / temperature.clamp(*TEMPERATURE_RANGE).where(is_random, 1)
        if is_random.any():
            probs = scaled.softmax(1).nan_to_num(0)
            kept = kept_by_rank(logits, probs, self.top_k, self.top_p, joint=False)
            kept &= ~(scaled < as_column(self.min_p, logits).clamp(0, 1).log())
            tokens = draw(probs * kept, self.random_numbers()).clamp(min=0)[:, None].where(is_random, tokens)
        self.out.copy_(tokens[:, 0])
        if self.logprobs is not None:
            self.logprobs.copy_(scaled.log_softmax(1).gather(1, tokens).where(row_max.isfinite(), -torch.inf)[:, 0])


@dataclass
class SampleProbs(Draws):
    joint: bool
    rows: Tensor | None

    variants = ("infernel.sampling.sample_kernel:PORTABLE_PROBS",)
    writes = ("out",)

    def check(self) -> None:
        check_rows("probs", self.values)
        check_tensor("rows", self.rows, INDICES, ("draws",))
        draws = (self.values if self.rows is None else self.rows).shape[0]
        self.check_draws(draws, draws)
        require(self.values.shape[0] or not self.out.shape[0], "probs", "have a row to draw from", "none")

    def bounds(self) -> Bounds:
        yield Bound("rows", self.rows, None, self.values.shape[0] - 1, "a row of probs, or negative for padding")

    def reference(self, precision: torch.dtype) -> None:
        probs = self.values.to(precision)
        if self.rows is not None:
            rows = self.rows.clamp(0, max(len(probs) - 1, 0))
            probs = probs[rows].where((rows == self.rows)[:, None], 0)
        probs = probs.where(probs > 0, 0)
        kept = kept_by_rank(probs, probs, self.top_k, self.top_p, self.joint)
        floor = (as_column(self.min_p, probs).clamp(max=1) * probs.amax(1, keepdim=True)).float()
        self.out.copy_(draw(probs * (kept & ~(probs < floor)), self.random_numbers()).clamp(min=0))


_sample = define_op("sample", Sample)
_sample_probs = define_op("sample_probs", SampleProbs)
