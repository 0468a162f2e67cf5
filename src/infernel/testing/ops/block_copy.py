"""Samples of the block copies, on the GPU and to and from host memory."""

import torch

from infernel import copy_blocks
from infernel.testing.entry import EXACT, Arguments, Entry, Sample
from infernel.testing.inputs import Inputs
from infernel.testing.ops.cache import E4M3


def _layers_of_one_buffer(inputs: Inputs) -> Arguments:
    layers = [*inputs.normal(12, 12, 3, 16, 24).unbind(1)[1:], inputs.cache("SPLIT", (12, 8, 2, 32))]
    pairs = inputs.tensor([[0, 5], [0, 7], [11, 1], [-1, 2], [3, 12], [4, 10]], torch.int64)
    return {"sources": layers, "destinations": layers, "source_ids": pairs[:, 0], "destination_ids": pairs[:, 1]}


def _between_layouts(inputs: Inputs) -> Arguments:
    return {
        "sources": [inputs.cache("HND", (40, 3, 2, 9)), inputs.normal(40, dtype=E4M3)],
        "destinations": [inputs.cache("NHD", (33, 3, 2, 9)), inputs.poisoned(33, dtype=E4M3)],
        "source_ids": inputs.permutation(40, torch.int32)[:30],
        "destination_ids": inputs.permutation(33)[:30],
    }


def _few_programs(inputs: Inputs) -> Arguments:
    """Blocks of several tiles, which the programs do not share evenly."""
    return {
        "sources": [inputs.normal(3, 6, 6000).transpose(0, 1) for _ in range(2)],
        "destinations": [inputs.poisoned(3, 5, 6000).transpose(0, 1) for _ in range(2)],
        "source_ids": inputs.tensor([5, 0, 6, 2]),
        "destination_ids": inputs.tensor([1, 4, 2, 0]),
        "max_programs": 3,
    }


ENTRIES = [
    Entry(
        "cache",
        copy_blocks,
        EXACT,
        samples=[
            Sample("layers of one buffer", _layers_of_one_buffer),
            Sample("between layouts", _between_layouts),
            Sample("few programs", _few_programs, every_target=True),
        ],
    )
]
