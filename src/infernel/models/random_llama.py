"""Llama 3.1 8B's shape with random weights, for timing a whole decode step."""

import torch

from infernel.models.decode_loop import DecodeLoop
from infernel.models.decoder import Attention, Decoder, GatedMlp, Layer, Norm
from infernel.models.linear import linear
from infernel.models.pending import Transform
from infernel.models.quantize import QUANTIZERS

LAYERS, WIDTH, MLP_WIDTH, VOCABULARY = 32, 4096, 14336, 128256
HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
QKV_WIDTH = (HEADS + 2 * KV_HEADS) * HEAD_SIZE
DTYPE = torch.bfloat16
LAYER_WEIGHTS = LAYERS * WIDTH * (QKV_WIDTH + WIDTH + 3 * MLP_WIDTH)
# Those that a step reads whole: all but the embedding.
WEIGHTS = LAYER_WEIGHTS + VOCABULARY * WIDTH
# By `quantize`. A group of 128 four-bit weights also has a scale and a zero point.
WEIGHT_BITS = {None: 16, "fp8": 8, "int8": 8, "int4": 4 + 20 / 128}
SPARE_STEPS = 64


def step_bytes(batch: int, context: int, quantize: str | None = None) -> int:
    unquantized = VOCABULARY * WIDTH + batch * context * LAYERS * 2 * KV_HEADS * HEAD_SIZE
    return int(LAYER_WEIGHTS * WEIGHT_BITS[quantize] / 8) + unquantized * DTYPE.itemsize


def random_decoder(device: torch.device, quantize: str | None = None) -> Decoder:
    def weight(outputs: int, inputs: int) -> torch.Tensor:
        return torch.empty(outputs, inputs, dtype=DTYPE, device=device).normal_(std=inputs**-0.5)

    def norm() -> Norm:
        return Norm(torch.ones(WIDTH, dtype=DTYPE, device=device), 1e-5)

    def projection(outputs: int, inputs: int) -> Transform:
        return (QUANTIZERS[quantize] if quantize else linear)(weight(outputs, inputs), None)

    def layer() -> Layer:
        attention = Attention(projection(QKV_WIDTH, WIDTH), projection(WIDTH, WIDTH), HEADS, KV_HEADS)
        mlp = GatedMlp(projection(2 * MLP_WIDTH, WIDTH), projection(WIDTH, MLP_WIDTH))
        return Layer(norm(), attention, norm(), mlp)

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
