"""Holds SmolLM2-135M to a JSON schema, with token bitmasks from xgrammar.

Usage: json_schema.py [PROMPT [SEED]]
"""

import sys

import torch
import xgrammar

from infernel.models import load_model
from infernel.models.decode_loop import DecodeLoop, Sampling, prefill

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 20},
        "continent": {"enum": ["Africa", "America", "Asia", "Europe", "Oceania"]},
        "is_capital": {"type": "boolean"},
    },
    "required": ["city", "continent", "is_capital"],
    "additionalProperties": False,
}
# More than the longest text that the schema allows.
MAX_TOKENS = 192


@torch.inference_mode()
def generate_json(model, prompt, schema, sampling):
    ids = model.encode(prompt)
    cache = model.decoder.allocate_cache([len(ids) + MAX_TOKENS])
    logits = prefill(model.decoder, cache, [ids])
    vocabulary = xgrammar.TokenizerInfo.from_huggingface(model.tokenizer, vocab_size=logits.shape[1])
    grammar = xgrammar.GrammarCompiler(vocabulary).compile_json_schema(schema, any_whitespace=False)
    matcher = xgrammar.GrammarMatcher(grammar)

    # xgrammar writes the mask on the host. The loop's graph reads a copy on the model's device.
    bitmask = xgrammar.allocate_token_bitmask(1, vocabulary.vocab_size)
    matcher.fill_next_token_bitmask(bitmask)
    loop = DecodeLoop(model.decoder, cache, [len(ids)], logits, sampling, bitmask.to(logits.device, copy=True))
    tokens = []
    for _ in range(MAX_TOKENS):
        tokens.append(int(loop.tokens))
        if not matcher.accept_token(tokens[-1]):
            raise RuntimeError(f"the grammar forbids token {tokens[-1]}")
        if matcher.is_terminated():
            return model.tokenizer.decode(tokens[:-1])
        matcher.fill_next_token_bitmask(bitmask)
        loop.bitmask.copy_(bitmask)
        loop.step()
    raise RuntimeError(f"the text is not complete after {MAX_TOKENS} tokens")


def main(prompt="Describe the city of Paris, in Europe, as JSON.", seed="0"):
    print(generate_json(load_model(), prompt, SCHEMA, Sampling(temperature=0.7, top_p=0.9, seed=int(seed))))


if __name__ == "__main__":
    main(*sys.argv[1:])
