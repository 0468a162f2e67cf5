"""Llama 3.1 8B's shape with random weights, for timing a whole decode step."""

import torch

from infernel.models.decode_loop import DecodeLoop
from infernel.models.decoder import Attention, Decoder, GatedMlp, Layer, Norm
from infernel.models.linear import linear

LAYERS, WIDTH, MLP_WIDTH, VOCABULARY = 32, 4096, 14336, 128256
HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
QKV_WIDTH = (HEADS + 2 * KV_HEADS) * HEAD_SIZE
DTYPE = torch.bfloat16
# Those that a step reads whole: all but the embedding.
WEIGHTS = LAYERS * WIDTH * (QKV_WIDTH + WIDTH + 3 * MLP_WIDTH) + VOCABULARY * WIDTH
SPARE_STEPS = 64


def step_bytes(batch: int, context: int) -> int:
    return (WEIGHTS + batch * context * LAYERS * 2 * KV_HEADS * HEAD_SIZE) * DTYPE.itemsize


def random_decoder(device: torch.device) -> Decoder:
    def weight(outputs: int, inputs: int) -> torch.Tensor:
        return torch.empty(outputs, inputs, dtype=DTYPE, device=device).normal_(std=inputs**-0.5)

    def norm() -> Norm:
        return Norm(torch.ones(WIDTH, dtype=DTYPE, device=device), 1e-5)

    def layer() -> Layer:
        attention = Attention(linear(weight(QKV_WIDTH, WIDTH)), linear(weight(WIDTH, WIDTH)), HEADS, KV_HEADS)
        return Layer(
            norm(), attention, norm(), GatedMlp(linear(weight(2 * MLP_WIDTH, WIDTH)), linear(weight(WIDTH, MLP_WIDTH)))
        )

    frequencies = 500000.0 ** -(torch.arange(0, HEAD_SIZE, 2, device=device) / HEAD_SIZE)
    embedding, lm_head = weight(VOCABULARY, WIDTH), linear(weight(VOCABULARY, WIDTH))
    return Decoder(embedding, [layer() for _ in range(LAYERS)], norm(), lm_head, HEAD_SIZE, frequencies, 131072)


def loop_at(decoder: Decoder, batch: int, context: int) -> DecodeLoop:
    """A loop over a random cache of `context` tokens a sequence, with room for `SPARE_STEPS` steps."""
    cache = decoder.allocate_cache([context + SPARE_STEPS] * batch)
    for key_cache, value_cache in cache.layers:
        key_cache.normal_()
        value_cache.normal_()
    logits = torch.randn(batch, VOCABULARY, dtype=DTYPE, device=decoder.device)
    return DecodeLoop(decoder, cache, [context] * batch, logits)
