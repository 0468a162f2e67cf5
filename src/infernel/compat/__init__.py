"""Other libraries' calls, with their names and argument order, on infernel's ops."""

from infernel.compat._install import install

__all__ = ["install"]
