"""Token lists, bias, penalties, the filters, the draw and log-probabilities, on the state of vLLM's own sampler."""

from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext
from vllm.v1.worker.gpu.sample.min_p import apply_min_p
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler

import infernel
from infernel.integrations.vllm.families import Coverage
from infernel.integrations.vllm.rehearsal import size_classes

# The most that `top_logprobs` takes.
MAX_LOGPROBS = 128


def _greedy(logits: Tensor) -> Tensor:
    """With a seed, no launch is spent on random numbers."""
    return infernel.sample(logits, temperature=0.0, seed=0)


class InfernelSampler(Sampler):
    def __init__(self, stock: Sampler) -> None:
        """It takes over the other's state, which the runner has already handed round."""
        self.__dict__.update(vars(stock))
        self.hides_logprobs = False
        self.ones = torch.ones(self.req_states.max_num_reqs, dtype=torch.int32, device=self.req_states.device)
        self.zeros = torch.zeros_like(self.ones)

    def get_logprobs_dims(self, idx_mapping_np: Any) -> Any:
        return None if self.hides_logprobs else super().get_logprobs_dims(idx_mapping_np)

    def __call__(self, logits: Tensor, input_batch: Any) -> Any:
        count, named_tokens = self.get_logprobs_dims(input_batch.idx_mapping_np) or (None, 0)
        if count is not None and (count > MAX_LOGPROBS or named_tokens or self.logprobs_mode != "raw_logprobs"):
            return super().__call__(logits, input_batch)
        output = self._without_logprobs(logits, input_batch)
        if count is None:
            return output
        scores = infernel.top_logprobs(logits, output.sampled_token_ids.view(-1), count)
        return replace(output, logprobs_tensors=LogprobsTensors(*scores))

    def _without_logprobs(self, logits: Tensor, batch: Any) -> SamplerOutput:
        """In a pure decode each row yields a token, which saves stock's four launches. Small models wait for those."""
        count, has_extras = batch.num_reqs, self.compute_nans or self.trace_replay_state is not None
        if batch.num_tokens == count and not (batch.has_prefill or has_extras):
            requests = batch.expanded_idx_mapping, batch.idx_mapping, batch.idx_mapping_np
            tokens = batch.positions[:count], batch.input_ids[:count], batch.expanded_local_pos
            sampled, _ = self.sample(logits, *requests, *tokens, batch.seq_lens_cpu_upper_bound.numpy())
            return SamplerOutput(sampled.view(-1, 1), None, None, self.ones[:count], self.zeros[:count])
        self.hides_logprobs = True
        try:
            return super().__call__(logits, batch)
        finally:
            self.hides_logprobs = False

    def sample(
        self,
        logits: Tensor,
        expanded_idx_mapping: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: Any,
        pos: Tensor,
        input_ids: Tensor,
        expanded_local_pos: Tensor,
        seq_lens_upper_bound_np: Any,
        return_logprobs: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Every draw is made here, so that a seeded request repeats in any batch."""
        requests, active, states = expanded_idx_mapping, idx_mapping_np, self.sampling_states
        if self.needs_logits_processing[active].any():
            layout = requests, idx_mapping, active, expanded_local_pos, input_ids, pos, seq_lens_upper_bound_np
            logits = self._processed(logits, LogitsContext(*layout))
        if not states.temperature.np[active].any():
            return _greedy(logits), logits
        has_top_k, has_top_p = (states.top_k.np[active] < states.vocab_size).any(), (states.top_p.np[active] < 1).any()
        return self.draw(logits, requests, pos, has_top_k, has_top_p), logits

    def _processed(self, logits: Tensor, batch: LogitsContext) -> Tensor:
        """Stock's steps that we lack run before and after ours, in place on an fp32 copy."""
        lists, penalties, bad_words, *custom = self.logits_processors
        requests, active = batch.expanded_idx_mapping, batch.idx_mapping_np
        states, thinking = self.sampling_states, self.thinking_budget_state
        has_penalties, scores = penalties.use_penalty[active].any(), logits
        if lists.num_stop_token_ids.np[active].any():  # That is `min_tokens`, which is one kernel with the lists.
            scores = lists.apply(logits.to(torch.float32, copy=True), batch)
            scores = self.process(scores, requests, with_lists=False) if has_penalties else scores
        elif has_penalties or lists.use_logit_bias[active].any():
            scores = self.process(logits, requests, with_lists=True)

        # vLLM's top-p is a share of what min-p has kept, and ours comes before min-p.
        nests_top_p = ((states.min_p.np[active] > 0) & (states.top_p.np[active] < 1)).any()
        has_budget = thinking.enabled and thinking.use_thinking_budget[active].any()
        if custom or nests_top_p or has_budget or bad_words.num_bad_words.np[active].any():
            scores = scores.to(torch.float32, copy=scores is logits)
            for processor in bad_words, *custom:
                scores = processor.apply(scores, batch)
            thinking.apply(scores, batch)
        if nests_top_p:
            apply_min_p(scores, requests, states.min_p.gpu**states.temperature.gpu * (states.top_p.gpu < 1))
        return scores

    def process(self, logits: Tensor, requests: Tensor, *, with_lists: bool) -> Tensor:
        lists, penalties, width = self.logits_processors[0], self.penalties_state, logits.shape[1]
        listed = {
            "allowed_tokens": lists.allowed_token_ids.gpu,
            "allowed_lens": lists.num_allowed_token_ids.gpu,
            "bias_tokens": lists.logit_bias_token_ids.gpu,
            "bias_lens": lists.num_logit_bias.gpu,
            "bias": lists.logit_bias.gpu,
        }
        return infernel.process_logits(
            logits,
            requests=requests,
            **(listed if with_lists else {}),
            repetition_penalty=penalties.repetition_penalty.gpu,
            frequency_penalty=penalties.frequency_penalty.gpu,
            presence_penalty=penalties.presence_penalty.gpu,
            output_counts=penalties.output_bin_counts[:, :width],
            prompt_mask=penalties.prompt_bin_mask[:, : (width + 31) // 32],
        )

    def draw(self, logits: Tensor, requests: Tensor, positions: Tensor, has_top_k: bool, has_top_p: bool) -> Tensor:
        """vLLM has already turned a `top_k` of 0 into the whole vocabulary."""
        states = self.sampling_states
        return infernel.sample(
            logits,
            requests=requests,
            temperature=states.temperature.gpu,
            top_k=states.top_k.gpu if has_top_k else -1,
            top_p=states.top_p.gpu if has_top_p else 1.0,
            min_p=states.min_p.gpu,
            seed=states.seeds.gpu,
            offset=positions,
        )


def why_stock(runner: Any) -> str | None:
    if type(runner.sampler) not in (Sampler, InfernelSampler):
        return f"the model has a {type(runner.sampler).__name__}"
    if runner.speculative_config is not None:
        return "a seeded request must draw as vLLM's rejection sampler does"
    if runner.sampler.logprobs_mode in PROCESSED_LOGPROBS_MODES or runner.sampler.return_sampling_mask:
        return "the filtered logits are to be returned"
    return "--use-fp64-gumbel is set" if runner.sampler.use_fp64_gumbel else None


def describe(module: Any) -> Coverage | None:
    """The sampler is no module of the model: the worker passes its runner."""
    if getattr(module, "sampler", None) is None:
        return None
    return Coverage("penalties, draw and log-probabilities", why_stock(module))


def rehearse_draws(runner: Any, logits: Tensor) -> None:
    """`logits` has a row for each request. They are copied to fp32 only for requests that change them."""
    sampler, limit = runner.sampler, runner.model_config.max_logprobs
    most_logprobs = min(logits.shape[1], MAX_LOGPROBS, MAX_LOGPROBS if limit < 0 else limit)
    for count in size_classes(len(logits)):
        raw, zeros = logits[:count], logits.new_zeros(count, dtype=torch.int64)
        processed = sampler.process(raw, zeros, with_lists=True)
        sampler.process(processed, zeros, with_lists=False)
        for scores in raw, processed:
            _greedy(scores)
            for filters in product((False, True), repeat=2):
                sampler.draw(scores, zeros, zeros, *filters)
        for logprobs in {0, *size_classes(most_logprobs)}:
            infernel.top_logprobs(raw, zeros, logprobs)
