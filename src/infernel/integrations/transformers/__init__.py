"""Attention and experts for Transformers 5."""

from functools import cache, wraps
from typing import Any

__all__ = ["register"]

_NAME = "infernel"


@cache
def register() -> None:
    """Makes `"infernel"` an `attn_implementation` and an `experts_implementation`. Other models run as before."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.moe import ExpertsInterface

    from infernel.integrations.transformers._attention import attention
    from infernel.integrations.transformers._experts import experts
    from infernel.integrations.transformers._masks import describe_mask

    AttentionInterface.register(_NAME, attention)
    AttentionMaskInterface.register(_NAME, describe_mask)
    ExpertsInterface.register(_NAME, experts)
    _admit_to_continuous_batching()


def _admit_to_continuous_batching() -> None:
    """It has no plug-in point: it swaps an implementation that it does not know for FlashAttention, or refuses it."""
    from transformers.generation.continuous_batching import ContinuousBatchingManager

    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @wraps(switch)
    def switch_unless_ours(self: Any, model: Any, *arguments: Any, **options: Any) -> None:
        if model.config._attn_implementation != _NAME:
            switch(self, model, *arguments, **options)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch_unless_ours
