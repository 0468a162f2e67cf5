"""vLLM's entry points. Every vLLM process loads them, so they lie outside the package and import it only if asked."""

import os


def _is_on() -> bool:
    if (value := os.environ.get("INFERNEL_VLLM") or "0") not in ("0", "1"):
        raise ValueError(f"INFERNEL_VLLM must be 0 or 1, got {value!r}")
    return value == "1"


def platform() -> str | None:
    """vLLM swallows what this raises, so all checks are left to `register`."""
    if os.environ.get("INFERNEL_VLLM") != "1":
        return None
    from infernel.integrations.vllm.start import choose_platform

    return choose_platform()


def register() -> None:
    if _is_on():
        from infernel.integrations.vllm.start import register_families

        register_families()
