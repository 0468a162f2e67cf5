"""The calls of `ixformer.inference.functions.vllm`."""

# ruff: noqa: F403
from infernel.compat._modules import exported_names
from infernel.compat.ixformer.engine import *
from infernel.compat.ixformer.kv_cache import *
from infernel.compat.ixformer.llama_mlp import *
from infernel.compat.ixformer.mla import *
from infernel.compat.ixformer.mla_cache import *
from infernel.compat.ixformer.moe import *
from infernel.compat.ixformer.paged_decode import *
from infernel.compat.ixformer.paged_decode import vllm_paged_attention_ixformer as vllm_paged_attention_ixformer
from infernel.compat.ixformer.paged_decode import vllm_paged_attention_ixinfer as vllm_paged_attention_ixinfer
from infernel.compat.ixformer.quantization import *
from infernel.compat.ixformer.rotary import *

# Through `globals`, so that type checkers keep following the imports above.
globals()["__all__"] = exported_names(__name__)
