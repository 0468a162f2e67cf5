"""The benchmark of a whole decode step."""

from functools import partial

from infernel.models import random_llama
from infernel.models.quantize import QUANTIZERS
from infernel.runtime.mode import set_mode
from infernel.testing.benchmark import Trial
from infernel.testing.peer_step import ATTENTIONS, peer_step
from infernel.testing.timing import Graph, time_graphs, time_replays

CONTEXT = 1024
CASES = {
    f"Llama 3.1 8B shape, random weights, {variant}, {batch} x {CONTEXT}": (variant, batch)
    for variant in ("bf16", "bf16, batch-invariant", "fp8", "int4")
    for batch in (1, 32)
}
step_bytes = partial(random_llama.step_bytes, context=CONTEXT)


def run_step(variant: str, batch: int, trial: Trial) -> None:
    """The peers' step is a chain of calls on weights of its own, so it is a stand-in and its output is not checked."""
    device, ceilings, row = trial.device, trial.ceilings, trial.row
    quantize = variant if variant in QUANTIZERS else None
    with set_mode(batch_invariant=variant.endswith("invariant")):
        loop = random_llama.loop_at(random_llama.random_decoder(device, quantize), batch, CONTEXT)
        loop.step()
    if ceilings:
        flops = batch * random_llama.WEIGHTS * (1 if quantize == "fp8" else 2)
        row.us = time_replays([loop.step])[0]
        row.floor_us = ceilings.floor_us(step_bytes(batch, quantize=quantize), flops)
    del loop
    for name in [name for name in ATTENTIONS if variant == "bf16" and name not in row.failed_peers]:
        with trial.attempt(name):
            graph = Graph([peer_step(ATTENTIONS[name], batch, CONTEXT, device)], least=1)
            if ceilings:
                row.peers[name], row.stand_in = time_graphs([graph])[0], True
            del graph
