"""What each of vLLM's processes does first."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from multiprocessing import parent_process
from pkgutil import resolve_name

import infernel
from infernel.integrations.vllm.families import FAMILIES, chosen_families, hooks

TESTED_RELEASES = ("0.35",)
TESTED = f"infernel {infernel.__version__} was tested with vLLM {' and '.join(TESTED_RELEASES)}"
# vLLM calls our overrides of these, so importing our modules would not notice that one has gone.
HOOKS = (
    "vllm.platforms.interface:Platform.apply_config_platform_defaults",
    "vllm.platforms.interface:Platform.get_attn_backend_cls",
    "vllm.platforms.interface:Platform.get_default_ir_op_priority",
    "vllm.platforms.interface:Platform.get_mla_prefill_backend_cls",
    "vllm.platforms.interface:Platform.get_moe_backends",
    "vllm.platforms.interface:Platform.get_pass_manager_cls",
    "vllm.platforms.interface:Platform.register_triton_kernel_overrides",
    "vllm.v1.attention.backend:AttentionBackend.forward_includes_kv_cache_update",
    "vllm.v1.attention.backend:AttentionBackend.supported_kv_cache_layouts",
    "vllm.v1.worker.gpu.sample.sampler:Sampler.sample",
    "vllm.model_executor.layers.fused_moe.router.base_router:BaseRouter._compute_routing",
    "vllm.model_executor.layers.quantization.mxfp4:GptOssMxfp4Config._make_moe_method",
    "vllm.v1.attention.backend:MLAAttentionImpl.forward_mqa",
)
# Importing these asks the GPU driver, after which a front end could not fork its engine.
WORKER_HOOKS = ("vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention._forward_core",)
WORKER_FAMILIES = ("recurrent",)
EARLY_FAMILIES = tuple(name for name in FAMILIES if name not in WORKER_FAMILIES)

# vLLM's handler prints only its own loggers.
logger = logging.getLogger("vllm.infernel")


def choose_platform() -> str | None:
    from vllm.platforms import builtin_platform_plugins

    found = {name for name, detect in builtin_platform_plugins.items() if detect()}
    if found == {"cuda"}:
        return f"{__package__}.cuda.InfernelCudaPlatform"
    return None if found else f"{__package__}.cpu.InfernelCpuPlatform"


@contextmanager
def fitting() -> Iterator[None]:
    """Around code that takes hold of vLLM's interfaces."""
    try:
        yield
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise RuntimeError(
            f"vLLM {metadata.version('vllm')} does not fit INFERNEL_VLLM=1 ({error}). {TESTED}"
        ) from error


def _register(needed: tuple[str, ...], families: tuple[str, ...]) -> None:
    """Families that were not chosen are imported too, since the start-up table describes them."""
    chosen = chosen_families()
    with fitting():
        for hook in needed:
            resolve_name(hook)
        for family, register in hooks("register", families).items():
            if family in chosen:
                register()


@cache
def register_in_worker() -> None:
    _register(WORKER_HOOKS, WORKER_FAMILIES)


@cache
def register_families() -> None:
    release = metadata.version("vllm")
    with fitting():
        from vllm import envs
        from vllm.platforms import current_platform

    _register(HOOKS, EARLY_FAMILIES)
    if not getattr(type(current_platform), "is_infernel", False):
        raise RuntimeError(
            f"INFERNEL_VLLM=1 needs an NVIDIA GPU and infernel's platform plugin, but vLLM chose"
            f" {type(current_platform).__name__}. If VLLM_PLUGINS is set, add infernel to it"
        )
    if ".".join(release.split(".")[:2]) not in TESTED_RELEASES and parent_process() is None:
        logger.warning("vLLM %s is untested: %s. Compare its answers with stock's first.", release, TESTED)
    if envs.VLLM_BATCH_INVARIANT:
        infernel.set_mode(batch_invariant=True)
