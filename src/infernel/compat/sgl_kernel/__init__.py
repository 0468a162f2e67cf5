"""The calls of `sgl_kernel` 0.1.9."""

# ruff: noqa: F403
from infernel.compat._modules import exported_names, lend
from infernel.compat.sgl_kernel import utils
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
from infernel.compat.sgl_kernel.version import __version__ as __version__

ops = RAW.ops
# The original keeps this name of a removed op for engines that still import it.
build_tree_kernel = None

lend(__name__, utils.get_cuda_stream, "elementwise", "gemm", "sampling", "speculative")
lend(__name__, utils.is_hopper_arch, "elementwise")
lend(__name__, utils.maybe_contiguous, "flash_attn", "sparse_flash_attn")

# Through `globals`, so that type checkers keep following the imports above.
globals()["__all__"] = exported_names(__name__)
