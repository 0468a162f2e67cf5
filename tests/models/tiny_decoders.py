"""A decoder of random weights that needs no checkpoint and no Transformers."""

from types import SimpleNamespace

import torch

from infernel.models import LanguageModel
from infernel.models.decoder import Attention, Decoder, GatedMlp, Layer, Norm
from infernel.models.linear import linear

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPT = [5, 17, 3, 40, 22]
WIDTH, VOCABULARY = 64, 96


def tiny_decoder(noise=0.0):
    """With `noise`, a model that often agrees with the one without."""
    generator = torch.Generator().manual_seed(0)

    def weight(outputs, inputs=WIDTH):
        base, change = torch.randn(2, outputs, inputs, generator=generator) * 1.5 * inputs**-0.5
        return (base + noise * change).to(DEVICE)

    norm = Norm(torch.ones(WIDTH, device=DEVICE), 1e-5)
    layers = [
        Layer(
            norm,
            Attention(linear(weight(2 * WIDTH)), linear(weight(WIDTH)), heads=2, kv_heads=1),
            norm,
            GatedMlp(linear(weight(2 * WIDTH)), linear(weight(WIDTH))),
        )
        for _ in range(2)
    ]
    frequencies = 100.0 ** -(torch.arange(16, device=DEVICE) / 16)
    return Decoder(8 * weight(VOCABULARY), layers, norm, linear(weight(VOCABULARY)), 32, frequencies, 256)


def spell(ids, **options):
    return " ".join(map(str, ids))


def tiny_language_model():
    """Every text encodes to `PROMPT`, and no token ends an answer."""
    tokenizer = SimpleNamespace(chat_template=None, encode=lambda text: PROMPT, decode=spell)
    return LanguageModel(tiny_decoder(), tokenizer, frozenset())
