"""The kernel layer of an LLM inference engine, in Triton and PyTorch."""

from infernel.activation.gated import gated_activation
from infernel.attention.paged import BlockSparsity, paged_attention
from infernel.attention.partitioned import partitioned_attention
from infernel.cache.copy import copy_blocks
from infernel.cache.layout import cache_view
from infernel.cache.step import advance_step
from infernel.cache.write import write_cache
from infernel.comm.communicator import Communicator
from infernel.comm.peers import CommunicationError
from infernel.norm.rms import rms_norm
from infernel.quant.fp8 import convert_fp8
from infernel.rope.gather import gather_cos_sin
from infernel.rope.rotary import apply_rope, rope_and_write_cache
from infernel.runtime.backend import use_backend

__version__ = "0.1.0"

__all__ = [
    "BlockSparsity",
    "CommunicationError",
    "Communicator",
    "advance_step",
    "apply_rope",
    "cache_view",
    "convert_fp8",
    "copy_blocks",
    "gated_activation",
    "gather_cos_sin",
    "paged_attention",
    "partitioned_attention",
    "rms_norm",
    "rope_and_write_cache",
    "use_backend",
    "write_cache",
]
