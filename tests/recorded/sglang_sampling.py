"""SGLang's bitmask, renormalisation and tree ops, beside the native ops that do the same."""

from functools import partial

import torch

from infernel.compat._ops.pack_bits import pack_bits
from infernel.sampling.bitmask import apply_token_bitmask
from infernel.sampling.renormalize import renormalize_probs
from infernel.speculative.tree import build_tree
from infernel.speculative.verify import verify_tree_greedy, verify_tree_sampling
from infernel.testing import peers
from infernel.testing.benchmarks.speculative import sglang_build, sglang_greedy, sglang_pack, sglang_sampling
from infernel.testing.entry import EXACT, Tolerance
from infernel.testing.ops import speculative as trees
from infernel.testing.ops.sampling import random_bitmask, random_probs
from recorded import Recording

VERDICT = "tokens", "path", "accepted"
# The peer divides approximately.
RENORMALIZED = {torch.float32: Tolerance(1e-30, 1e-5)}


def masked(inputs, rows=None):
    indices = None if rows is None else inputs.tensor(rows)
    return {"logits": inputs.normal(4, 333), "bitmask": random_bitmask(inputs, 4, 10), "rows": indices}


def sglang_bitmask(logits, bitmask, rows):
    peers.sglang().apply_token_bitmask_inplace_cuda(logits, bitmask, rows)


def filtered(inputs, name, values):
    """Rounding to bf16 makes ties."""
    probs = random_probs(inputs, len(values), 1000, std=1).bfloat16().float()
    setting = inputs.tensor(values, torch.int32 if name == "top_k" else torch.float32)
    return {"probs": probs, name: setting, "out": inputs.poisoned(*probs.shape)}


def sglang_renormalize(probs, out, **setting):
    [(name, values)] = setting.items()
    getattr(peers.sglang_ops(), f"{name}_renorm_probs")(probs, out, values, 0)


def tree_recording(name, make, adapter, ours, outputs):
    return Recording(name, make, lambda **arguments: adapter(**arguments)(), ours, outputs, EXACT, torch.float32)


RECORDINGS = [
    Recording("bitmask", masked, sglang_bitmask, apply_token_bitmask, ("logits",), EXACT),
    Recording("bitmask by row", partial(masked, rows=[3, 1]), sglang_bitmask, apply_token_bitmask, ("logits",), EXACT),
    *(
        Recording(
            name,
            partial(filtered, name=name, values=values),
            sglang_renormalize,
            renormalize_probs,
            ("out",),
            RENORMALIZED,
            torch.float32,
        )
        for name, values in (("top_k", [1, 50, 600]), ("top_p", [0.1, 0.5, 0.9]))
    ),
    *(
        tree_recording(
            f"build, {shape[2]} nodes",
            partial(trees.tree_to_build, requests=3, shape=shape),
            sglang_build,
            build_tree,
            ("mask", "positions", *trees.LINKS),
        )
        for shape in (trees.CHAIN, trees.USUAL, trees.WIDE)
    ),
    tree_recording(
        "greedy",
        partial(trees.greedy_walk, requests=9, shape=(4, 3, 23)),
        sglang_greedy,
        verify_tree_greedy,
        VERDICT,
    ),
    *(
        tree_recording(
            f"tree sampling, thresholds {single} and {total}",
            partial(
                trees.sampled_walk, requests=12, shape=(2, 3, 8), width=64, threshold_single=single, threshold_sum=total
            ),
            sglang_sampling,
            verify_tree_sampling,
            (*VERDICT, "rejected_probs"),
        )
        for single, total in ((1.0, 1.0), (0.3, 0.7))
    ),
    tree_recording(
        "packing", partial(trees.segments, lengths=[3, 0, 2500, 16, 77], gap=2), sglang_pack, pack_bits, ("out",)
    ),
]
