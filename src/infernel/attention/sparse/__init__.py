"""Attention over listed blocks and columns."""
