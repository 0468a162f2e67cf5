"""Attention. `paged`, `mla` and `sparse` do not import each other: what they share is in this package."""
