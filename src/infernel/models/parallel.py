"""Tensor parallelism: each rank keeps some attention heads and MLP columns, and the ranks sum what those give."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from infernel.comm.communicator import Communicator
from infernel.models.checkpoint import mlp_of
from infernel.models.config import check_config
from infernel.models.decoder import Decoder
from infernel.models.errors import ModelError
from infernel.models.pending import Result, finished


def check_sharding(config: Any, world_size: int) -> None:
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % world_size or kv_heads % world_size:
        counts = [str(count) for count in range(1, kv_heads + 1) if not heads % count and not kv_heads % count]
        raise ModelError(
            f"the model's {heads} attention heads and {kv_heads} KV heads cannot be split over {world_size} ranks; "
            f"the number of ranks must be {' or '.join(counts)}"
        )


def shard_model(model: Any, rank: int, world_size: int) -> None:
    """Cuts a Transformers model's weights and config down to one rank's part, for `decoder_from`.

    Embeddings, norms and the output head stay whole, so every rank computes the same logits.
    """
    config, layers = model.config, model.model.layers
    check_config(config)
    check_sharding(config, world_size)

    def part(parameter: Tensor, dim: int) -> Tensor:
        # A view would keep the whole weight alive.
        return parameter.detach().tensor_split(world_size, dim)[rank].clone(memory_format=torch.contiguous_format)

    frozen = partial(torch.nn.Parameter, requires_grad=False)
    for layer in layers:
        attention, mlp = layer.self_attn, mlp_of(layer)
        by_outputs, by_inputs = [attention.q_proj, attention.k_proj, attention.v_proj], [attention.o_proj]
        if hasattr(mlp, "experts"):
            # Each rank keeps a slice of every expert, so all have the same work whatever the routing.
            experts = mlp.experts
            experts.gate_up_proj = frozen(part(experts.gate_up_proj.unflatten(1, (2, -1)), 2).flatten(1, 2))
            experts.down_proj = frozen(part(experts.down_proj, 2))
        else:
            by_outputs += [mlp.gate_proj, mlp.up_proj]
            by_inputs.append(mlp.down_proj)
        for module in by_outputs:
            module.weight = frozen(part(module.weight, 0))
            module.bias = None if module.bias is None else frozen(part(module.bias, 0))
            module.out_features = len(module.weight)
        for module in by_inputs:
            module.weight = frozen(part(module.weight, 1))
            # The sum over the ranks must hold the bias once.
            module.bias = None if rank else module.bias
            module.in_features = module.weight.shape[1]
    config.num_attention_heads //= world_size
    config.num_key_value_heads //= world_size
    config.intermediate_size = len(range(rank, config.intermediate_size, world_size))


def _summed(communicator: Communicator, block: Callable[..., Result], *inputs: Any) -> Tensor:
    result = finished(block(*inputs))
    return communicator.all_reduce(result, out=result)


def sum_outputs(decoder: Decoder, communicator: Communicator) -> None:
    """Makes the decoder of a `shard_model` sum each attention's and each MLP's output over the ranks."""
    for layer in decoder.layers:
        layer.attention.output = partial(_summed, communicator, layer.attention.output)
        layer.mlp = partial(_summed, communicator, layer.mlp)


def common_seed(communicator: Communicator) -> int:
    """A new seed, the same on all ranks. With their own they would sample different tokens, and sum nonsense."""
    seeds = [secrets.randbits(63)]
    dist.broadcast_object_list(seeds, group=communicator.group, group_src=0)
    return seeds[0]


@contextmanager
def torchrun_ranks(device: torch.device) -> Iterator[Communicator | None]:
    """Joins the other processes that `torchrun` started, or yields None if there are none.

    Given a GPU, the ranks of a node take its GPUs in turn. If that makes some share one they use gloo, since NCCL
    refuses them.
    """
    if "LOCAL_RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield None
        return
    backend = "gloo"
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= torch.cuda.device_count():
            backend = "nccl"
    dist.init_process_group(backend)
    try:
        with Communicator(device=device) as communicator:
            yield communicator
    finally:
        dist.destroy_process_group()
