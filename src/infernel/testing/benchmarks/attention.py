"""Benchmarks of paged attention."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from infernel.testing.benchmarks import attention_peers
from infernel.testing.entry import Arguments, Benchmark, Peer
from infernel.testing.inputs import Inputs
from infernel.testing.ops.attention import HND, paged_batch, partitioned_batch
from infernel.testing.ops.cache import E4M3, VLLM_LAYOUT


def _with_int64_table(inputs: Inputs, **options: Any) -> Arguments:
    arguments = paged_batch(inputs, **options)
    return arguments | {"block_table": arguments["block_table"].long()}


def _benchmark(
    case: str,
    lengths: list[int],
    peers: Mapping[str, Peer],
    queries: int | None = None,
    make: Any = paged_batch,
    heads: tuple[int, int] = (32, 8),
    size: int = 128,
    **options: Any,
) -> Benchmark:
    """By default with Llama 3 8B's heads."""
    if queries:
        options["queries"] = [queries] * len(lengths)
    count = queries or 1
    cache_bytes = sum(lengths) * heads[1] * size * 2 * (1 if "fp8" in options else 2)
    pairs = sum(count * length - count * (count - 1) // 2 for length in lengths)
    return Benchmark(
        case,
        partial(make, lengths=lengths, heads=heads, size=size, hostile=False, **options),
        cache_bytes + len(lengths) * count * heads[0] * size * 4,
        4 * pairs * heads[0] * size,
        peers,
    )


DECODE_CASES = {
    f"{batch} x {n}": [n] * batch for batch, n in ((1, 1024), (1, 32768), (16, 4096), (64, 4096), (256, 1024))
}
FA3 = {"FA3": attention_peers.flash_attention_3}
FASTEST = {**FA3, "FlashInfer": attention_peers.flashinfer}
# The forms that the compatibility modules call, each to be held against the plain decode of the same bytes.
VARIANTS: dict[str, dict[str, Any]] = {
    "HND": {"layouts": HND},
    "SPLIT keys, HND values": {"layouts": ("SPLIT", "HND")},
    "HND, window": {"layouts": HND, "window": 4090},
    "HND, softcap": {"layouts": HND, "softcap": 50.0},
    "HND, ALiBi": {"layouts": HND, "per_head": ["alibi_slopes"]},
    "HND, square-root ALiBi": {"layouts": HND, "per_head": ["alibi_slopes"], "sqrt_alibi": True},
    "HND, int64 table": {"layouts": HND, "make": _with_int64_table},
}
VLLM_V2 = {"vLLM v2": attention_peers.vllm_v2}


BENCHMARKS = {
    "paged_attention": [
        *(_benchmark(f"decode {case}", lengths, FASTEST) for case, lengths in DECODE_CASES.items()),
        _benchmark("decode 64 x 4096, page size 1", [4096] * 64, FA3, page_size=1),
        _benchmark("decode 64 x 4096, 4 query tokens", [4096] * 64, FA3, queries=4),
        _benchmark("decode 32768 + 63 x 512", [32768] + [512] * 63, FASTEST),
        _benchmark("decode 64 x 4096, fp8", [4096] * 64, {}, fp8=E4M3),
        *(_benchmark(f"decode 64 x 4096, {name}", [4096] * 64, {}, **form) for name, form in VARIANTS.items()),
        *(
            _benchmark(f"decode {case}, vLLM layout", lengths, VLLM_V2, layouts=VLLM_LAYOUT)
            for case, lengths in DECODE_CASES.items()
        ),
        *(
            _benchmark(f"prefill {batch} x {n}", [n] * batch, {**FA3, "cuDNN, unpaged": attention_peers.cudnn}, n)
            for batch, n in ((8, 1024), (1, 8192))
        ),
        *(
            _benchmark(f"untuned, {case}, {q}/{kv} heads of {size}", lengths, FA3, n, heads=(q, kv), size=size)
            for q, kv, size in ((28, 4, 128), (32, 8, 64), (16, 8, 256))
            for case, lengths, n in (
                ("decode 24 x 3000", [3000] * 24, None),
                ("prefill 3 x 2000", [2000] * 3, 2000),
            )
        ),
    ],
    "partitioned_attention": [
        _benchmark(f"decode {case}, vLLM layout", lengths, VLLM_V2, make=partitioned_batch)
        for case, lengths in DECODE_CASES.items()
    ],
}
