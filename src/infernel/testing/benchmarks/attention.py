"""Benchmarks of paged attention."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from infernel.testing.agreement import close
from infernel.testing.benchmarks import attention_peers
from infernel.testing.entry import Arguments, Benchmark, Peer
from infernel.testing.inputs import Inputs
from infernel.testing.ops.attention import paged_batch, partitioned_batch
from infernel.testing.ops.cache import E4M3, HND, VLLM_LAYOUT

FA3: dict[str, Peer] = {
    "FA3": attention_peers.paged_fa3,
    "FA3, scheduled ahead": partial(attention_peers.paged_fa3, scheduled=True),
}
FASTEST: dict[str, Peer] = {**FA3, "FlashInfer": attention_peers.flashinfer}
# In fp8 the peers round the softmax weights to e4m3, by up to a sixteenth each.
FP8_WEIGHTS = close("out", bound=0.15)


def causal_pairs(queries: int, length: int, window: int | None = None) -> int:
    """How many keys a sequence's last `queries` tokens see in all."""

    def of_prompt(tokens: int) -> int:
        width = min(tokens, window or tokens)
        return width * (width + 1) // 2 + (tokens - width) * width

    return of_prompt(length) - of_prompt(length - queries)


def _with_fp8_query(inputs: Inputs, make: Callable[..., Arguments], **options: Any) -> Arguments:
    """Values that e4m3 holds, so that a peer that needs them in fp8 gets the same."""
    arguments = make(inputs, **options)
    arguments["query"].copy_(arguments["query"].to(E4M3))
    return arguments


def paged_benchmark(
    case: str,
    lengths: Sequence[int],
    peers: Mapping[str, Peer],
    queries: Sequence[int] | None = None,
    make: Callable[..., Arguments] = paged_batch,
    heads: tuple[int, int] = (32, 8),
    size: int = 128,
    **options: Any,
) -> Benchmark:
    """By default with Llama 3 8B's heads."""
    window, is_fp8 = options.get("window"), "fp8" in options
    sequences = list(zip(queries or [1] * len(lengths), lengths, strict=True))
    keys = sum(min(length, count - 1 + (window or length)) for count, length in sequences)
    pairs = sum(causal_pairs(count, length, window) for count, length in sequences)
    item = 1 if is_fp8 else 2
    make = partial(_with_fp8_query, make=make) if is_fp8 else make
    return Benchmark(
        case,
        partial(make, lengths=lengths, queries=queries, heads=heads, size=size, hostile=False, **options),
        (2 * keys * heads[1] * item + sum(count for count, _ in sequences) * heads[0] * (item + 2)) * size,
        2 * item * pairs * heads[0] * size,
        peers,
        agreement=FP8_WEIGHTS if is_fp8 else close("out"),
    )


def _with_int64_table(inputs: Inputs, **options: Any) -> Arguments:
    arguments = paged_batch(inputs, **options)
    return arguments | {"block_table": arguments["block_table"].to(torch.int64)}


DECODE_CASES = {
    f"{batch} x {n}": [n] * batch for batch, n in ((1, 1024), (1, 32768), (16, 4096), (64, 4096), (256, 1024))
}
# The forms that the compatibility modules call. FA3 has no ALiBi.
VARIANTS: dict[str, dict[str, Any]] = {
    "fp8": {"fp8": E4M3},
    "HND": {"layouts": HND},
    "SPLIT keys, HND values": {"layouts": ("SPLIT", "HND")},
    "HND, window": {"layouts": HND, "window": 4090},
    "HND, softcap": {"layouts": HND, "softcap": 50.0},
    "HND, ALiBi": {"layouts": HND, "per_head": ["alibi_slopes"]},
    "HND, square-root ALiBi": {"layouts": HND, "per_head": ["alibi_slopes"], "sqrt_alibi": True},
    "HND, int64 table": {"layouts": HND, "make": _with_int64_table},
}
# Only v2 reads this layout, but vLLM has left both for FA3.
VLLM_PEERS: dict[str, Peer] = {"vLLM v2": attention_peers.vllm_v2, **FA3}
# Gemma 4's global layers. FA3 stops at heads of 256.
WIDEST = partial(paged_benchmark, peers={"vLLM": attention_peers.vllm_triton}, heads=(16, 2), size=512)

BENCHMARKS = {
    "paged_attention": [
        *(paged_benchmark(f"decode {case}", lengths, FASTEST) for case, lengths in DECODE_CASES.items()),
        paged_benchmark("decode 64 x 4096, page size 1", [4096] * 64, FA3, page_size=1),
        paged_benchmark("decode 64 x 4096, 4 query tokens", [4096] * 64, FA3, [4] * 64),
        paged_benchmark("decode 32768 + 63 x 512", [32768] + [512] * 63, FASTEST),
        *(
            paged_benchmark(f"decode 64 x 4096, {name}", [4096] * 64, {} if "ALiBi" in name else FA3, **form)
            for name, form in VARIANTS.items()
        ),
        *(
            paged_benchmark(f"decode {case}, vLLM layout", lengths, VLLM_PEERS, layouts=VLLM_LAYOUT)
            for case, lengths in DECODE_CASES.items()
        ),
        *(
            replace(
                paged_benchmark(f"prefill {batch} x {n}", [n] * batch, FA3, [n] * batch),
                stand_ins={"cuDNN, unpaged": attention_peers.cudnn},
            )
            for batch, n in ((8, 1024), (1, 8192))
        ),
        *(
            paged_benchmark(f"untuned, {case}, {q}/{kv} heads of {size}", lengths, FA3, new, heads=(q, kv), size=size)
            for q, kv, size in ((28, 4, 128), (32, 8, 64), (16, 8, 256))
            for case, lengths, new in (
                ("decode 24 x 3000", [3000] * 24, None),
                ("prefill 3 x 2000", [2000] * 3, [2000] * 3),
            )
        ),
        *(WIDEST(f"new: decode {batch} x {n}, 16/2 heads of 512", [n] * batch) for batch, n in ((1, 8192), (64, 4096))),
        *(
            WIDEST(f"new: prefill {batch} x {n}, 16/2 heads of 512", [n] * batch, queries=[n] * batch)
            for batch, n in ((8, 1024), (1, 8192))
        ),
    ],
    "partitioned_attention": [
        paged_benchmark(f"decode {case}, vLLM layout", lengths, VLLM_PEERS, make=partitioned_batch)
        for case, lengths in DECODE_CASES.items()
    ],
}
