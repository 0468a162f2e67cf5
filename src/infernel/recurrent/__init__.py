"""Ops with a state and no KV cache."""
