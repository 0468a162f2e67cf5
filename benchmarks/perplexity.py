"""Prints a checkpoint's perplexity for each quantization mode, as a Markdown table. Usage: perplexity.py [MODEL]

The text, opticks.txt, is the opening of Book I of Isaac Newton's Opticks (fourth edition, 1730; public domain), as
transcribed by Suzanne Lybarger, steve harris, Josephine Paolucci and the Online Distributed Proofreading Team. It comes
from src/testdata/Isaac.Newton-Opticks.txt in Go 1.19, with lines rejoined and without italics marks and figures.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

from infernel.models import DEFAULT_MODEL
from infernel.models.checkpoint import decoder_from
from infernel.models.decoder import Decoder
from infernel.models.quantize import QUANTIZERS
from infernel.runtime.backend import describe_backend


@torch.inference_mode()
def perplexity(decoder: Decoder, tokens: list[int]) -> float:
    """Of every token but the first, with the text as one sequence."""
    cache = decoder.allocate_cache([len(tokens)])
    batch = cache.batch([tokens], [0])
    return F.cross_entropy(decoder(batch, cache)[:-1].float(), batch.tokens[1:]).exp().item()


def main(name: str = DEFAULT_MODEL) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tokens = transformers.AutoTokenizer.from_pretrained(name).encode(
        Path(__file__).with_name("opticks.txt").read_text()
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    print(f"{name}, {len(tokens)} tokens, {describe_backend(device)}\n\n| Mode | Perplexity |\n|---|---|")
    for mode in None, *QUANTIZERS:
        print(
            f"| {mode or 'bf16'} | {perplexity(decoder_from(model, device, quantize=mode), tokens):.2f} |", flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
