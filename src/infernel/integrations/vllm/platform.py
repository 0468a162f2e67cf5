"""What the plugin adds to a platform of vLLM's.

vLLM imports this while it is still choosing its platform, when little else of it can be imported.
"""

from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import infernel
from infernel.integrations.vllm.families import chosen_families
from infernel.integrations.vllm.start import fitting, logger, register_in_worker

IR_OPS = {"norm": ("rms_norm", "fused_add_rms_norm"), "rope": ("rotary_embedding", "rotary_embedding_query_only")}


def _source_hash() -> str:
    """vLLM hashes the code that it traced, which does not include our fusions."""
    return sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))).hexdigest()[:16]


class InfernelPlatform:
    """A mixin that goes before the stock platform, to which it leaves whatever infernel does not serve."""

    is_infernel = True
    worker_cls: str

    @classmethod
    def _stock(cls) -> Any:
        return super()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        cls._stock().apply_config_platform_defaults(vllm_config)
        # This enters the key of vLLM's compile cache, which would otherwise hand stock's graph to us and ours to stock.
        vllm_config.additional_config["infernel"] = [infernel.__version__, _source_hash(), *chosen_families()]
        # These take seconds to set up, and fuse only stock's quantizers, which our linear layers do not call.
        passes = vllm_config.compilation_config.pass_config
        for name in ("fuse_norm_quant", "fuse_act_quant") if "linear" in chosen_families() else ():
            setattr(passes, name, bool(getattr(passes, name)))

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = cls.worker_cls
        elif parallel.worker_cls != cls.worker_cls:
            message = "Unless %s derives from %s, infernel has no warm-up, sampler or start-up table."
            logger.warning(message, parallel.worker_cls, cls.worker_cls)
        cls._stock().check_and_update_config(vllm_config)

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: Any) -> Any:
        stock = cls._stock().get_default_ir_op_priority(vllm_config)
        ops = [op for family in chosen_families() for op in IR_OPS.get(family, ())]
        return replace(stock, **{op: ["infernel", *getattr(stock, op)] for op in ops})

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        from infernel.integrations.vllm import attention, mla
        from infernel.integrations.vllm.selection import accepts, stock_choice

        family, backend = ("mla", mla.MlaBackend) if attn_selector_config.use_mla else ("attention", attention.Backend)
        if family in chosen_families() and accepts(backend, selected_backend, attn_selector_config):
            return ".".join(backend.full_cls_name())
        return cls._stock().get_attn_backend_cls(selected_backend or stock_choice(), attn_selector_config, num_heads)

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: Any) -> Any:
        from infernel.integrations.vllm.mla import MlaPrefill

        if "mla" in chosen_families() and not MlaPrefill.validate_configuration(None, mla_selector_config):
            return MlaPrefill
        return cls._stock().get_mla_prefill_backend_cls(mla_selector_config)

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """vLLM calls it in every worker, before the model is built."""
        register_in_worker()
        cls._stock().register_triton_kernel_overrides()

    @classmethod
    def get_pass_manager_cls(cls) -> str:
        """vLLM asks as it begins to compile. Its compiler imports FlashInfer, for seconds that a front end can save."""
        with fitting():
            from infernel.integrations.vllm import passes

            passes.register()
        return cls._stock().get_pass_manager_cls()

    @classmethod
    def get_moe_backends(cls) -> dict[str, Any]:
        from infernel.integrations.vllm.moe import Experts

        return {"infernel": Experts} if "moe" in chosen_families() else {}
