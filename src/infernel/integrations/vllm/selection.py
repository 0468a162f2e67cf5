"""Whether one of our attention back ends takes a layer, and why not if it did not."""

from collections import defaultdict
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform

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
