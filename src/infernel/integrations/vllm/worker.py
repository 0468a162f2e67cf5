"""vLLM's worker, with our sampler, the start-up table and the warm-up."""

import time
from typing import Any

import torch
from vllm.v1.worker.gpu_worker import Worker

import infernel
from infernel.integrations.vllm import sampler
from infernel.integrations.vllm.families import chosen_families, hooks
from infernel.integrations.vllm.rehearsal import rehearsing, size_classes
from infernel.integrations.vllm.report import coverage_table
from infernel.integrations.vllm.start import logger


class InfernelWorker(Worker):
    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        runner = self.model_runner
        if "sampler" in chosen_families() and runner.sampler is not None and not sampler.why_stock(runner):
            runner.sampler = sampler.InfernelSampler(runner.sampler)
        if self.rank % self.parallel_config.tensor_parallel_size == 0:
            logger.info("infernel %s serves:\n%s", infernel.__version__, self.infernel_coverage())

    def infernel_coverage(self) -> str:
        return coverage_table([*self.get_model().modules(), self.model_runner])

    def compile_or_warm_up_model(self) -> Any:
        if self.device.type == "cuda":
            start = time.perf_counter()
            kernels = infernel.warm_up(self.rehearse)
            logger.info("infernel compiled or loaded %d kernels in %.1f s", kernels, time.perf_counter() - start)
        return super().compile_or_warm_up_model()

    @torch.inference_mode()
    def rehearse(self) -> None:
        """Makes a call of every kind that traffic can bring."""
        runner, model = self.model_runner, self.get_model()
        # Layers of one class and shape make the same calls.
        modules = {repr(module): module for module in model.modules()}.values()
        extras = hooks("rehearse", chosen_families()).values()
        with rehearsing(), runner.eplb.suppress():
            for tokens in size_classes(runner.max_num_tokens):
                _, last_states = runner._dummy_run(tokens, skip_eplb=True)
                for rehearse in extras:
                    for module in modules:
                        rehearse(module, tokens)
            for rehearse in hooks("rehearse_once", chosen_families()).values():
                for module in modules:
                    rehearse(module)
            if isinstance(runner.sampler, sampler.InfernelSampler):
                sampler.rehearse_draws(runner, model.compute_logits(last_states))
