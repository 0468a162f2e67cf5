"""Top-k, top-p and the draw, in one op with no sort. vLLM's sampler still applies penalties and the like before it."""

from typing import Any

from torch import Tensor
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.v1.worker.gpu.sample.sampler import Sampler

import infernel
from infernel.integrations.vllm.families import Coverage
from infernel.integrations.vllm.rehearsal import size_classes


class InfernelSampler(Sampler):
    def __init__(self, stock: Sampler) -> None:
        """It takes over the other's state, which the runner has already handed round."""
        self.__dict__.update(vars(stock))

    def _sample_random(
        self,
        processed_logits: Tensor,
        expanded_idx_mapping: Tensor,
        idx_mapping_np: Any,
        pos: Tensor,
        top_k: Tensor | None,
        top_p: Tensor | None,
        has_topp_only_rows: bool,
        use_fused_sampler: bool,
    ) -> tuple[Tensor, Tensor]:
        """Every draw is made here, so that a seeded request repeats in any batch."""
        states = self.sampling_states
        if not states.temperature.np[idx_mapping_np].any():
            return infernel.sample(processed_logits, temperature=0.0), processed_logits
        # The logits are already divided by the temperature, so it is 1, or 0 in a greedy row.
        temperature, seeds = states.temperature.gpu[expanded_idx_mapping].sign(), states.seeds.gpu[expanded_idx_mapping]
        return _draw(processed_logits, temperature, top_k, top_p, seeds, pos), processed_logits


def _draw(
    logits: Tensor, temperature: Tensor, top_k: Tensor | None, top_p: Tensor | None, seeds: Tensor, positions: Tensor
) -> Tensor:
    """vLLM has already turned a `top_k` of 0 into the whole vocabulary."""
    top_k_or_off, top_p_or_off = -1 if top_k is None else top_k, 1.0 if top_p is None else top_p
    return infernel.sample(
        logits, temperature=temperature, top_k=top_k_or_off, top_p=top_p_or_off, seed=seeds, offset=positions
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
    return Coverage("sampler", why_stock(module)) if getattr(module, "sampler", None) is not None else None


def rehearse_draws(runner: Any, logits: Tensor) -> None:
    """`logits` has a row for each request. They are copied to fp32 only for requests that change them."""
    settings, device = runner.sampler.sampling_states, logits.device
    for scores in logits, logits.float():
        for count in size_classes(len(scores)):
            k, p, seeds = (
                part.gpu[:count].to(device, copy=True) for part in (settings.top_k, settings.top_p, settings.seeds)
            )
            infernel.sample(scores[:count], temperature=0.0)
            for top_k, top_p in (None, None), (k, None), (None, p), (k, p):
                _draw(scores[:count], p.clone(), top_k, top_p, seeds, seeds.clone())
