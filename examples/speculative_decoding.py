"""SmolLM2-135M drafts trees of tokens, and SmolLM2-360M verifies each tree in one pass.

The text is what the larger model writes greedily by itself. Usage: speculative_decoding.py [PROMPT [TOKENS]]
"""

import sys

import torch

from infernel import build_tree, verify_tree_greedy
from infernel.models import CachedSequence, load_model

DRAFT, TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
DEPTH, TOP_K, NODES = 3, 3, 10
SPARE_SLOTS = DEPTH * TOP_K + NODES


def score_tree(sequence, root, parents, selected, tokens):
    """The tree of the `selected` candidates under the token `root`, its nodes' tokens, and the logits after each."""
    tree = build_tree(parents[None], selected[None], parents.new_tensor([len(sequence)]), TOP_K)
    nodes = [root, *tokens[selected].tolist()]
    return tree, nodes, sequence.score_tree(nodes, tree.mask)


def draft_candidates(sequence, context):
    """A beam search DEPTH deep. Returns each block's parent, the best candidates and all tokens."""
    scores, tokens = sequence.append(context[len(sequence) :]).log_softmax(-1).topk(TOP_K)
    sequence.truncate(len(context) - 1)  # The last token is the trees' root.
    beam = torch.arange(TOP_K, device=tokens.device)
    parents = beam.new_tensor([-1])
    for _ in range(DEPTH - 1):
        parents = torch.cat([parents, beam])
        _, _, logits = score_tree(sequence, context[-1], parents, parents[1:], tokens)
        steps, children = logits[-TOP_K:].log_softmax(-1).topk(TOP_K)
        paths = (scores[beam, None] + steps).flatten()
        beam = len(scores) + paths.topk(TOP_K).indices
        scores, tokens = torch.cat([scores, paths]), torch.cat([tokens, children.flatten()])
    return parents, scores.topk(NODES - 1).indices.sort().values, tokens


@torch.inference_mode()
def speculate(draft, target, prompt, count):
    """Up to `count` new tokens, and how many drafted ones each pass of `target` accepted."""
    drafted, verified = (CachedSequence(model, len(prompt) + count + SPARE_SLOTS) for model in (draft, target))
    new, accepted = [int(verified.append(prompt).argmax())], []
    while len(new) < count and target.stop_tokens.isdisjoint(new):
        tree, nodes, logits = score_tree(verified, new[-1], *draft_candidates(drafted, prompt + new))
        choices = logits.argmax(-1)[None]
        links = tree.node_index, tree.first_child, tree.next_sibling
        verdict = verify_tree_greedy(choices.new_tensor([nodes]), *links, choices)
        accepted.append(int(verdict.accepted))
        path = verdict.path[0, : accepted[-1] + 1].tolist()
        verified.keep_path(path)
        new += verdict.tokens[path].tolist()
    end = next((index + 1 for index, token in enumerate(new) if token in target.stop_tokens), count)
    return new[: min(end, count)], accepted


def main(prompt="What is a GPU kernel? Answer in two sentences.", count="48"):
    # In 16 bits a tree and a single token round differently, which can swap two nearly equal logits.
    draft, target = (load_model(name, dtype=torch.float32) for name in (DRAFT, TARGET))
    ids, accepted = speculate(draft, target, target.encode(prompt), int(count))
    print(target.tokenizer.decode(ids, skip_special_tokens=True))
    passes = max(len(accepted), 1)
    print(f"acceptance rate: {sum(accepted) / (DEPTH * passes):.0%}, {1 + sum(accepted) / passes:.2f} tokens a pass")
    is_same = ids == target.generate(prompt, max_new_tokens=int(count)).token_ids[0]
    print(f"equal to the target's own greedy output: {is_same}")
    return 0 if is_same else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
