"""vLLM's own binaries of the calls in `infernel.compat.paged_attention`."""

from functools import partial

import torch

from infernel.compat import paged_attention as ours
from infernel.testing import peers
from infernel.testing.entry import EXACT
from infernel.testing.ops.attention import TOLERANCES, paged_batch
from infernel.testing.ops.cache import E4M3, E5M2, VLLM_LAYOUT, cache_write
from recorded import Recording

NAMES = {None: "auto", E4M3: "fp8_e4m3", E5M2: "fp8_e5m2"}


def stored(cache):
    return cache.view(torch.uint8) if cache.itemsize == 1 else cache


def fp8_arguments(inputs, fp8):
    return {
        "kv_cache_dtype": NAMES[fp8],
        "k_scale": inputs.tensor(0.125, torch.float32),
        "v_scale": inputs.tensor(0.07, torch.float32),
    }


def decode(inputs, v2=False, fp8=None, alibi=False, pattern=(0, 0, 0, 64, 0)):
    """The long sequence reuses the pages of a short one, which keeps the recording small."""
    batch = paged_batch(inputs, [90, 21], heads=(4, 2), size=32, layouts=VLLM_LAYOUT, fp8=fp8, hostile=False)
    shape = 2, 4, 2
    workspaces = {
        "exp_sum": inputs.normal(*shape, dtype=torch.float32),
        "max_logits": inputs.normal(*shape, dtype=torch.float32),
        "tmp_out": inputs.normal(*shape, 32),
    }
    names = "tp_rank", *(f"blocksparse_{n}" for n in ("local_blocks", "vert_stride", "block_size", "head_sliding_step"))
    return {
        "out": batch["out"],
        **(workspaces if v2 else {}),
        "query": batch["query"],
        "key_cache": stored(batch["key_cache"]),
        "value_cache": stored(batch["value_cache"]).permute(0, 2, 3, 1),
        "num_kv_heads": 2,
        "scale": 32**-0.5,
        "block_tables": (inputs.permutation(76, torch.int32) % 8).view(2, 38),
        "seq_lens": inputs.tensor([600, 21]),
        "block_size": 16,
        "max_seq_len": 600,
        "alibi_slopes": inputs.normal(4, std=0.02, dtype=torch.float32) if alibi else None,
        **fp8_arguments(inputs, fp8),
        **dict(zip(names, pattern, strict=True)),
    }


def write(inputs, flash=False, fp8=None):
    batch = cache_write(inputs, 9, (2, 8, 2, 32), ("NHD", "NHD") if flash else VLLM_LAYOUT, fp8, hostile=False)
    batch["slots"][3] = -1
    return {
        "key": batch["key"],
        "value": batch["value"],
        "key_cache": stored(batch["key_cache"]),
        "value_cache": stored(batch["value_cache"] if flash else batch["value_cache"].permute(0, 2, 3, 1)),
        "slot_mapping": batch["slots"],
        **fp8_arguments(inputs, fp8),
    }


def convert(inputs):
    return {
        "output": inputs.poisoned(8, 64, dtype=torch.uint8),
        "input": inputs.normal(8, 64, std=12),
        "scale": 0.05,
        "kv_dtype": "fp8",
    }


def recording(label, name, namespace, make, outputs, tolerances):
    def peer(**arguments):
        getattr(getattr(peers.vllm(), namespace), name)(*arguments.values())

    return Recording(f"{name}, {label}", make, peer, getattr(ours, name), outputs, tolerances, torch.float16)


def attention(label, outputs=("out",), **options):
    name = "paged_attention_v2" if options.get("v2") else "paged_attention_v1"
    return recording(label, name, "_C", partial(decode, **options), outputs, TOLERANCES)


RECORDINGS = [
    attention("plain"),
    attention("e4m3 and ALiBi", fp8=E4M3, alibi=True),
    attention("sparse by query head", pattern=(1, 2, 4, 64, 1)),
    attention("workspaces", ("out", "exp_sum", "max_logits", "tmp_out"), v2=True, alibi=True),
    attention("e5m2, sparse by KV head", v2=True, fp8=E5M2, pattern=(1, 1, 3, 32, -1)),
    *(
        recording(
            NAMES[fp8], name, "_C_cache_ops", partial(write, flash=flash, fp8=fp8), ("key_cache", "value_cache"), EXACT
        )
        for flash, name in enumerate(["reshape_and_cache", "reshape_and_cache_flash"])
        for fp8 in NAMES
    ),
    recording("encode", "convert_fp8", "_C_cache_ops", convert, ("output",), EXACT),
]
