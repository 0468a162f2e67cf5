"""Sampling, its filters, and grammar masks."""
