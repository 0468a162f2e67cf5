"""The calls of `sgl_kernel` 0.1.9."""

# ruff: noqa: F403
from infernel.compat._modules import exported_names
from infernel.compat.sgl_kernel._ops import RAW
from infernel.compat.sgl_kernel.allreduce import *
from infernel.compat.sgl_kernel.attention import *
from infernel.compat.sgl_kernel.elementwise import *
from infernel.compat.sgl_kernel.gemm import *
from infernel.compat.sgl_kernel.grammar import *
from infernel.compat.sgl_kernel.kvcacheio import *
from infernel.compat.sgl_kernel.moe import *
from infernel.compat.sgl_kernel.sampling import *
from infernel.compat.sgl_kernel.speculative import *
from infernel.compat.sgl_kernel.top_k import *

__version__ = "0.1.9"
ops = RAW.ops

# Through `globals`, so that type checkers keep following the imports above.
globals()["__all__"] = exported_names(__name__)
