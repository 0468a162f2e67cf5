"""The raw ops, which `install` also publishes as `torch.ops.sgl_kernel`."""

from infernel.compat._raw import RawOps

RAW = RawOps("infernel_sgl_kernel")
