"""Ops, and options of native ops, that only the compatibility modules need."""
