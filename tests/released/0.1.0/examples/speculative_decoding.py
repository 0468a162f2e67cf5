"""SmolLM2-135M drafts trees of tokens, and SmolLM2-360M verifies each tree in one pass.

The text is what the larger model writes greedily by itself. Usage: speculative_decoding.py [PROMPT [TOKENS]]
"""

import sys

import torch

from infernel import build_tree, verify_tree_greedy
from infernel.models import load_model
from infernel.models.decode_loop import prefill

DRAFT, TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
DEPTH, TOPK, NODES = 3, 3, 10
SPARE_SLOTS = DEPTH * TOPK + NODES


def score_tree(decoder, cache, context, parents, selected, tokens):
    """The logits after each node of the tree of `selected` candidates, whose root is the last token of `context`."""
    cached = [len(context) - 1]
    tree = build_tree(parents[None], selected[None], torch.tensor(cached, device=decoder.device), TOPK)
    candidates = [[context[-1], *tokens[selected].tolist()]]
    batch = cache.tree_batch(candidates, cached, tree)
    return tree, batch, decoder(batch, cache)


def draft_candidates(decoder, cache, context, cached):
    """Extends the TOPK likeliest paths DEPTH times. Returns each block's parent, the best candidates and all tokens."""
    logits = decoder(cache.batch([context[cached:]], [cached]), cache)[-1]
    scores, tokens = logits.log_softmax(-1).topk(TOPK)
    beam = torch.arange(TOPK, device=decoder.device)
    parents = beam.new_tensor([-1])
    for _ in range(DEPTH - 1):
        parents = torch.cat([parents, beam])
        _, _, logits = score_tree(decoder, cache, context, parents, parents[1:], tokens)
        steps, children = logits[-TOPK:].log_softmax(-1).topk(TOPK)
        paths = (scores[beam, None] + steps).flatten()
        beam = len(scores) + paths.topk(TOPK).indices
        scores, tokens = torch.cat([scores, paths]), torch.cat([tokens, children.flatten()])
    return parents, scores.topk(NODES - 1).indices.sort().values, tokens


@torch.inference_mode()
def speculate(draft, target, prompt, count, stop_tokens=frozenset()):
    """Up to `count` new tokens, and how many drafted ones each pass of `target` accepted."""
    draft_cache, cache = (decoder.allocate_cache([len(prompt) + count + SPARE_SLOTS]) for decoder in (draft, target))
    new, accepted, drafted = [int(prefill(target, cache, [prompt]).argmax())], [], 0
    while len(new) < count and stop_tokens.isdisjoint(new):
        context = prompt + new
        drafts = draft_candidates(draft, draft_cache, context, drafted)
        drafted = len(context)
        tree, batch, logits = score_tree(target, cache, context, *drafts)
        links = tree.node_index, tree.first_child, tree.next_sibling
        verdict = verify_tree_greedy(batch.tokens[None], *links, logits.argmax(-1)[None])
        accepted.append(int(verdict.accepted))
        path = verdict.path[0, : accepted[-1] + 1]
        cache.keep_path(batch, path)
        new += verdict.tokens[path].tolist()
    end = next((index + 1 for index, token in enumerate(new) if token in stop_tokens), count)
    return new[: min(end, count)], accepted


def main(prompt="What is a GPU kernel? Answer in two sentences.", count="48"):
    # In 16 bits a tree and a single token round differently, which can swap two nearly equal logits.
    draft, target = (load_model(name, dtype=torch.float32) for name in (DRAFT, TARGET))
    ids, accepted = speculate(draft.decoder, target.decoder, target.encode(prompt), int(count), target.stop_tokens)
    print(target.tokenizer.decode(ids, skip_special_tokens=True))
    passes = max(len(accepted), 1)
    print(f"acceptance rate: {sum(accepted) / (DEPTH * passes):.0%}, {1 + sum(accepted) / passes:.2f} tokens a pass")
    is_same = ids == target.generate(prompt, max_new_tokens=int(count)).token_ids[0]
    print(f"equal to the target's own greedy output: {is_same}")
    return 0 if is_same else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
