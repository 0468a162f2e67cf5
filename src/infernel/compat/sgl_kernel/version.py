"""`sgl_kernel.version`: the release whose interface this is."""

__all__: list[str] = []
__version__ = "0.1.9"
