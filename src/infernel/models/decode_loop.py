"""Decoding of a fixed batch: a chunked prefill, then one CUDA graph replay for each token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.models.decoder import Decoder
from infernel.models.kv_cache import Batch, KvCache
from infernel.runtime.mode import current_mode
from infernel.sampling.sample import sample

# Bounds the activations' memory, whatever the prompts' lengths.
PREFILL_CHUNK = 4096


@dataclass(frozen=True)
class Sampling:
    """Arguments of `sample`."""

    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0


GREEDY = Sampling(temperature=0.0)


def prefill(
    decoder: Decoder,
    cache: KvCache,
    prompts: list[list[int]],
    chunk: int = PREFILL_CHUNK,
    cached: list[int] | None = None,
) -> Tensor:
    """Fills the cache, `chunk` tokens at a time, and returns the logits that follow each prompt.

    Each prompt goes after the `cached` tokens that its sequence already has, or none.
    """
    starts = cached or [0] * len(prompts)
    filled = [0] * len(prompts)
    logits = []
    while any(done < len(prompt) for done, prompt in zip(filled, prompts, strict=True)):
        pieces, last_rows, taken = [], [], 0
        for prompt, done in zip(prompts, filled, strict=True):
            pieces.append(prompt[done : done + chunk - taken])
            taken += len(pieces[-1])
            if pieces[-1] and done + len(pieces[-1]) == len(prompt):
                last_rows.append(taken - 1)
        rows = torch.tensor(last_rows, dtype=torch.int64, device=decoder.device)
        lengths = [start + done for start, done in zip(starts, filled, strict=True)]
        logits.append(decoder(cache.batch(pieces, lengths), cache, rows))
        filled = [done + len(piece) for done, piece in zip(filled, pieces, strict=True)]
    with torch._C._DisableAutocast():  # Under it, `cat` refuses the other 16-bit dtype.
        return torch.cat(logits)


class RepetitionPenalty:
    """Makes the tokens that a sequence already has less likely, by the rule of CTRL that Transformers follows."""

    def __init__(self, penalty: float, prompts: list[list[int]], logits: Tensor) -> None:
        self.penalty = penalty
        self.seen = torch.zeros_like(logits, dtype=torch.bool)
        for row, prompt in zip(self.seen, prompts, strict=True):
            row[torch.tensor(prompt, device=logits.device)] = True

    def add(self, tokens: Tensor) -> None:
        self.seen.scatter_(1, tokens[:, None], True)

    def __call__(self, logits: Tensor) -> Tensor:
        scores = logits.float()
        return torch.where(self.seen, torch.where(scores < 0, scores * self.penalty, scores / self.penalty), scores)


class DecodeLoop:
    """Keeps the tokens and lengths on the device, so that a step needs nothing from the host."""

    def __init__(
        self,
        decoder: Decoder,
        cache: KvCache,
        lengths: list[int],
        logits: Tensor,
        sampling: Sampling = GREEDY,
        bitmask: Tensor | None = None,
        penalty: RepetitionPenalty | None = None,
    ) -> None:
        """`logits` follow the `lengths` tokens that are already in the cache.

        `bitmask` limits the next tokens. It stays for 0.1.0's json_schema.py, which overwrites it between steps.
        """
        self.decoder, self.cache, self.sampling, self.bitmask = decoder, cache, sampling, bitmask
        self.logits, self._penalty = logits, penalty
        self.tokens = logits.new_empty(len(lengths), dtype=torch.int64)
        self._row_max = logits.new_empty(len(lengths), dtype=torch.float32 if penalty else logits.dtype)
        self._lengths = torch.tensor(lengths, device=decoder.device)
        self._room = min(capacity - length for capacity, length in zip(cache.capacities, lengths, strict=True))
        self._sequences = torch.arange(len(lengths), device=decoder.device)
        self._settings = dict(vars(sampling))
        if current_mode().batch_invariant:  # With a single seed, a row's place would enter its random number.
            self._settings["seed"] = torch.full_like(self._lengths, sampling.seed)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._choose_tokens()

    def step(self) -> None:
        """Appends `tokens`, then replaces `logits` and `tokens` with the next ones."""
        if self._room <= 0:
            raise ValueError("the cache is full: a sequence has no room for another token")
        self._room -= 1
        if self._graph is not None:
            return self._graph.replay()
        # The first step runs eagerly, which compiles its kernels.
        self.advance()
        # A replay would go unchecked.
        if self.decoder.device.type == "cuda" and not current_mode().check:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.device(self.decoder.device), torch.cuda.graph(self._graph, stream=torch.cuda.Stream()):
                self.advance()

    def advance(self) -> None:
        """A step's work, with no graph and no check of the room."""
        slots = self.cache.slots(self._sequences, self._lengths)
        batch = Batch(self.tokens, self._lengths, slots, self.cache.block_table, self._lengths + 1, None)
        self.logits.copy_(self.decoder(batch, self.cache))
        self._lengths += 1
        if self._penalty:
            self._penalty.add(self.tokens)
        self._choose_tokens()

    def read_tokens(self) -> list[int]:
        """`tokens` on the host, in one copy. A sequence whose logits are not finite gets -1."""
        # A row's max is NaN if any of it is.
        return self.tokens.where(self._row_max.abs() < torch.inf, -1).tolist()

    def _choose_tokens(self) -> None:
        scores = self._penalty(self.logits) if self._penalty else self.logits
        if self.sampling.temperature == 0 and self.bitmask is None:
            torch.max(scores, -1, out=(self._row_max, self.tokens))  # Plain greedy decoding has no sampler to compile.
            return
        torch.amax(scores, -1, out=self._row_max)
        # The lengths grow inside the graph, so as offsets they give each replay new random numbers.
        sample(scores, **self._settings, bitmask=self.bitmask, offset=self._lengths, out=self.tokens)
