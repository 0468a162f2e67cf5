"""The calls of `sgl_kernel` 0.1.9."""
