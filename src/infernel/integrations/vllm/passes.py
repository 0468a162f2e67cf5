"""What the plugin adds to vLLM's passes over a compiled graph."""

from typing import Any

from vllm.compilation.passes.fusion.add_rms_fusion import AddRMSNormFusionPass
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.config import set_current_vllm_config


class PassManager(PostGradPassManager):
    def configure(self, config: Any) -> None:
        """Transformers' models add the residual themselves, and Inductor cannot fuse that into our norm."""
        super().configure(config)
        is_fused = any(isinstance(item, AddRMSNormFusionPass) for item in self.passes)
        if config.model_config and config.model_config.using_transformers_backend() and not is_fused:
            with set_current_vllm_config(config, check_compile=False):
                self.add(AddRMSNormFusionPass(config))


class CpuPassManager(PassManager):
    def configure(self, config: Any) -> None:
        """The last pass looks for ops that vLLM has only on a GPU."""
        super().configure(config)
        self.fix_functionalization = self.post_cleanup
