"""Holds SmolLM2-135M to a JSON schema, with token bitmasks from xgrammar.

Usage: json_schema.py [PROMPT [SEED]]
"""

import sys

import torch
import xgrammar

from infernel import sample
from infernel.models import CachedSequence, load_model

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
def generate_json(model, prompt, schema, **sampling):
    ids = model.encode(prompt)
    sequence = CachedSequence(model, len(ids) + MAX_TOKENS)
    logits = sequence.append(ids)
    vocabulary = xgrammar.TokenizerInfo.from_huggingface(model.tokenizer, vocab_size=len(logits))
    grammar = xgrammar.GrammarCompiler(vocabulary).compile_json_schema(schema, any_whitespace=False)
    matcher = xgrammar.GrammarMatcher(grammar)
    bitmask = xgrammar.allocate_token_bitmask(1, vocabulary.vocab_size)

    tokens = []
    for _ in range(MAX_TOKENS):
        matcher.fill_next_token_bitmask(bitmask)  # On the host.
        # With one seed, the offset gives each step a new random number.
        offset = torch.tensor([len(sequence)], device=logits.device)
        token = int(sample(logits[None], bitmask=bitmask.to(logits.device), offset=offset, **sampling))
        if not matcher.accept_token(token):
            raise RuntimeError(f"the grammar forbids token {token}")
        if matcher.is_terminated():
            return model.tokenizer.decode(tokens)
        tokens.append(token)
        logits = sequence.append([token])
    raise RuntimeError(f"the text is not complete after {MAX_TOKENS} tokens")


def main(prompt="Describe the city of Paris, in Europe, as JSON.", seed="0"):
    print(generate_json(load_model(), prompt, SCHEMA, temperature=0.7, top_p=0.9, seed=int(seed)))


if __name__ == "__main__":
    main(*sys.argv[1:])
