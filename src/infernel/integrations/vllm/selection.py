"""Whether one of our attention back ends takes a layer, and why not if it did not."""

from collections import defaultdict
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.models.config import MODELS_CONFIG_MAP, Gemma4Config
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

# In `additional_config`, which reaches the workers.
STOCK_CHOICE = "infernel_stock_attention"
_refusals: dict[type, dict[str, None]] = defaultdict(dict)


def accepts(backend: Any, selected: Any, config: Any) -> bool:
    reasons = backend.validate_configuration(
        device_capability=current_platform.get_device_capability(), **config._asdict()
    )
    if selected is not None and selected.name != backend.get_name():
        reasons = [f"--attention-backend is {selected.name}"]
    elif get_current_vllm_config().model_config.is_diffusion:
        reasons.append("a diffusion model is causal only in some requests")
    _refusals[backend] |= dict.fromkeys(reasons)
    return not reasons


def why_not(backend: type) -> str:
    return "; ".join(_refusals[backend]) or "the model names its own back end"


class Gemma4Defaults(Gemma4Config):
    """Without FlashAttention 4, vLLM names a back end for Gemma 4, which would look to us like the user's choice."""

    @staticmethod
    def verify_and_update_config(vllm_config: Any) -> None:
        attention = vllm_config.attention_config
        is_named = attention.backend is not None
        Gemma4Config.verify_and_update_config(vllm_config)
        if not is_named and attention.backend is not None:
            # vLLM makes this exception only if it finds its own class in the table.
            is_fp4 = vllm_config.cache_config.cache_dtype == "nvfp4"
            vllm_config.additional_config[STOCK_CHOICE] = "FLASHINFER" if is_fp4 else attention.backend.name
            attention.backend = None


def keep_gemma4_open() -> None:
    """A platform's own hooks come too late to tell who named the back end."""
    MODELS_CONFIG_MAP.update({name: Gemma4Defaults for name, hook in MODELS_CONFIG_MAP.items() if hook is Gemma4Config})


def stock_choice() -> Any:
    """The back end that vLLM named for this model, if any. It gets the layers that we decline."""
    name = get_current_vllm_config().additional_config.get(STOCK_CHOICE)
    return name and AttentionBackendEnum[name]
