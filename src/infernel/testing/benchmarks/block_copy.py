"""Benchmarks of the block copies, on the GPU and to and from host memory."""

from functools import partial

import torch
from torch import Tensor

from infernel.testing import peers
from infernel.testing.agreement import equal
from infernel.testing.entry import Arguments, Benchmark, Peer
from infernel.testing.inputs import Inputs
from infernel.testing.timing import Work


def _forked_blocks(inputs: Inputs) -> Arguments:
    layers = [inputs.normal(128, 16, 8, 128) for _ in range(64)]
    source_ids, destination_ids = inputs.permutation(128).chunk(2)
    return {"sources": layers, "destinations": layers, "source_ids": source_ids, "destination_ids": destination_ids}


def _transfer(inputs: Inputs, count: int, layers: int, item: int, host_side: str | None = None) -> Arguments:
    """Half of the slots of a key and a value pool. Each is `[layers, slots, item]`, viewed with its slots first."""

    def pool(side: str) -> Tensor:
        values = inputs.normal(layers, 2 * count, item)
        if side == host_side:
            # The values do not matter on `meta`, where only the host's side having another device does.
            host = torch.empty(values.shape, dtype=values.dtype, pin_memory=values.is_cuda)
            values = host if values.is_meta else host.copy_(values)
        return values.transpose(0, 1)

    return {
        **{side: [pool(side), pool(side)] for side in ("sources", "destinations")},
        **{name: inputs.permutation(2 * count)[:count] for name in ("source_ids", "destination_ids")},
    }


def _sglang(
    sources: list[Tensor], destinations: list[Tensor], source_ids: Tensor, destination_ids: Tensor, *, quota: int
) -> Work:
    """Since 0.1.9 it counts bytes, and takes tables of the layers' addresses."""
    ops, (_, layers, item) = peers.sglang_ops(), sources[0].shape
    pools = sources[0], destinations[0], sources[1], destinations[1]
    rest = source_ids, destination_ids, item * sources[0].itemsize
    if layers == 1:
        return partial(ops.transfer_kv_per_layer, *pools, *rest, quota, 32)
    addresses = [[layer.data_ptr() for layer in pool.unbind(1)] for pool in pools]
    tables = torch.tensor(addresses, device=source_ids.device).view(torch.uint64)
    return partial(ops.transfer_kv_all_layer, *tables.unbind(), *rest, layers, quota, 32)


def _vllm(sources: list[Tensor], destinations: list[Tensor], source_ids: Tensor, destination_ids: Tensor) -> Work:
    """One copy for each block. A graph hides what the host spends on queueing them."""
    swap, mapping = peers.vllm()._C_cache_ops.swap_blocks, torch.stack([source_ids, destination_ids], 1).cpu()
    size = sources[0][0].nbytes
    return peers.chain(*(partial(swap, *pair, size, mapping) for pair in zip(sources, destinations, strict=True)))


SGLANG: dict[str, Peer] = {"SGLang": partial(_sglang, quota=2), "SGLang, 16 blocks": partial(_sglang, quota=16)}
TRANSFERS: dict[str, tuple[int, int, int, dict[str, Peer]]] = {
    "512 blocks of 32 KiB": (512, 1, 16384, {**SGLANG, "vLLM": _vllm}),
    "8192 tokens of one layer": (8192, 1, 1024, SGLANG),
    "512 tokens of 32 layers": (512, 32, 1024, SGLANG),
}


BENCHMARKS = {
    "copy_blocks": [
        Benchmark("64 blocks of 32 KiB, 32 layers", _forked_blocks, 2 * 64 * 64 * 32768),
        *(
            Benchmark(
                case,
                partial(_transfer, count=count, layers=layers, item=item),
                8 * count * layers * item,
                peers={"SGLang, whole GPU": partial(_sglang, quota=256)},
                agreement=equal("destinations"),
            )
            for case, count, layers, item in (
                ("512 blocks of 32 KiB", 512, 1, 16384),
                ("8192 tokens of one layer", 8192, 1, 1024),
                ("8192 latent rows of 4 layers", 8192, 4, 576),
            )
        ),
        *(
            Benchmark(
                f"{direction}, {case}",
                partial(_transfer, count=count, layers=layers, item=item, host_side=side),
                4 * count * layers * item,
                peers=rivals,
                agreement=equal("destinations"),
                crosses_host_link=True,
            )
            for direction, side in (("from the host", "sources"), ("to the host", "destinations"))
            for case, (count, layers, item, rivals) in TRANSFERS.items()
        ),
    ],
}
