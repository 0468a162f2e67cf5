"""The kernel layer of an LLM inference engine, in Triton and PyTorch."""

from infernel.activation.gated import gated_activation
from infernel.attention.merge import merge_attention
from infernel.attention.mla.cache import gather_mla_cache, write_mla_cache
from infernel.attention.mla.op import mla_attention
from infernel.attention.paged.call import BlockSparsity
from infernel.attention.paged.op import paged_attention
from infernel.attention.schedule import AttentionSchedule
from infernel.attention.sparse.index import SparseIndex, vertical_slash_index
from infernel.attention.sparse.op import sparse_attention
from infernel.attention.varlen import varlen_attention
from infernel.cache.copy import copy_blocks
from infernel.cache.layout import cache_view
from infernel.cache.step import advance_step
from infernel.cache.write import write_cache
from infernel.comm.communicator import Communicator
from infernel.comm.peers import CommunicationError
from infernel.compat._ops import appending_mla as _appending_mla  # noqa: F401, as it registers a released op.
from infernel.compat._ops import local_scatter as _local_scatter  # noqa: F401, as it registers a released op.
from infernel.fused.ops import matmul_and_activation, matmul_and_rms_norm, matmul_and_rope
from infernel.gemm.nvfp4 import nvfp4_matmul
from infernel.gemm.qserve import qserve_matmul
from infernel.gemm.scaled import block_scaled_matmul, scaled_matmul
from infernel.gemm.weight_only import awq_matmul, gptq_matmul
from infernel.moe.fused import fused_moe
from infernel.moe.grouped import grouped_matmul
from infernel.moe.nvfp4 import grouped_nvfp4_matmul, grouped_quantize_nvfp4
from infernel.moe.route import route_tokens
from infernel.moe.rows import combine_rows, gather_rows
from infernel.moe.sort import ExpertOrder, sort_by_expert
from infernel.norm.rms import rms_norm
from infernel.quant import packing
from infernel.quant.absmax import quantize
from infernel.quant.awq import dequantize_awq
from infernel.quant.fp8 import convert_fp8
from infernel.quant.fused import gated_activation_and_quantize, rms_norm_and_quantize
from infernel.quant.nvfp4 import quantize_nvfp4
from infernel.quant.per_tensor import quantize_per_tensor
from infernel.recurrent.conv import causal_conv1d
from infernel.recurrent.delta_rule import gated_delta_rule
from infernel.recurrent.lightning import lightning_attention
from infernel.rope.rotary import apply_rope, rope_and_write_cache
from infernel.runtime.backend import use_backend
from infernel.runtime.explain import explain
from infernel.runtime.mode import set_mode
from infernel.runtime.warm_up import warm_up
from infernel.sampling.bitmask import apply_token_bitmask
from infernel.sampling.logprobs import top_logprobs
from infernel.sampling.process import process_logits
from infernel.sampling.renormalize import renormalize_probs
from infernel.sampling.sample import sample, sample_probs
from infernel.speculative.tree import DraftTree, build_tree
from infernel.speculative.verify import Verdict, verify_tree_greedy, verify_tree_sampling

__version__ = "0.1.0"

__all__ = [
    "AttentionSchedule",
    "BlockSparsity",
    "CommunicationError",
    "Communicator",
    "DraftTree",
    "ExpertOrder",
    "SparseIndex",
    "Verdict",
    "advance_step",
    "apply_rope",
    "apply_token_bitmask",
    "awq_matmul",
    "block_scaled_matmul",
    "build_tree",
    "cache_view",
    "causal_conv1d",
    "combine_rows",
    "convert_fp8",
    "copy_blocks",
    "dequantize_awq",
    "explain",
    "fused_moe",
    "gated_activation",
    "gated_activation_and_quantize",
    "gated_delta_rule",
    "gather_mla_cache",
    "gather_rows",
    "gptq_matmul",
    "grouped_matmul",
    "grouped_nvfp4_matmul",
    "grouped_quantize_nvfp4",
    "lightning_attention",
    "matmul_and_activation",
    "matmul_and_rms_norm",
    "matmul_and_rope",
    "merge_attention",
    "mla_attention",
    "nvfp4_matmul",
    "packing",
    "paged_attention",
    "process_logits",
    "qserve_matmul",
    "quantize",
    "quantize_nvfp4",
    "quantize_per_tensor",
    "renormalize_probs",
    "rms_norm",
    "rms_norm_and_quantize",
    "rope_and_write_cache",
    "route_tokens",
    "sample",
    "sample_probs",
    "scaled_matmul",
    "set_mode",
    "sort_by_expert",
    "sparse_attention",
    "top_logprobs",
    "use_backend",
    "varlen_attention",
    "verify_tree_greedy",
    "verify_tree_sampling",
    "vertical_slash_index",
    "warm_up",
    "write_cache",
    "write_mla_cache",
]
