"""The vLLM plugin. `_infernel_vllm` has its entry points, and docs/vllm.md says what it serves."""
